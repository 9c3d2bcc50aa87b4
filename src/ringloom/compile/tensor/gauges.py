"""Solves for the constant factor by which each value is stored, so that multiplications by constants vanish.

A value v is stored as v / g, and g is its gauge. Multiplying by a constant only changes the gauge. A map with weights or
a polynomial can give its result any gauge for free, so each brings a variable. A gauge is a tensor times a product of
powers of variables, and each demand, such as equal gauges for a sum, eliminates one variable if it can.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ringloom.compile.tensor.maps import compact

# A variable may move its values by this factor from their natural size, which is about 1.
_FREEDOM = 2.0**10


@dataclass(eq=False)
class Variable:
    """1 unless eliminated, higher numbers first. It stands for a number, or for any tensor that `accepts` passes."""

    number: int
    accepts: Callable[[Tensor], bool] | None = None
    exponent: int = 1
    """The highest power to which any gauge raises it."""
    solution: "Gauge | None" = None
    binary: bool = False
    """Whether it has to be a power of two, as the scale of an input does."""


@dataclass(frozen=True, eq=False)
class Gauge:
    factor: Tensor
    powers: dict[Variable, int] = field(default_factory=dict)

    def __mul__(self, other: "Gauge") -> "Gauge":
        powers = {v: self.powers.get(v, 0) + other.powers.get(v, 0) for v in self.powers | other.powers}
        return Gauge(compact(self.factor * other.factor), {v: power for v, power in powers.items() if power})

    def __pow__(self, exponent: int) -> "Gauge":
        return Gauge(self.factor**exponent, {v: power * exponent for v, power in self.powers.items()})

    def solved(self) -> "Gauge":
        """The gauge in terms of the variables that are still free."""
        gauge = self
        while (variable := next((v for v in gauge.powers if v.solution is not None), None)) is not None:
            assert variable.solution is not None
            rest = Gauge(gauge.factor, {v: power for v, power in gauge.powers.items() if v is not variable})
            gauge = rest * variable.solution ** gauge.powers[variable]
        return gauge


def is_one(tensor: Tensor) -> bool:
    return bool(((tensor - 1).abs() < 1e-11).all())


def nearest_power(size: Tensor) -> Tensor:
    return 2 ** size.abs().log2().round()


def equate(first: Gauge, second: Gauge) -> bool:
    """Makes two gauges equal by eliminating a variable, the latest that serves, and says whether they now are."""
    ratio = (first * second**-1).solved()
    for variable, power in sorted(ratio.powers.items(), key=lambda item: -item[0].number):
        others = {v: p for v, p in ratio.powers.items() if v is not variable}
        if any(p % power for p in others.values()) or (power % 2 == 0 and (ratio.factor < 0).any()):
            continue
        value = ratio.factor.sign() * ratio.factor.abs() ** (-1 / power)
        if variable.exponent * value.abs().log().abs().max() > torch.tensor(_FREEDOM).log():
            continue
        if value.numel() > 1 and not (variable.accepts and variable.accepts(value)):
            continue
        if variable.binary and not (is_one(value / nearest_power(value)) and all(other.binary for other in others)):
            continue
        variable.solution = Gauge(value, {v: -p // power for v, p in others.items()})
        for other in others:
            other.accepts = _both(other.accepts, variable.accepts)
            other.exponent = max(other.exponent, variable.exponent * abs(others[other] // power))
        return True
    return not ratio.powers and is_one(ratio.factor)


def _both(
    first: Callable[[Tensor], bool] | None, second: Callable[[Tensor], bool] | None
) -> Callable[[Tensor], bool] | None:
    return None if first is None or second is None else lambda tensor: first(tensor) and second(tensor)
