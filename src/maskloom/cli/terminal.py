from maskloom.markup import printable

__all__ = ["printable"]
