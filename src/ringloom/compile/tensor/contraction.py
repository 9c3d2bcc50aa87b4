"""What a contraction of two encrypted tensors computes, and how one of its operands is rearranged into diagonals."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.tensor.values import shape_of
from ringloom.ir import get_attribute

SHEARED_GAIN = 8
"""Its steps double both operands and the result, as they take real parts. That costs nothing once scales are folded."""


class Skew(NamedTuple):
    """The diagonals of the matrix W that a tensor has along its axes labelled `summed` and `free`.

    W is cut into blocks of `rows` by `columns`, both powers of two. A block has as many diagonals as its shorter side,
    each as long as its longer one. Diagonal g + s, for s < `babies` and g a multiple of that, has
    W[(x + s) mod rows, (x − g) mod columns] at x. The diagonals run along `summed`, and x along `free`.
    """

    summed: str
    free: str
    rows: int
    columns: int
    babies: int

    @property
    def diagonals(self) -> int:
        return min(self.rows, self.columns)

    @property
    def length(self) -> int:
        return max(self.rows, self.columns)

    def shape(self, height: int, width: int) -> tuple[int, int]:
        return -(-height // self.rows) * self.diagonals, -(-width // self.columns) * self.length

    def places(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """For each element of W, the number of its diagonal and its place there."""
        row, column = torch.arange(height)[:, None], torch.arange(width)
        diagonal = (row - column) % self.diagonals
        baby = diagonal % self.babies
        x = (row - baby if self.rows > self.columns else column + diagonal - baby) % self.length
        return row // self.rows * self.diagonals + diagonal, column // self.columns * self.length + x


@dataclass(frozen=True)
class Contraction:
    """A letter for each axis longer than 1, as in `einsum`. Every letter is in at least two of the three terms.

    With a `skew`, the right operand comes as its diagonals. `sheared` has the letters of an attention's queries and
    keys. The term with both then has, at [q, s], what belongs to key (q + s) mod length, and there is a `SHEARED_GAIN`.
    """

    left: str
    right: str
    output: str
    sizes: dict[str, int]
    shape: tuple[int, ...]
    skew: Skew | None = None
    sheared: str = ""

    @classmethod
    def of(cls, op: Operation) -> Self:
        left, right, output = get_attribute(op, "equation").replace("->", ",").split(",")
        sizes = dict(zip(left + output, _long_axes(op.operands[0]) + _long_axes(op.results[0]), strict=True))
        skew = get_attribute(op, "diagonals")
        return cls(
            left, right, output, sizes, shape_of(op.results[0]), skew and Skew(*skew), get_attribute(op, "sheared", "")
        )

    @property
    def equation(self) -> str:
        return f"{self.left},{self.right}->{self.output}"

    @property
    def summed(self) -> str:
        return "".join(label for label in self.left if label not in self.output)

    def lengths(self, term: str) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in term)

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """On tensors with a leading axis of samples."""
        if skew := self.skew:
            axes = [1 + self.right.index(label) for label in skew[:2]]
            matrix = self.lengths(skew.summed + skew.free)
            y = y.movedim(axes, [-2, -1])[(..., *skew.places(*matrix))].movedim([-2, -1], axes)
        x, y = x.reshape(-1, *self.lengths(self.left)), y.reshape(-1, *self.lengths(self.right))
        x, y = self._turned(x, self.left, -1), self._turned(y, self.right, -1)
        z = self._turned(torch.einsum(f"...{self.left},...{self.right}->...{self.output}", x, y), self.output, 1)
        return (z * SHEARED_GAIN if self.sheared else z).reshape(-1, *self.shape)

    def _turned(self, x: Tensor, term: str, sign: int) -> Tensor:
        if not self.sheared or not set(self.sheared) <= set(term):
            return x
        queries, keys = (1 + term.index(label) for label in self.sheared)
        return shear(x, queries, keys, sign)


def shear(x: Tensor, queries: int, keys: int, sign: int = 1) -> Tensor:
    """Turns each row along the axis `keys` by its number along the axis `queries`. A `sign` of −1 turns it back."""
    q, s = (torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.dim() - 1 - axis)) for axis in (queries, keys))
    return x.gather(keys, ((s + sign * q) % x.shape[keys]).expand(x.shape))


def labelled_axes(shape: tuple[int, ...], term: str) -> dict[str, int]:
    """The axis that each letter of a term stands for."""
    return dict(zip(term, (axis for axis, size in enumerate(shape) if size > 1), strict=True))


def _long_axes(value: SSAValue) -> tuple[int, ...]:
    return tuple(size for size in shape_of(value) if size > 1)
