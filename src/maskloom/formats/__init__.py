"""Other tools' files, one module each."""

from maskloom.formats.opening import open
from maskloom.formats.records import Records

__all__ = ["Records", "open"]
