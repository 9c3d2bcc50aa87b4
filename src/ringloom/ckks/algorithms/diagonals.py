"""Splits the diagonals of a matrix into baby and giant steps (Halevi and Shoup 2018)."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.block_matrix import BlockMatrix, chain_steps
from ringloom.ckks.costs.model import DEFAULT_COSTS, ratios_of
from ringloom.ckks.encoding import Slots, Values, as_slots
from ringloom.ckks.keys.evaluation import signed_shift
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.support.errors import InputError, MissingKeyError

# Every engine splits alike, whatever its machine, so that keys made for a matrix on one serve on another.
_RATIOS = ratios_of(DEFAULT_COSTS)
_BABY_STEP = _RATIOS.baby_step
# A rotation that divides only one of its two components by P.
_GIANT_STEP = 1 - _RATIOS.division / 2
# In rotations. It is small, so that time decides, and fewer keys only among splits that are about as fast.
_KEY = 0.125


class Split(NamedTuple):
    """shift = giant + baby, where the baby step lies in [low, low + step)."""

    step: int
    low: int
    chained: bool

    def babies(self, shifts: NDArray[np.int64]) -> NDArray[np.int64]:
        return (shifts - self.low) % self.step + self.low


def _splits(shifts: NDArray[np.int64], slots: int) -> Iterator[Split]:
    stride = max(int(np.gcd.reduce(shifts)), 1)
    steps = {1 << bits for bits in range(slots.bit_length())}
    steps |= {stride * count for count in range(1, int(3 * len(shifts) ** 0.5) + 1)}
    for step in sorted(steps):
        for low in dict.fromkeys((0, -(step // 2), 1 - step)):
            yield from (Split(step, low, chained) for chained in (False, True))


@lru_cache(maxsize=64)
def ranked_splits(shifts: tuple[int, ...], slots: int) -> tuple[tuple[Split, frozenset[int]], ...]:
    """The ways to split these shifts, each with the keys that it needs, cheapest first."""
    array, ranked = np.array(shifts, np.int64), {}
    for split in _splits(array, slots):
        babies = split.babies(array)
        giants, steps = set(((array - babies) % slots).tolist()), set((babies % slots).tolist()) - {0}
        keys = frozenset(steps | ({step for _, step in chain_steps(giants)} if split.chained else giants)) - {0}
        ranked[split, keys] = _BABY_STEP * len(steps) + _GIANT_STEP * len(giants - {0}) + _KEY * len(keys)
    return tuple(sorted(ranked, key=ranked.__getitem__))


def terms_of(shifts: NDArray[np.int64], split: Split, slots: int) -> NDArray[np.int64]:
    """Those of a `BlockMatrix` whose diagonals have these shifts."""
    babies = split.babies(shifts)
    giants, zeros = (shifts - babies) % slots, np.zeros_like(shifts)
    return np.stack([zeros, giants, zeros, babies, np.arange(len(shifts))], axis=1)[np.lexsort((babies, giants))]


def arrange(by_shift: Mapping[int, Slots], split: Split, slots: int) -> BlockMatrix:
    """The matrix of diagonals that have one period, each rotated against its giant step."""
    shifts = np.array(list(by_shift), np.int64)
    giants = shifts - split.babies(shifts)
    values = np.stack([np.roll(row, -giant) for row, giant in zip(by_shift.values(), giants.tolist(), strict=True)])
    return BlockMatrix(1, 1, terms_of(shifts, split, slots), values, chained=split.chained)


def as_shift(shift: object) -> int:
    try:
        return operator.index(shift)  # type: ignore[arg-type]
    except TypeError:
        raise InputError(f"A shift must be an integer, not {shift!r}.") from None


def rotations_for(config: CkksConfig, shifts: Iterable[int]) -> list[int]:
    """The rotation keys with which a matrix of these diagonals is applied fastest."""
    distinct = tuple(sorted({signed_shift(config, as_shift(shift)) for shift in shifts} or {0}))
    return sorted(signed_shift(config, shift) for shift in ranked_splits(distinct, config.slots)[0][1])


def _shortest_period(rows: Sequence[Slots]) -> int:
    period = max(map(len, rows))
    while period > 1 and all(
        np.array_equal(row[: period // 2], row[period // 2 : period]) for row in rows if len(row) > 1
    ):
        period //= 2
    return period


def matrix_for_keys(config: CkksConfig, given: Mapping[int, Values], has_key: Callable[[int], bool]) -> BlockMatrix:
    """Checks a user's diagonals, and splits them in the cheapest way for which there are keys."""
    if not isinstance(given, Mapping) or not given:
        raise InputError("The diagonals must be a mapping from shift to values, with at least one entry.")
    by_shift: dict[int, Slots] = {}
    for key, values in given.items():
        shift, row = signed_shift(config, as_shift(key)), np.atleast_1d(as_slots(config, values))
        if row.ndim > 1:
            raise InputError(f"The diagonal at {key} has shape {row.shape}. Give a vector or a number.")
        by_shift[shift] = by_shift[shift] + row if shift in by_shift else row
    period = _shortest_period(list(by_shift.values()))
    by_shift = {shift: np.resize(by_shift[shift], period) for shift in sorted(by_shift)}
    for split, keys in ranked_splits(tuple(by_shift), config.slots):
        if all(map(has_key, keys)):
            return arrange(by_shift, split, config.slots)
    raise MissingKeyError(
        "The rotation keys do not suffice for this linear transform. "
        f"Make them with secret.evaluation_keys(rotations={rotations_for(config, by_shift)})."
    )
