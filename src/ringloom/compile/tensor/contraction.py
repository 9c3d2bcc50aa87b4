"""What a contraction of two encrypted tensors computes, and how one of its operands is rearranged into diagonals."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.tensor.values import shape_of
from ringloom.ir import get_attribute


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

    With a `skew`, the right operand comes as its diagonals.
    """

    left: str
    right: str
    output: str
    sizes: dict[str, int]
    shape: tuple[int, ...]
    skew: Skew | None = None

    @classmethod
    def of(cls, op: Operation) -> Self:
        left, right, output = get_attribute(op, "equation").replace("->", ",").split(",")
        sizes = dict(zip(left + output, _long_axes(op.operands[0]) + _long_axes(op.results[0]), strict=True))
        skew = get_attribute(op, "diagonals")
        return cls(left, right, output, sizes, shape_of(op.results[0]), skew and Skew(*skew))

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
        return torch.einsum(f"...{self.left},...{self.right}->...{self.output}", x, y).reshape(-1, *self.shape)


def labelled_axes(shape: tuple[int, ...], term: str) -> dict[str, int]:
    """The axis that each letter of a term stands for."""
    return dict(zip(term, (axis for axis, size in enumerate(shape) if size > 1), strict=True))


def _long_axes(value: SSAValue) -> tuple[int, ...]:
    return tuple(size for size in shape_of(value) if size > 1)
