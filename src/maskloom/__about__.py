"""The version. It has its own file so that modules can read it without importing `maskloom/__init__.py`."""

__version__ = "0.3.0"
