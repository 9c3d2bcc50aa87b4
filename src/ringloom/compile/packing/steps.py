"""Splits the shifts of diagonals into baby and giant steps (Halevi and Shoup 2018)."""

from dataclasses import dataclass

import numpy as np

from ringloom.ckks.layout import Integers, width
from ringloom.compile.packing import costs


@dataclass(frozen=True)
class Keys:
    """The ring's slot count, and the shifts modulo that which have a key. None means that any key can be made."""

    slots: int
    available: frozenset[int] | None = None

    def cost(self, shifts: Integers) -> float:
        """Of the keys for distinct, nonzero `shifts`."""
        if self.available is None:
            return costs.KEY * len(shifts)
        return costs.PROHIBITIVE * len(set((shifts % self.slots).tolist()) - self.available)


def split_shifts(
    shifts: Integers, period: int, keys: Keys, inputs: float = 1, outputs: float = 1
) -> tuple[Integers, Integers]:
    """The cheapest (baby, giant) with baby + giant = shift modulo `period`, for each of the distinct `shifts`.

    One step is the shift's low bits and the other its high bits, both signed, so that layers share their keys. A baby
    step is paid for `inputs` times and a giant step `outputs` times.
    """
    moduli = 1 << np.arange(width(period) + 1)[:, None]
    low = _centre(shifts, moduli)
    high = _centre(shifts - low, period)
    (low_steps, low_keys), (high_steps, high_keys) = _count_steps(low, keys), _count_steps(high, keys)
    babies, giants = np.stack([low_steps, high_steps]), np.stack([high_steps, low_steps])
    work = inputs * (costs.BABY_STEP * babies + costs.DECOMPOSITION * (babies > 0)) + outputs * costs.ROTATION * giants
    is_swapped, cut = np.unravel_index(np.argmin(work + low_keys + high_keys), work.shape)
    return (high[cut], low[cut]) if is_swapped else (low[cut], high[cut])


def _centre(values: Integers, modulus: Integers | int) -> Integers:
    return (values + modulus // 2 & modulus - 1) - modulus // 2


def _count_steps(steps: Integers, keys: Keys) -> tuple[Integers, np.ndarray]:
    """For each row, the number of distinct nonzero steps and the cost of their keys."""
    ordered = np.sort(steps)
    is_new = ordered != 0
    is_new[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    return is_new.sum(1), np.array([keys.cost(row[new]) for row, new in zip(ordered, is_new, strict=True)])
