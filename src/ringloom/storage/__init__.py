"""The one container that every ringloom file uses. It knows bytes and bit widths, and no cryptography."""

from ringloom.storage.atomic import atomic_write
from ringloom.storage.container import Contents, Reader, Stream, open_bytes, open_file
from ringloom.storage.fields import Fields
from ringloom.storage.packing import packed_bytes
from ringloom.storage.saveable import Format, Saveable

__all__ = [
    "Contents",
    "Fields",
    "Format",
    "Reader",
    "Saveable",
    "Stream",
    "atomic_write",
    "open_bytes",
    "open_file",
    "packed_bytes",
]
