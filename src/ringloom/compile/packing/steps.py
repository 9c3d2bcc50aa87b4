"""Splits the shifts of diagonals into baby and giant steps (Halevi and Shoup 2018)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.costs.model import DEFAULT_COSTS, CostModel, Ratios, ratios_of
from ringloom.ckks.layout import Integers, width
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
        missing = 0 if self.available is None else np.count_nonzero(~np.isin(shifts % self.slots, list(self.available)))
        return costs.KEY * len(shifts) + costs.PROHIBITIVE * int(missing)


def split_shifts(
    shifts: Integers, period: int, keys: Keys, chained: bool, inputs: float, outputs: float
) -> tuple[Integers, Integers]:
    """The cheapest (baby, giant) with baby + giant = shift modulo `period`, for each of the distinct `shifts`.

    One step is the shift's low bits and the other its high bits, so that layers share their keys. A baby step is paid
    for `inputs` times and a giant step `outputs` times. `chained` is that of the `BlockMatrix`.
    """
    shifts = shifts.astype(np.int32)
    units, baby_count = _count_steps(shifts.tobytes(), period)
    giant_count = np.roll(baby_count, len(baby_count) // 2)
    work = inputs * (keys.ratios.baby_step * baby_count + keys.ratios.decomposition * (baby_count > 0))
    work = work + outputs * giant_count
    least, best = work + costs.KEY * baby_count, (math.inf, 0, shifts, shifts)
    # Counting keys is slow, and few splits come near enough to need it.
    for number in np.argsort(least, kind="stable").tolist():
        if least[number] > best[0]:
            break
        swapped, rest = divmod(number, len(least) // 2)
        unit, bits = divmod(rest, width(period) + 1)
        babies, giants = _halves(shifts, period, units[unit], 1 << bits)[:: -1 if swapped else 1]
        giants = giants % period if chained else giants
        needed = np.sort(np.concatenate([babies, np.diff(np.sort(giants), prepend=np.int32(0)) if chained else giants]))
        best = min(best, (work[number] + keys.cost(needed[_is_new(needed)]), number, babies, giants))
    return best[2].astype(np.int64), best[3].astype(np.int64)


@lru_cache(maxsize=1024)
def _count_steps(data: bytes, period: int) -> tuple[list[int], Integers]:
    """The units, and the distinct low and then high halves of every split. A search asks about some shifts often."""
    shifts: NDArray[Any] = np.frombuffer(data, np.int32)
    moduli, units = 1 << np.arange(width(period) + 1, dtype=np.int32)[:, None], _units(shifts, period)
    lows, highs = zip(*(_halves(shifts, period, unit, moduli) for unit in units), strict=True)
    return units, np.count_nonzero(_is_new(np.sort(np.concatenate(lows + highs))), axis=1)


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
    is_new[..., 1:] &= rows[..., 1:] != rows[..., :-1]
    return is_new
