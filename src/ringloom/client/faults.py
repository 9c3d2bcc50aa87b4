"""What a check finds wrong with the values of an input. Whoever asked for it decides whether that is an error."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ringloom.support.errors import InputError

_INDICES_KEPT = 1000


class Fault(NamedTuple):
    """`wrong` has the input's shape. `cause` names its first value, and the way out. It shows no other value."""

    wrong: NDArray[np.bool_]
    cause: str

    def error(self, advice: str = "") -> InputError:
        indices = np.argwhere(self.wrong)
        others = len(indices) - 1
        more = f" It is refused, like {others:,} more value{'s' * (others > 1)}." if others else ""
        return InputError(f"{self.cause}{more} {advice}".rstrip(), map(tuple, indices[:_INDICES_KEPT].tolist()))


Refuse = Callable[[Fault], None]
"""Takes each fault that a check finds. If it returns, the check goes on, and leaves any number in those places."""


def fail(fault: Fault) -> NoReturn:
    raise fault.error()


def first_of(wrong: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell of a file that holds no number. `cause` names its place there, and the way out."""

    cause: str


def is_missing(cell: object) -> bool:
    """None, NaN, or the NA or NaT of pandas, which a client need not have."""
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def as_number(cell: Any, otherwise: float) -> float:
    """NaN for a missing one."""
    try:
        return math.nan if is_missing(cell) else float(cell)
    except (TypeError, ValueError, OverflowError):
        return otherwise


def each_cell(convert: Callable[[Any], float], cells: NDArray[Any]) -> NDArray[np.float64]:
    """Converts each distinct cell once, unless one cannot be hashed."""
    listed = list(cells.flat) if cells.dtype.kind in "mM" else cells.ravel().tolist()
    with suppress(TypeError):
        convert = {cell: convert(cell) for cell in set(listed)}.__getitem__
    return np.fromiter(map(convert, listed), np.float64, len(listed)).reshape(cells.shape)
