"""Compiled kernels on disk. The cache is only ever a short cut: whatever goes wrong with it costs a compilation.

Compiled functions are kept in `~/.cache/ringloom`, or in `RINGLOOM_CACHE`, named by a hash of their IR, the CPU's
features and LLVM's version. Each entry has a checksum and is renamed into place, so processes can share the folder.
Entries are machine code, so those of another ordinary user are not read.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path


def directory() -> Path:
    """RINGLOOM_CACHE, or `ringloom` in the user's cache folder."""
    if chosen := os.environ.get("RINGLOOM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "ringloom"


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    """The entry's content, unless it is missing, damaged, or another user's: it will run as this one."""
    try:
        with (directory() / key).open("rb") as file:
            owner, digest, content = os.fstat(file.fileno()).st_uid, file.read(32), file.read()
    except OSError:
        return None
    return content if owner in (os.geteuid(), 0) and digest == _digest(key, content) else None


def write(key: str, content: bytes) -> None:
    """Stores an entry where that is possible. Renaming it into place lets processes share the folder."""
    with suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=folder, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(key, content) + content)
            os.replace(partial, folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)
