"""`load` and `from_bytes`, over the saved forms of every kind of file."""

import os
from typing import Any, TypeVar

from ringloom.circuit.saved import circuit
from ringloom.ckks import saved as ckks
from ringloom.client import saved as client
from ringloom.client.saved.warnings import with_warnings
from ringloom.compile import saved as compiler
from ringloom.errors import InputError
from ringloom.storage import Format, open_bytes, open_file, read_as

T = TypeVar("T")


def formats() -> tuple[Format[Any], ...]:
    return *circuit.FORMATS, *compiler.formats(), *client.formats(), *ckks.formats()


def load(path: str | os.PathLike[str]) -> Any:
    """The object that `save` wrote to `path`.

    The file need not be trusted: no code in it runs. One that is damaged or of a later version raises `FormatError`.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load takes a path, not {type(path).__name__}. For bytes, use from_bytes.")
    with open_file(path) as reader:
        return with_warnings(read_as(reader, *formats()))


def from_bytes(data: bytes | bytearray | memoryview) -> Any:
    """The object that `to_bytes` turned into `data`, with the same checks as `load`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"from_bytes takes bytes, not {type(data).__name__}. For a file, use load.")
    with open_bytes(bytes(data)) as reader:
        return with_warnings(read_as(reader, *formats()))


def load_as(path: str | os.PathLike[str], *types: type[T]) -> T:
    """As `load`, but a file of any other kind is refused before its content is read."""
    names = [kind.__name__ for kind in types]
    with open_file(path) as reader:
        value: T = read_as(reader, *(form for form in formats() if form.class_name in names))
        return value
