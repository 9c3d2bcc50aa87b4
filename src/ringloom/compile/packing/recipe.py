"""`Recipe`: the steps on single ciphertexts that carry out one operation on packed tensors.

An operation's `lower` writes its recipe once, knowing nothing of parameters or depths. Its levels, its time, its noise,
its keys and its CKKS operations all follow from that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from xdsl.ir import SSAValue

from ringloom.ckks.algorithms import polynomials
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.layout import Floats, Layout
from ringloom.ir.dialects import logical

PARTIAL = "ringloom.partial"
"""An attribute with a mask of the slot bits across which a linear map leaves partial sums, whose mean is its result."""
RIPPLE = "ringloom.ripple"
"""An attribute that says by how much an operation's constant falls across its `PARTIAL` bits."""
# A whole number multiplies exactly and needs no rescale. A larger one would take up too much of the modulus.
_LARGEST_FREE_FACTOR = 2**20


@dataclass(frozen=True, eq=False)
class Part:
    """One ciphertext, `level` levels below the operation's operands. One that `is_zero` is left out of sums."""

    level: int = 0
    is_zero: bool = False


class Spread(NamedTuple):
    """What a public operand puts in the slots of one of the result's ciphertexts."""

    value: SSAValue
    number: int


Public = float | Floats | Spread


class Join:
    """The kind of step that makes one complex ciphertext of two real ones."""


class Split:
    """The kind of step that takes the real and the imaginary part."""


class Step(NamedTuple):
    """A `Join`, a `Split` or a `logical` operation, on `operands`.

    `argument` is its public operand, shift, coefficients or matrix.
    """

    kind: type
    operands: tuple[Part, ...]
    argument: Any
    results: tuple[Part, ...]

    @property
    def level(self) -> int:
        """The level at which its operands meet."""
        return max(operand.level for operand in self.operands)

    @property
    def levels(self) -> int:
        return self.results[0].level - self.level


@dataclass(eq=False)
class Recipe:
    """Records the steps of one operation, as its `lower` calls these methods.

    `layout` is that of the result, whose unused slots have to end up zero as the operands' are. Where a method takes a
    public operand, that is a number, one period of slots, or a part of a public tensor.
    """

    layout: Layout
    inputs: list[list[Part]] = field(default_factory=list)
    outputs: list[Part] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    energy: float = 1.0
    """The largest sum of squares of the weights with which a transform gathers its inputs into one slot."""
    rest: float = 0.0
    """What the unused slots hold as they enter a polynomial."""

    @property
    def levels(self) -> int:
        return max(part.level for part in self.outputs)

    def _step(self, kind: type, operands: Sequence[Part], argument: object, levels: int = 0, count: int = 1) -> Step:
        level = levels + max(operand.level for operand in operands)
        self.steps.append(Step(kind, tuple(operands), argument, tuple(Part(level) for _ in range(count))))
        return self.steps[-1]

    def add(self, x: Part, y: Part | Public) -> Part:
        if not isinstance(y, Part):
            return self._step(logical.Add, [x], _public(y)).results[0]
        # Parts that are padded and then added, as in a concatenation, mostly meet zeros.
        return y if x.is_zero else x if y.is_zero else self._step(logical.Add, [x, y], None).results[0]

    def subtract(self, x: Part, y: Part | Public) -> Part:
        if not isinstance(y, Part):
            return self.negate(self.add(self.negate(x), y))
        return self._step(logical.Subtract, [x, y], None).results[0]

    def negate(self, x: Part) -> Part:
        return self._step(logical.Negate, [x], None).results[0]

    def multiply(self, x: Part, y: Part | Public) -> Part:
        """x · y. It takes a level, unless `y` is a whole number."""
        if isinstance(y, Part):
            return self._step(logical.Multiply, [x, y], None, 1).results[0]
        factor = _public(y)
        is_free = isinstance(factor, float) and factor.is_integer() and abs(factor) <= _LARGEST_FREE_FACTOR
        return self._step(logical.Multiply, [x], factor, int(not is_free)).results[0]

    def zero(self, like: Part) -> Part:
        self.steps.append(Step(logical.Multiply, (like,), 0.0, (Part(like.level, is_zero=True),)))
        return self.steps[-1].results[0]

    def rotate(self, x: Part, shift: int) -> Part:
        """As `torch.roll`."""
        return self._step(logical.Rotate, [x], int(shift)).results[0]

    def join(self, x: Part, y: Part) -> Part:
        """2·(x + i·y). Whatever is made of it has to go through `split`, as tensors are real."""
        return self._step(Join, [x, y], None).results[0]

    def split(self, x: Part, count: int) -> Sequence[Part]:
        """2·Re x, and for a `count` of two, 2·Im x."""
        return self._step(Split, [x], None, count=count).results

    def polynomial(self, x: Part, coefficients: ArrayLike) -> Part:
        """A Chebyshev series on [−1, 1]."""
        series = tuple(np.asarray(coefficients, np.float64).tolist())
        return self._step(logical.Polynomial, [x], series, polynomials.levels(series)).results[0]

    def transform(self, xs: Sequence[Part], matrix: BlockMatrix) -> Sequence[Part]:
        return self._step(logical.BlockTransform, xs, matrix, 1, matrix.outputs).results

    def used(self, number: int) -> Floats:
        """One period of a result's ciphertext, with 1 in the slots that hold an element and 0 in the others."""
        return (self.layout.elements[number] >= 0).astype(np.float64)


def _public(operand: Public) -> Public:
    if isinstance(operand, Spread | Real):
        return operand if isinstance(operand, Spread) else float(operand)
    return shortest(np.asarray(operand, np.float64).ravel())


def shortest(slots: Floats) -> float | Floats:
    """One period of slots, cut to the shortest that repeats."""
    while (half := len(slots) // 2) and np.array_equal(slots[:half], slots[half:]):
        slots = slots[:half]
    return slots if len(slots) > 1 else float(slots[0])
