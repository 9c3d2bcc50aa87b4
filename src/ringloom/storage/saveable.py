"""`save` and `to_bytes` for every class that has a saved form."""

import importlib
import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from ringloom.errors import FormatError, InputError
from ringloom.storage.atomic import atomic_write
from ringloom.storage.container import Contents, Reader, Stream, open_file

T = TypeVar("T")

SECRET_KINDS = frozenset({"secret key", "client"})


@dataclass(frozen=True)
class Format(Generic[T]):
    """The saved form of one class. `read` has to check all that it reads."""

    kind: str
    type: type[T]
    write: Callable[[T], tuple[Mapping[str, object], Mapping[str, Stream]]]
    read: Callable[[Reader], T]


class Saveable:
    """A mixin without state. The class's `Format` stands in `FORMATS` of the module `saved` in its own package."""

    __slots__ = ()

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes this object to `path`, whole or not at all. `ringloom.load` reads it back.

        A file with a secret key gets mode 0600. Without `force`, it replaces no file, and no file replaces it.
        """
        contents = contents_of(self)
        secret = contents.kind in SECRET_KINDS
        if not force:
            protect_secret(path)
        with atomic_write(path, private=secret, replace=force or not secret) as file:
            contents.write(file)

    def to_bytes(self) -> bytes:
        """The bytes that `save` would write. `ringloom.from_bytes` reads them back."""
        buffer = io.BytesIO()
        contents_of(self).write(buffer)
        return buffer.getvalue()


def contents_of(value: Saveable) -> Contents:
    """What the file of `value` would hold. No residue is packed yet."""
    owner = next(base for base in type(value).__mro__ if Saveable in base.__bases__)
    formats = importlib.import_module(owner.__module__.rpartition(".")[0] + ".saved").FORMATS
    form = next(form for form in formats if form.type is owner)
    return Contents(form.kind, *form.write(value))


def protect_secret(path: str | os.PathLike[str]) -> None:
    """Raises `InputError` if `path` holds a secret key."""
    kind = None
    if os.path.isfile(path):
        with suppress(FormatError), open_file(path) as reader:
            kind = reader.kind
    if kind in SECRET_KINDS:
        raise InputError(
            f"{path} holds a secret key, and all that was encrypted for it would be lost with it. "
            "Choose another name, or replace it with force=True (--force)."
        )
