"""Solves for the constant factor by which each value is stored, so that multiplications by constants vanish.

A value v is stored as v / g, and g is its *storage scale*, which has nothing to do with the scale of a ciphertext.
Multiplying by a constant only changes g. A map with weights or a polynomial can give its result any g for free, so
each brings a variable. A storage scale is a tensor times a product of powers of variables, and each demand, such as
equal scales for the terms of a sum, eliminates one variable if it can.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ringloom.compile.tensor.maps.constructors import compact


class VariableKind(NamedTuple):
    """A kind of variable: those of a lower `rank` are eliminated first, and move their values by at most `freedom`."""

    rank: int
    freedom: float


FREE = VariableKind(0, 2.0**10)
INPUT = VariableKind(1, 2.0**6)
"""The unit of an input, which has to be a power of two."""
INVARIANT = VariableKind(2, 2.0**4)
"""A factor on a value before a loop. It costs a level, and so serves only to save one in every round."""
GAIN = VariableKind(3, 2.0**40)
"""A factor on a sum or a padding. It costs a level only if that needs no mask, and so beats a multiplication."""


# A value that is stored smaller than this wastes bits of every level.
_TOO_SMALL = 2.0**-6


@dataclass(eq=False)
class Variable:
    """An unknown factor of storage scales. It is 1 unless a demand solves for it; the latest of a kind goes first.

    Its solution is a number, or any tensor for which `accepts` is true.
    """

    number: int
    kind: VariableKind = FREE
    accepts: Callable[[Tensor], bool] | None = None
    exponent: int = 1
    """The highest power to which any scale raises it."""
    solution: "StorageScale | None" = None

    def restrict(self, accepts: Callable[[Tensor], bool] | None) -> None:
        before = self.accepts
        self.accepts = None if before is None or accepts is None else lambda tensor: before(tensor) and accepts(tensor)


@dataclass(frozen=True, eq=False)
class StorageScale:
    factor: Tensor
    powers: dict[Variable, int] = field(default_factory=dict)

    def __mul__(self, other: "StorageScale") -> "StorageScale":
        powers = {v: self.powers.get(v, 0) + other.powers.get(v, 0) for v in self.powers | other.powers}
        return StorageScale(compact(self.factor * other.factor), {v: power for v, power in powers.items() if power})

    def __pow__(self, exponent: int) -> "StorageScale":
        return StorageScale(self.factor**exponent, {v: power * exponent for v, power in self.powers.items()})

    def solved(self) -> "StorageScale":
        """The scale in terms of the variables that are still free."""
        scale = self
        while (variable := next((v for v in scale.powers if v.solution is not None), None)) is not None:
            assert variable.solution is not None
            rest = StorageScale(scale.factor, {v: power for v, power in scale.powers.items() if v is not variable})
            scale = rest * variable.solution ** scale.powers[variable]
        return scale


def is_one(tensor: Tensor) -> bool:
    return bool(((tensor - 1).abs() < 1e-11).all())


def nearest_power(size: Tensor) -> Tensor:
    return 2 ** size.abs().log2().round()


def _is_small_integer(factor: Tensor) -> bool:
    return factor.numel() == 1 and 1 <= abs(whole := factor.round().item()) <= FREE.freedom and is_one(factor / whole)


def equate(first: StorageScale, second: StorageScale, in_loop: bool = False) -> bool:
    """Makes two scales equal by eliminating a variable, the latest that serves, and says whether they now are."""
    ratio = (first * second**-1).solved()
    for variable, power in sorted(ratio.powers.items(), key=lambda item: (item[0].kind.rank, -item[0].number)):
        others = {v: p for v, p in ratio.powers.items() if v is not variable}
        if variable.kind is INVARIANT and not in_loop:
            continue
        is_squared = any(other.kind is GAIN and other.exponent > 1 for other in ratio.powers)
        if variable.kind is GAIN and _is_small_integer(ratio.factor) and not is_squared:
            # Multiplying by an integer costs no level, so the scales had better stay as they are. But beside the square
            # of a sum, the sum's terms would be stored that many times too small.
            for other in ratio.powers:
                other.solution = StorageScale(ratio.factor.new_ones(()))
            return is_one(ratio.factor)
        if any(p % power for p in others.values()) or (power % 2 == 0 and (ratio.factor < 0).any()):
            continue
        value = ratio.factor.sign() * ratio.factor.abs() ** (-1 / power)
        if variable.exponent * value.abs().log().abs().max() > math.log(variable.kind.freedom):
            continue
        if value.numel() > 1 and not (variable.accepts and variable.accepts(value)):
            continue
        if variable.kind is INPUT:
            if not is_one(value / nearest_power(value)) or any(other.kind is FREE for other in others):
                continue
            # What may yet become any number must not reach an input's unit.
            for other in [other for other in others if other.kind is not INPUT]:
                other.solution = StorageScale(value.new_ones(()))
                del others[other]
        variable.solution = StorageScale(value, {v: -p // power for v, p in others.items()})
        for other in others:
            other.restrict(variable.accepts)
            other.exponent = max(other.exponent, variable.exponent * abs(others[other] // power))
        return True
    return not ratio.powers and is_one(ratio.factor)


def balance(values: Sequence[tuple[StorageScale, float]]) -> None:
    """Spends the variables that no demand has taken on values that are stored too small. Each comes with its size.

    The product of a value and its reciprocal is such a one: both have a size of 1, but never in the same element.
    """
    logs = [math.log2(size) for _, size in values]
    powers: dict[Variable, dict[int, int]] = defaultdict(dict)
    for at, (scale, _) in enumerate(values):
        for variable, power in scale.solved().powers.items():
            powers[variable][at] = power
    most = round(math.log2(FREE.freedom))
    for variable, own in sorted(powers.items(), key=lambda item: item[0].number):
        if variable.kind is FREE and min(logs[at] for at in own) < math.log2(_TOO_SMALL):
            moved = {step: [logs[at] + step * power for at, power in own.items()] for step in range(most + 1)}
            # A value that is too large is as bad, since some constant has to shrink it again, and is then too small.
            best = min(moved, key=lambda step: sum(4 ** min(abs(size), 100) for size in moved[step]))
            variable.solution = StorageScale(torch.tensor(2.0**-best, dtype=torch.float64))
            for at, size in zip(own, moved[best], strict=True):
                logs[at] = size
