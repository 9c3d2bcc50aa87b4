"""Splits the shifts of diagonals into baby and giant steps (Halevi and Shoup 2018)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ringloom.ckks.costs.model import DEFAULT_COSTS, CostModel, Ratios, ratios_of
from ringloom.ckks.layout import Integers, width
from ringloom.compile.packing import costs

_DEFAULT_RATIOS = ratios_of(DEFAULT_COSTS)


@dataclass(frozen=True)
class Keys:
    """The ring's slot count, and the shifts modulo that which have a key. None means that any key can be made.

    `ratios` price the steps that use the keys.
    """

    slots: int
    available: frozenset[int] | None = None
    ratios: Ratios = _DEFAULT_RATIOS

    @classmethod
    def of(cls, slots: int, rotations: Iterable[int] | None, model: CostModel = DEFAULT_COSTS) -> "Keys":
        available = None if rotations is None else frozenset(shift % slots for shift in rotations)
        return cls(slots, available, ratios_of(model))

    def cost(self, shifts: Integers) -> float:
        """Of the keys for distinct, nonzero `shifts`."""
        if self.available is None:
            return costs.KEY * len(shifts)
        return costs.PROHIBITIVE * len(set((shifts % self.slots).tolist()) - self.available)


def split_shifts(
    shifts: Integers, period: int, keys: Keys, chained: bool, inputs: float, outputs: float
) -> tuple[Integers, Integers]:
    """The cheapest (baby, giant) with baby + giant = shift modulo `period`, for each of the distinct `shifts`.

    One step is the shift's low bits and the other its high bits, so that layers share their keys. A baby step is paid
    for `inputs` times and a giant step `outputs` times. `chained` is that of the `BlockMatrix`.
    """
    moduli = 1 << np.arange(width(period) + 1)[:, None]
    lows = [unit * _centre(shifts * pow(unit, -1, period), moduli) for unit in _units(shifts, period)]
    low = _centre(np.concatenate(lows), period)
    high = _centre(shifts - low, period)
    babies, giants = np.concatenate([low, high]), np.concatenate([high, low])
    if chained:
        giants %= period
    sorted_babies, sorted_giants = np.sort(babies), np.sort(giants)
    baby_count, giant_count = _is_new(sorted_babies).sum(1), _is_new(sorted_giants).sum(1)
    work = inputs * (keys.ratios.baby_step * baby_count + keys.ratios.decomposition * (baby_count > 0))
    work += outputs * giant_count
    steps = np.diff(sorted_giants, prepend=0) if chained else sorted_giants
    needed = np.sort(np.concatenate([sorted_babies, steps], axis=1))
    best = np.argmin(work + [keys.cost(row[new]) for row, new in zip(needed, _is_new(needed), strict=True)])
    return babies[best], giants[best]


def _units(shifts: Integers, period: int) -> list[int]:
    """Odd numbers that the shifts may be small multiples of, as those of a transpose are of the width less one."""
    sizes = np.abs(_centre(shifts[shifts != 0], period))
    least = int(sizes.min()) if len(sizes) else 1
    return sorted({1, least // (least & -least)})


def _centre(values: Integers, modulus: Integers | int) -> Integers:
    return (values + modulus // 2 & modulus - 1) - modulus // 2


def _is_new(rows: Integers) -> np.ndarray:
    """Marks the first of each nonzero value in each sorted row."""
    is_new = rows != 0
    is_new[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    return is_new
