"""Other tools' files, one module each."""

from maskloom.formats.opening import open as open
from maskloom.formats.records import Records as Records
