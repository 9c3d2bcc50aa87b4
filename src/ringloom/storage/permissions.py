"""Refuses a file with a secret that another user could have read or written."""

import os
import shlex
import stat

from ringloom.support.errors import SecurityError

_ROOT = 0


def check_private(path: str, status: os.stat_result) -> None:
    """`status` is that of the open file, so that no other file can take its name after the check.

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
