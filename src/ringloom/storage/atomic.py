"""Writes a file whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ringloom.support.errors import DeviceError, InputError, RingloomError


def check_path(path: object) -> None:
    """Raises `InputError` for what is no file name. `open` would take a number for a file descriptor."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        found = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
        raise InputError(f"A path is the name of a file, not {found}. For an open file, use to_bytes() or to_text().")


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, private: bool = False, replace: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes the name `path` once the block has succeeded and the data is on disk.

    A `private` file has mode 0600 from its first byte. Without `replace`, an existing file raises `InputError`.
    A symbolic link is followed. A pipe or a device is written directly, since renaming would remove it.
    """
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{target.name[:64]}.{secrets.token_hex(6)}.partial")
        mode = 0o600 if private else target.stat().st_mode & 0o777 if target.exists() else 0o666
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else _rename_to_new)(partial, target)
        finally:
            with suppress(OSError):
                partial.unlink()
    except MemoryError:
        raise DeviceError(f"Memory ran out while writing {path}; nothing was written. Free some and retry.") from None
    except OSError as error:
        raise _explain(error, path) from error


def sync(path: str | os.PathLike[str]) -> None:
    """Returns once a file's data, or a folder's names, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _rename_to_new(partial: Path, target: Path) -> None:
    """A hard link fails on an existing name, so two writers cannot both win."""
    try:
        os.link(partial, target)
    except FileExistsError:
        raise
    except OSError:
        # FAT and some network file systems have no hard links: claim the name first.
        target.touch(0o600, exist_ok=False)
        os.replace(partial, target)


def _explain(error: OSError, path: str | os.PathLike[str]) -> RingloomError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DeviceError(f"There is no room for {path} ({error.strerror}); nothing was written. Free some space.")
    if isinstance(error, FileExistsError):
        return InputError(f"{path} exists. Choose another name, or replace it with force=True (--force).")
    return InputError(f"Cannot write {path}: {error.strerror}. Check the path and its permissions.")
