"""`load` and `from_bytes`, over the saved forms of every kind of file."""

import os
from importlib import import_module
from typing import Any

from ringloom.client.saved.warnings import with_warnings
from ringloom.errors import InputError
from ringloom.installation import naming_what_to_install
from ringloom.storage import Format, Reader, open_bytes, open_file, read_as

# From the lightest to import to the heaviest, so that a client's files never load the compiler.
_LAYERS = ("ckks", "client", "compile", "circuit")


def formats(kind: str | None = None) -> list[Format[Any]]:
    """All of them, or enough to hold that kind."""
    found: list[Format[Any]] = []
    for layer in _LAYERS:
        with naming_what_to_install("Reading this kind of file"):
            found += import_module(f"ringloom.{layer}.saved").formats()
        if any(form.kind == kind for form in found):
            break
    return found


def read_any(reader: Reader) -> Any:
    return read_as(reader, *formats(reader.kind))


def load(path: str | os.PathLike[str]) -> Any:
    """The object that `save` wrote to `path`.

    The file need not be trusted: no code in it runs. One that is damaged or of a later version raises `FormatError`.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load takes a path, not {type(path).__name__}. For bytes, use from_bytes.")
    with open_file(path) as reader:
        return with_warnings(read_any(reader))


def from_bytes(data: bytes | bytearray | memoryview) -> Any:
    """The object that `to_bytes` turned into `data`, with the same checks as `load`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"from_bytes takes bytes, not {type(data).__name__}. For a file, use load.")
    with open_bytes(bytes(data)) as reader:
        return with_warnings(read_any(reader))
