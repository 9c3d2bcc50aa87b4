"""Saved forms of objects, and `save` and `to_bytes` for every class that has one."""

import importlib
import io
import os
import shlex
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from ringloom.storage.atomic import atomic_write, check_path
from ringloom.storage.container import Contents, Reader, Stream, Unsuitable, kind_of, open_file
from ringloom.storage.fields import Fields
from ringloom.support.errors import DeviceError, FormatError, InputError, SecurityError

T = TypeVar("T")
Tensors = dict[str, Stream]

SECRET_KINDS = frozenset({"secret key", "client", "party"})
# These hold the user's data.
_PRIVATE_KINDS = frozenset({"compilation"})
_ROOT = 0


@dataclass(frozen=True)
class Format(Generic[T]):
    """The saved form of one class. `write` adds tensors and returns fields. `read` has to check all that it reads.

    The class is given by name, so that listing the formats need not import it. `since` is the first format version
    with this kind. A field that came later is read only `if reader.version` has it, and so refused in earlier files.
    """

    kind: str
    class_name: str
    write: Callable[[T, Tensors], Mapping[str, object]]
    read: Callable[[Fields, Reader], T]
    since: int = 1

    def contents(self, value: T) -> Contents:
        tensors: Tensors = {}
        return Contents(self.kind, self.write(value, tensors), tensors)


class Saveable:
    """A mixin without state. The class's `Format` is among the `formats()` of `saved`, in the class's own layer."""

    __slots__ = ()

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes this object to `path`, whole or not at all. `ringloom.load` reads it back.

        A file with a secret key gets mode 0600. Without `force`, it replaces no file, and no file replaces it.
        """
        write_file(contents_of(self), path, force)

    def to_bytes(self) -> bytes:
        """The bytes that `save` would write. `ringloom.from_bytes` reads them back."""
        buffer = io.BytesIO()
        try:
            contents_of(self).write(buffer)
        except MemoryError:
            raise DeviceError("There is not enough memory for these bytes. Use save(), which streams.") from None
        return buffer.getvalue()


def contents_of(value: Saveable) -> Contents:
    """What the file of `value` would hold, and its size. No residue is packed yet."""
    return _format_of(type(value)).contents(value)


def _format_of(kind: type[T]) -> Format[T]:
    owner = next(base for base in kind.__mro__ if Saveable in base.__bases__)
    formats = importlib.import_module(".".join(owner.__module__.split(".")[:2]) + ".saved").formats()
    return next(form for form in formats if form.class_name == owner.__name__)


def load_as(path: str | os.PathLike[str], *types: type[T]) -> T:
    """The object in a file. One of any other type is refused before its content is read."""
    with open_file(path) as reader:
        return read_as(reader, *map(_format_of, types))


def write_file(contents: Contents, path: str | os.PathLike[str], force: bool) -> None:
    check_path(path)
    secret = contents.kind in SECRET_KINDS
    if not force:
        protect_secret(path)
    with atomic_write(path, private=secret or contents.kind in _PRIVATE_KINDS, replace=force or not secret) as file:
        contents.write(file)


def write_text(text: str, path: str | os.PathLike[str]) -> None:
    """Writes UTF-8, whole or not at all, and never over a secret key."""
    check_path(path)
    protect_secret(path, "delete that file first")
    with atomic_write(path) as file:
        file.write(text.encode())


def read_as(reader: Reader, *formats: Format[T]) -> T:
    """The object in a container, which has to be whole and of one of these kinds, and private if it is a secret."""
    form = next((form for form in formats if form.kind == reader.kind), None)
    if form is None:
        expected = " or ".join(repr(form.kind) for form in formats)
        advice = "It holds a secret key: never send it to anyone" if reader.kind in SECRET_KINDS else "Check the names"
        raise Unsuitable(f"is of the kind {reader.kind[:40]!r}, where {expected} is needed. {advice}")
    if form.kind in SECRET_KINDS and reader.path and reader.status:
        check_private(reader.path, reader.status)
    if reader.version < form.since:
        raise FormatError(f"format version {reader.version} has no file of the kind {form.kind!r}")
    reader.verify_checksum()
    value = form.read(reader.fields, reader)
    reader.check_all_read()
    return value


def protect_secret(path: str | os.PathLike[str], way_out: str = "replace it with force=True (--force)") -> None:
    """Raises `InputError` if `path` holds a secret key."""
    if kind_of(path) in SECRET_KINDS:
        raise InputError(
            f"{path} holds a secret key, and all that was encrypted for it would be lost with it. "
            f"Choose another name, or {way_out}."
        )


def check_private(path: str, status: os.stat_result) -> None:
    """Refuses a file with a secret that another user could have read or written.

    `status` is that of the open file, so that no other file can take its name after the check.
    The file has to be the user's own, with no rights for anyone else. A container's secrets belong to root, and a user
    other than root reads them through their group, so that is allowed too. A pipe stores nothing, and passes.
    """
    if not stat.S_ISREG(status.st_mode):
        return
    mode, is_own = stat.S_IMODE(status.st_mode), status.st_uid == os.geteuid()
    real = shlex.quote(os.path.realpath(path))
    if not is_own and status.st_uid != _ROOT:
        raise SecurityError(
            f"{path} holds a secret key, but belongs to another user (uid {status.st_uid}), who may know that key. "
            f"Run as that user. Or, if the key is yours, take the file with: chown {os.geteuid()} {real}"
        )
    if is_own and mode & 0o077:
        raise SecurityError(
            f"{path} holds a secret key, and its mode {mode:04o} opens it to other users. "
            f"If one of them may have read or changed it, make a new key. Otherwise run: chmod 600 {real}"
        )
    if mode & 0o037:
        raise SecurityError(
            f"{path} holds a secret key, and its mode {mode:04o} opens it to other users. "
            "It belongs to root: give it, or mount it with, mode 0440 and a group that only you are in."
        )
