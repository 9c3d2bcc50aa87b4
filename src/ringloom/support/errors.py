"""The exceptions that ringloom raises. Each message names the cause and the way out."""

from collections.abc import Iterable


class RingloomError(Exception):
    """The base of every error that ringloom raises."""


class CaptureError(RingloomError):
    """A function or model uses something that cannot become a program."""


class PlanningError(RingloomError):
    """No plan meets the request: its tolerance, its depth or its interface."""


class InputError(RingloomError):
    """An argument has the wrong shape, type or range. `indices` holds the offending positions, where there are any."""

    def __init__(self, message: str, indices: Iterable[tuple[int, ...]] = ()) -> None:
        super().__init__(message)
        self.indices = tuple(indices)


class StateError(RingloomError):
    """A ciphertext's depth, scale or components do not allow the operation."""


class SecurityError(RingloomError):
    """The parameters fall short of the security level asked for."""


class KeyMismatchError(RingloomError):
    """A key and a ciphertext, or two of either, belong to different secrets or parameters."""


class MissingKeyError(RingloomError):
    """An operation needs an evaluation key that was not supplied."""


class DecryptionError(RingloomError):
    """A decrypted result lies far outside what its plan allows, or `encrypt` refused a row. Never tell the server.

    `rows` are the rows that are not to be trusted, counted from 0, or None where the rows are not independent.
    """

    def __init__(self, message: str, rows: Iterable[int] | None = None) -> None:
        super().__init__(message)
        self.rows = None if rows is None else tuple(rows)


class FormatError(RingloomError):
    """A file or a program text is damaged, of the wrong kind, too large or of a later version."""


class DeviceError(RingloomError):
    """The requested device, CPU target or memory is not available."""


class ServiceError(RingloomError):
    """A service cannot be reached, refuses a request, or is not the one that a secret key was made for.

    `status` is the HTTP status of its answer, where there was one.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class MissingPackageError(RingloomError, ModuleNotFoundError):
    """What was asked for needs more than is installed."""
