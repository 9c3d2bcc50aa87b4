"""The checks of operands that the engine shares with its stand-in during a capture."""

from collections.abc import Iterable

import numpy as np

from ringloom.ckks.algorithms.diagonals import as_shift
from ringloom.ckks.values import Ciphertext, Plaintext
from ringloom.support.errors import InputError


def common_batch(first: tuple[int, ...], *others: tuple[int, ...]) -> tuple[int, ...]:
    """The batch shape that these broadcast to."""
    if others.count(first) == len(others):
        return first
    try:
        return np.broadcast_shapes(first, *others)
    except ValueError:
        raise InputError(f"Batches of shape {' and '.join(map(str, (first, *others)))} do not broadcast.") from None


def check_clear_operand(operand: object, scale: float | None) -> None:
    """Checks the second operand of `add_plaintext` or `multiply_plaintext`, which is to be encoded at `scale`."""
    if isinstance(operand, Ciphertext):
        raise InputError("The second operand is a ciphertext. Use add or multiply for two ciphertexts.")
    if isinstance(operand, Plaintext) and scale not in (None, operand.scale):
        raise InputError(f"{operand!r} is encoded already, so scale={scale} cannot apply. Give its values instead.")


def as_shifts(shifts: Iterable[int]) -> list[int]:
    try:
        return [as_shift(shift) for shift in shifts]
    except TypeError:
        raise InputError(f"The rotations must be a list of shifts, not {shifts!r}.") from None
