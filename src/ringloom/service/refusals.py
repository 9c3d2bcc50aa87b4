"""The answers that are no success, and which error becomes which."""

import errno
import logging
import traceback

from ringloom.support import errors

log = logging.getLogger("ringloom.service")


class Refusal(Exception):
    """`code` is for programs, and `detail` for people."""

    def __init__(self, status: int, code: str, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.headers = status, code, detail, headers


def no_keys() -> Refusal:
    return Refusal(404, "no_keys", "There are no such keys: they expired, were deleted or never came. Upload them.")


def no_job() -> Refusal:
    return Refusal(404, "no_job", "There is no such job: it expired, was deleted or never came. Send it again.")


def lost() -> Refusal:
    return Refusal(410, "lost", "The service stopped before this job was done. Send it again.")


def stopping() -> Refusal:
    return Refusal(503, "stopping", "The service is stopping. Try again shortly.", {"Retry-After": "1"})


def no_room() -> Refusal:
    return Refusal(507, "no_room", "The service's disk is full. Tell its operator.")


def refusal_for(error: BaseException) -> Refusal:
    """A client is told of its own faults. The service's go to the log, without their messages: those may quote data."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, errors.KeyMismatchError | errors.MissingKeyError):
        return Refusal(409, "mismatch", str(error))
    if isinstance(error, errors.FormatError | errors.InputError | errors.StateError | errors.SecurityError):
        return Refusal(422, "invalid", str(error))
    if isinstance(error, OSError | errors.DeviceError):
        log.error("%s", error)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return no_room()
    else:
        log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return Refusal(500, "failed", f"The service failed with {type(error).__name__}. Its operator's log says more.")
