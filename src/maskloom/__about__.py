"""The version, apart from `__init__`, so that modules can read it without importing their own package."""

__version__ = "0.2.0"
