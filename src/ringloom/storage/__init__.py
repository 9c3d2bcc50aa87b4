"""The one container that every ringloom file uses. It knows bytes and bit widths, and no cryptography."""

from ringloom.storage.atomic import atomic_write, check_path, sync
from ringloom.storage.container import (
    VERSION,
    Contents,
    Reader,
    Stream,
    Unsuitable,
    kind_of,
    open_bytes,
    open_file,
    open_stream,
)
from ringloom.storage.fields import Fields
from ringloom.storage.packing import packed_bytes
from ringloom.storage.saveable import (
    Format,
    Saveable,
    Tensors,
    contents_of,
    load_as,
    protect_secret,
    read_as,
    write_file,
    write_text,
)
