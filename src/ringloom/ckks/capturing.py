"""Tells whether this thread is capturing engine calls, for the code that must then act otherwise."""

from contextvars import ContextVar
from typing import Any

from ringloom.support.errors import CaptureError

# The `EagerCapture` in progress. It belongs to a layer above this one.
current_capture: ContextVar[Any] = ContextVar("current_capture", default=None)


def refuse_in_capture(action: str) -> None:
    """Randomness that was drawn during a capture would be the same in every call of the program."""
    if current_capture.get() is not None:
        raise CaptureError(f"{action} cannot be captured. Do it outside, and pass the result as an argument.")
