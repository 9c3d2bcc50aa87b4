"""Follows elements back through rearrangements.

A value may be only elements of inputs and constants, as after `cat`, `stack`, `pad` or a slice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.tensor.emitter import Materials, Traced, constant_of, material_of
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import shape_of
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.ir.types import is_encrypted


@dataclass(frozen=True, eq=False)
class Pieces:
    """For each input by position, the row-major place of each element in it, or −1. The others are `constants`."""

    places: dict[int, Tensor]
    constants: Tensor

    @property
    def is_constant(self) -> Tensor:
        return sum((places >= 0 for places in self.places.values()), torch.zeros_like(self.constants)) == 0

    @property
    def is_of_one_input(self) -> bool:
        return len(self.places) == 1 and not self.is_constant.any()


# An element's number among those of all inputs, counted from 1; and where that is 0, its constant.
_Numbered = tuple[Tensor, Tensor]


def pieces_of(x: SSAValue, inputs: Sequence[SSAValue], materials: Materials) -> Pieces | None:
    starts = [0, *accumulate(math.prod(shape_of(each)) for each in inputs)]
    known: dict[SSAValue, _Numbered] = {}
    waiting = [x]
    while waiting:
        value, op = waiting[-1], waiting[-1].owner
        if value in inputs:
            at = inputs.index(value)
            numbers = torch.arange(starts[at], starts[at + 1], dtype=torch.float64).view(shape_of(value)) + 1
            known[waiting.pop()] = numbers, torch.zeros_like(numbers)
        elif not isinstance(op, LinearOp | semantic.Add | semantic.Multiply):
            return None
        elif unknown := [each for each in op.operands if is_encrypted(each) and each not in known]:
            waiting.append(unknown[0])
        elif (found := _through(op, known, materials)) is None:
            return None
        else:
            known[waiting.pop()] = found
    numbers, constants = known[x]
    own = ((at, (numbers > starts[at]) & (numbers <= starts[at + 1])) for at in range(len(inputs)))
    places = {at: (numbers.long() - starts[at] - 1).where(is_own, -1) for at, is_own in own if is_own.any()}
    return Pieces(places, constants) if places else None


def _through(op: Operation, known: dict[SSAValue, _Numbered], materials: Materials) -> _Numbered | None:
    numbers, constants = known[op.operands[0]]
    if isinstance(op, LinearOp):
        linear = material_of(op, materials)
        # Each row of the map has to be a single 1, or nothing.
        ones, squares = torch.ones_like(numbers), linear.map_values(torch.square)
        counts = linear.apply(ones)
        only_picks = ((counts == 0) | (counts == 1)).all() and torch.equal(squares.apply(ones), counts)
        is_whole = torch.equal(linear.map_values(torch.abs).apply(ones), counts)
        return (linear.apply(numbers), linear.apply(constants)) if only_picks and is_whole else None
    if op.operands[1] in known and isinstance(op, semantic.Add):
        others, added = known[op.operands[1]]
    elif (added := constant_of(op.operands[1], materials)) is None:
        return None
    elif isinstance(op, semantic.Multiply):
        return (numbers * added, constants * added) if ((added == 0) | (added == 1) | (numbers == 0)).all() else None
    else:
        others = torch.zeros_like(numbers)
    total, summed = numbers + others, constants + added
    return None if ((numbers * others != 0) | ((total != 0) & (summed != 0))).any() else (total, summed)


def mapped_from(x: Traced) -> tuple[Traced, LinearMap] | None:
    """The operand and the map of the linear operation that gives x, if one does."""
    if not isinstance(op := x.value.owner, LinearOp):
        return None
    return Traced(x.emitter, op.operands[0]), material_of(op, x.emitter.materials)


def numbered(x: Traced | Tensor) -> Tensor:
    """The row-major position of each element."""
    return torch.arange(math.prod(x.shape)).reshape(x.shape)
