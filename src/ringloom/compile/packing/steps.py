"""Splits the shifts of diagonals into baby and giant steps (Halevi and Shoup 2018)."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.costs.model import DEFAULT_COSTS, CostModel, Ratios, ratios_of
from ringloom.ckks.layout import Floats, Integers, width
from ringloom.compile.packing import costs

_DEFAULT_RATIOS = ratios_of(DEFAULT_COSTS)


@dataclass(frozen=True)
class Keys:
    """The ring's slot count, and the shifts modulo that which have a key. None means that any key can be made.

    `ratios` price the steps that use the keys, and `conjugates` says whether that has one.
    """

    slots: int
    available: frozenset[int] | None = None
    ratios: Ratios = _DEFAULT_RATIOS
    conjugates: bool = True

    @classmethod
    def of(
        cls, slots: int, rotations: Iterable[int] | None, model: CostModel = DEFAULT_COSTS, conjugates: bool = False
    ) -> "Keys":
        available = None if rotations is None else frozenset(shift % slots for shift in rotations)
        return cls(slots, available, ratios_of(model), conjugates or rotations is None)

    def cost(self, shifts: Integers) -> float:
        """The cost of the keys for distinct, nonzero `shifts`.

        Those at hand cost the same, so that a retrained model takes the same steps, at the depths that they serve.
        """
        return float(self.costs(shifts, np.ones(shifts.shape, bool)))

    def costs(self, shifts: Integers, counted: NDArray[np.bool_]) -> Floats:
        """That of each row, in which only the `counted` shifts need a key."""
        missing = False if self.available is None else ~np.isin(shifts % self.slots, list(self.available))
        return costs.KEY * counted.sum(-1) + costs.PROHIBITIVE * (counted & missing).sum(-1)


def split_shifts(
    shifts: Integers, period: int, keys: Keys, chained: bool, inputs: float, outputs: float
) -> tuple[Integers, Integers]:
    """The cheapest (baby, giant) with baby + giant = shift modulo `period`, for each of the distinct `shifts`.

    One step is the shift's low bits and the other its high bits, so that layers share their keys. A baby step is paid
    for `inputs` times and a giant step `outputs` times. `chained` is that of the `BlockMatrix`.
    """
    shifts = shifts.astype(np.int32)
    baby_count, giant_count, key_costs = _price_splits(shifts.tobytes(), period, keys, chained)
    work = inputs * (keys.ratios.baby_step * baby_count + keys.ratios.decomposition * (baby_count > 0))
    best = int(np.argmin(work + outputs * giant_count + key_costs))
    swapped, number = divmod(best, len(key_costs) // 2)
    unit, bits = divmod(number, width(period) + 1)
    low, high = (half.astype(np.int64) for half in _halves(shifts, period, _units(shifts, period)[unit], 1 << bits))
    babies, giants = (high, low) if swapped else (low, high)
    return babies, giants % period if chained else giants


@lru_cache(maxsize=1024)
def _price_splits(data: bytes, period: int, keys: Keys, chained: bool) -> tuple[Integers, Integers, Floats]:
    """The baby steps, giant steps and cost of keys of every split. A search asks about the same shifts many times."""
    shifts: NDArray[Any] = np.frombuffer(data, np.int32)
    moduli = 1 << np.arange(width(period) + 1, dtype=np.int32)[:, None]
    lows, highs = zip(*(_halves(shifts, period, unit, moduli) for unit in _units(shifts, period)), strict=True)
    babies = np.sort(np.concatenate(lows + highs))
    counts = _is_new(babies).sum(1)
    giants = np.roll(babies, len(babies) // 2, 0)
    steps = np.diff(np.sort(giants & (period - 1)), prepend=np.int32(0)) if chained else giants
    needed = np.sort(np.concatenate([babies, steps], axis=1))
    return counts, np.roll(counts, len(counts) // 2), keys.costs(needed, _is_new(needed))


def _halves(shifts: Integers, period: int, unit: int, modulus: Any) -> tuple[Integers, Integers]:
    """(low, high), where low is `unit` times a number below `modulus`. Products may wrap: periods divide 2^32."""
    low = _centre(unit * _centre(shifts * pow(unit, -1, period), modulus), period)
    return low, _centre(shifts - low, period)


def _units(shifts: Integers, period: int) -> list[int]:
    """Odd numbers that the shifts may be small multiples of, as those of a transpose are of the width less one."""
    sizes = np.abs(_centre(shifts[shifts != 0], period))
    least = int(sizes.min()) if len(sizes) else 1
    return sorted({1, *(step // (step & -step) for step in (least, commonest_step(shifts, period)))})


def commonest_step(shifts: Integers, period: int) -> int:
    """The least of the differences that most pairs of the distinct `shifts` have, modulo `period`."""
    return _commonest_step(shifts.astype(np.int32).tobytes(), period)


@lru_cache(maxsize=256)
def _commonest_step(data: bytes, period: int) -> int:
    shifts = np.frombuffer(data, np.int32)
    if len(shifts) < 2:
        return 1
    if len(shifts) ** 2 < 4 * period:
        counts: NDArray[Any] = np.bincount(((shifts[:, None] - shifts) % period).ravel())
    else:
        counts = np.fft.irfft(np.abs(np.fft.rfft(np.bincount(shifts % period, minlength=period))) ** 2).round()
    return 1 + int(counts[1:].argmax())


def _centre(values: Integers, modulus: Integers | int) -> Integers:
    return ((values + modulus // 2) & (modulus - 1)) - modulus // 2


def _is_new(rows: Integers) -> np.ndarray:
    """Marks the first of each nonzero value in each sorted row."""
    is_new = rows != 0
    is_new[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    return is_new
