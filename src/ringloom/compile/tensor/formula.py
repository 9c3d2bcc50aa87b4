"""Functions of one variable, as short straight-line programs over a table of primitives."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.support.errors import FormatError


class Application(NamedTuple):
    """A primitive applied to earlier values, of which number 0 is the variable and number k the result of step k."""

    name: str
    operands: tuple[int, ...] = (0,)
    parameter: float = 0.0


def _without_parameter(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, _: function(x)


_SMOOTH = "asinh atan cos cosh erf exp sigmoid sin sinc sinh tanh"

# Each takes its operands, then its parameter. That of "step" is a distance from zero that its operand is known to keep.
PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: _without_parameter(getattr(torch, name)) for name in _SMOOTH.split()},
    "add": lambda x, y, _: x + y,
    "subtract": lambda x, y, _: x - y,
    "multiply": lambda x, y, _: x * y,
    "shift": lambda x, offset: x + offset,
    "scale": lambda x, factor: x * factor,
    "relu": lambda x, _: x.relu(),
    "step": lambda x, _: (x > 0).to(x.dtype),
    "power": lambda x, exponent: x**exponent,
    "log": lambda x, _: x.log(),
    "elu": lambda x, alpha: F.elu(x, alpha),
    "silu": lambda x, _: F.silu(x),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "softplus": lambda x, _: F.softplus(x, threshold=40),
}
_ARITHMETIC = frozenset({"add", "subtract", "multiply", "shift", "scale"})


class Corner(NamedTuple):
    """A point where a formula may have a kink or a jump. The variable is known to stay `gap` away from it.

    `sides` has 1 if a jump lies just above the point, and −1 if one lies just below it. The formula's value number
    `operand` changes its sign there, with a slope of this size.
    """

    at: float
    gap: float
    sides: frozenset[int]
    operand: int
    slope: float


@dataclass(frozen=True)
class Formula:
    """A function of one variable: the value of the last step, or the variable if there is none."""

    steps: tuple[Application, ...] = ()

    @classmethod
    def of(cls, name: str, parameter: float = 0.0) -> "Formula":
        return cls((Application(name, (0,), float(parameter)),))

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> "Formula":
        try:
            steps = tuple(
                Application(name, tuple(operands), float(parameter)) for name, operands, parameter in json.loads(text)
            )
            formula = Formula(steps)
            formula(torch.ones(1))
        except (ValueError, TypeError, LookupError) as error:
            raise FormatError(f"{text[:80]!r} is not a formula: {error!r}") from None
        return formula

    def to_text(self) -> str:
        return json.dumps(self.steps, separators=(",", ":"))

    def __str__(self) -> str:
        names = (f"x^{s.parameter:g}" if s.name == "power" else s.name for s in self.steps if s.name not in _ARITHMETIC)
        return ", ".join(dict.fromkeys(names)) or "polynomial"

    def __call__(self, x: Tensor) -> Tensor:
        return self._values(x)[-1]

    def _values(self, x: Tensor) -> list[Tensor]:
        values = [x]
        for name, operands, parameter in self.steps:
            values.append(PRIMITIVES[name](*(values[operand] for operand in operands), parameter))
        return values

    @property
    def is_polynomial(self) -> bool:
        return all(step.name in _ARITHMETIC for step in self.steps)

    @property
    def has_steps(self) -> bool:
        return any(step.name == "step" for step in self.steps)

    def near_step(self, x: Tensor, share: float) -> Tensor:
        """Where a step's operand is not zero, but within `share` of the largest in its sample."""
        values, near = self._values(x), torch.zeros_like(x, dtype=torch.bool)
        for size in (
            values[step.operands[0]].abs() for step in self.steps if step.name == "step" and not step.parameter
        ):
            largest = size.nan_to_num().reshape(len(x), -1).amax(1).view(-1, *[1] * (x.dim() - 1))
            near |= (size > 0) & (size < share * largest)
        return near

    @property
    def degree(self) -> int:
        """The degree of a polynomial formula, cancellation aside."""
        degrees = [1]
        for name, operands, _ in self.steps:
            degrees.append((sum if name == "multiply" else max)(degrees[operand] for operand in operands))
        return degrees[-1]

    def then(self, outer: "Formula") -> "Formula":
        """outer(self(x))."""
        numbers = {step: number for number, step in enumerate(self.steps, 1)}
        _append(numbers, outer, len(self.steps))
        return Formula(tuple(numbers))

    def combine(self, name: str, other: "Formula") -> "Formula":
        """name(self(x), other(x)), in which common steps stand once."""
        numbers = {step: number for number, step in enumerate(self.steps, 1)}
        last = _append(numbers, other, 0)
        return Formula((*numbers, Application(name, (len(self.steps), last))))

    def singular_operands(self, x: Tensor) -> Iterator[tuple[Literal["pole", "edge"], Tensor]]:
        """The operands at `x` of the steps that are infinite at zero (a pole), or undefined below (an edge)."""
        values = self._values(x)
        for name, operands, parameter in self.steps:
            if name == "log" or (name == "power" and parameter < 0):
                yield "pole", values[operands[0]]
            elif name == "power" and parameter % 1:
                yield "edge", values[operands[0]]

    def distances(self, x: Tensor, low: float, high: float) -> Iterator[Tensor]:
        """How far x is from each jump in an interval: as it stands, and by the step's own operand, in x's units."""
        values = self._values(x)
        for corner in self._crossings(low, high):
            if corner.sides and not corner.gap:
                yield from ((x - corner.at).abs(), values[corner.operand].abs() / corner.slope)

    def corners(self, low: float, high: float) -> list[Corner]:
        """The points inside an interval at which the operand of a `relu` or a `step` changes sign, in order."""
        near = 1e-9 * (high - low)
        distinct: list[Corner] = []
        for corner in sorted(self._crossings(low, high), key=lambda each: (each.at, each.gap)):
            if distinct and corner.at - distinct[-1].at <= near:
                distinct[-1] = distinct[-1]._replace(sides=distinct[-1].sides | corner.sides)
            else:
                distinct.append(corner)
        return [corner for corner in distinct if low + near < corner.at < high - near]

    def _crossings(self, low: float, high: float) -> Iterator[Corner]:
        grid = torch.linspace(low, high, 4097, dtype=torch.float64)
        for number, (name, operands, parameter) in enumerate(self.steps):
            if name not in ("relu", "step"):
                continue
            head = Formula(self.steps[:number])
            operand = head._values(grid)[operands[0]]
            for index in (operand > 0).diff().nonzero().flatten().tolist():
                cell = grid[index : index + 2]
                slope = ((operand[index + 1] - operand[index]).abs() / (cell[1] - cell[0])).item()
                for _ in range(4):
                    fine = torch.linspace(cell[0], cell[1], 1025, dtype=torch.float64)
                    place = int((head._values(fine)[operands[0]] > 0).diff().int().argmax())
                    cell = fine[place : place + 2]
                sides = frozenset(() if name == "relu" else [1 if operand[index + 1] > 0 else -1])
                yield Corner(cell.mean().item(), parameter / slope if parameter else 0.0, sides, operands[0], slope)


def _append(numbers: dict[Application, int], formula: Formula, variable: int) -> int:
    renamed = [variable]
    for step in formula.steps:
        step = step._replace(operands=tuple(renamed[operand] for operand in step.operands))
        renamed.append(numbers.setdefault(step, len(numbers) + 1))
    return renamed[-1]
