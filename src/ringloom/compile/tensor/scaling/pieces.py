"""Puts a tensor that was pieced together step by step, as by `stack`, `cat` or assignment, together in one step.

Each step is a mask, and costs a level. But every element of the outcome is one element of one earlier tensor, times a
constant and plus a constant, so one mask for each of those tensors will do.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, constant_of, material_of
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import shape_of, within
from ringloom.ir.blocks import inputs_of
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.ir.types import is_encrypted

_SPAN = 2**40
"""More than the elements of any tensor. Element i of source s has the origin s · _SPAN + i."""


class _Pieces(NamedTuple):
    """Each element is `weight` · (the element `origin` of the sources) + `shift`.

    The operations that it stands for have `joins` sums of disjoint parts, and `masks` maps or factors in a row.
    """

    origin: Tensor
    weight: Tensor
    shift: Tensor
    joins: int = 0
    masks: int = 0

    @property
    def sources(self) -> list[int]:
        return (self.origin[self.weight != 0] // _SPAN).unique().tolist()


def join_pieces(block: Block, materials: Materials) -> int:
    """Rewrites each pieced-together tensor of a block. Returns the number of rewrites, which leave dead operations."""
    inner = sum(join_pieces(region.block, materials) for op in block.ops for region in op.regions)
    maps = (material_of(op, materials) for op in block.ops if isinstance(op, LinearOp))
    leaves_gaps = any(linear.count < math.prod(linear.output_shape) for linear in maps)
    return inner + (_Joiner(materials).run(block) if leaves_gaps else 0)


class _Joiner:
    def __init__(self, materials: Materials) -> None:
        self._materials, self._count = materials, 0
        self._numbers: dict[SSAValue, int] = {}
        self._sources: list[SSAValue] = []
        self._known: dict[SSAValue, _Pieces] = {}
        self._last_join: dict[SSAValue, tuple[SSAValue, _Pieces]] = {}

    def run(self, block: Block) -> int:
        last_users = {value: op for op in block.ops for value in inputs_of(op)}
        for op in list(block.ops):
            given = inputs_of(op)
            if (pieces := self._follow(op)) is not None:
                result = op.results[0]
                self._known[result] = pieces
                if len(given) == 2 and is_encrypted(given[1]):
                    self._last_join[result] = result, pieces
                elif given[0] in self._last_join:
                    self._last_join[result] = self._last_join[given[0]]
            elif not self._add_up_pieces(op):
                for value in dict.fromkeys(given):
                    self._write(value)
            for value in given:
                if last_users.get(value, op) is op:
                    self._known.pop(value, None)
                    self._last_join.pop(value, None)
        return self._count

    def _get(self, value: SSAValue) -> _Pieces:
        if value in self._known:
            return self._known[value]
        if (number := self._numbers.setdefault(value, len(self._sources))) == len(self._sources):
            self._sources.append(value)
        shape, one = shape_of(value), torch.ones((), dtype=torch.float64)
        origin = torch.arange(math.prod(shape)).reshape(shape) + number * _SPAN
        return _Pieces(origin, one.expand(shape), (one - 1).expand(shape))

    def _follow(self, op: Operation) -> _Pieces | None:
        if not isinstance(op, LinearOp | semantic.Add | semantic.Multiply) or within(op.result):
            return None
        if isinstance(op, LinearOp):
            linear = material_of(op, self._materials)
            return _moved(self._get(op.operands[0]), linear) if linear.is_gather else None
        x, other = self._get(op.operands[0]), op.operands[1]
        if (constant := constant_of(other, self._materials)) is not None:
            if isinstance(op, semantic.Add):
                return x._replace(shift=x.shift + constant)
            return x._replace(weight=x.weight * constant, shift=x.shift * constant, masks=x.masks + 1)
        if isinstance(op, semantic.Multiply) or not is_encrypted(other):
            return None
        y = self._get(other)
        if ((x.weight != 0) & (y.weight != 0)).any():
            return None
        origin = x.origin.where(x.weight != 0, y.origin)
        return _Pieces(origin, x.weight + y.weight, x.shift + y.shift, x.joins + y.joins + 1, max(x.masks, y.masks))

    def _write(self, value: SSAValue) -> None:
        """Writes a value that some operation needs as it is. From then on it is a source itself."""
        pieces = self._known.pop(value, None)
        if pieces is None or value not in self._last_join:
            return
        join = self._last_join.pop(value)
        if len(pieces.sources) != 1:
            # What moves or scales the whole would have to be done once for each source.
            value, pieces = join
        sources = pieces.sources
        if sources and value.uses and (pieces.masks > 1 or pieces.joins >= len(sources)):
            self._known.pop(value, None)
            self._replace(value, [pieces])

    def _add_up_pieces(self, op: Operation) -> bool:
        """Rewrites a map that adds whole pieces, as the mean of a stack does, as a sum of those pieces."""
        if not isinstance(op, LinearOp) or op.operands[0] not in self._last_join:
            return False
        x, linear = self._known[op.operands[0]], material_of(op, self._materials)
        if linear.count > x.origin.numel() or len(x.sources) < 2:
            return False
        rows, columns, values = linear.entries()
        origin, weight = x.origin.flatten()[columns], x.weight.flatten()[columns] * values
        rows, origin, weight = (part[weight != 0] for part in (rows, origin, weight))
        owners, shape = origin // _SPAN, linear.output_shape
        if not len(rows) or len((owners * _SPAN + rows).unique()) < len(rows):
            return False

        def placed(part: Tensor, own: Tensor) -> Tensor:
            return part.new_zeros(math.prod(shape)).index_put((rows[own],), part[own]).reshape(shape)

        shift = linear.apply(x.shift)
        masks = (owners == owner for owner in owners.unique())
        self._replace(op.result, [_Pieces(placed(origin, own), placed(weight, own), shift) for own in masks])
        return True

    def _replace(self, value: SSAValue, parts: list[_Pieces]) -> None:
        """Replaces a value by the sum of the parts. They have the same shift, which is added once."""
        assert isinstance(value.owner, Operation)
        emitter = Emitter.before(value.owner, self._materials)
        first, *others = (term for part in parts for term in self._terms(part, emitter))
        total = sum(others, first) + parts[0].shift
        value.replace_all_uses_with((total.within(*bounds) if (bounds := within(value)) else total).value)
        self._count += 1

    def _terms(self, pieces: _Pieces, emitter: Emitter) -> Iterator[Traced]:
        owners = (pieces.origin // _SPAN).where(pieces.weight != 0, -1)
        places = pieces.origin % _SPAN
        for number in pieces.sources:
            x, own = Traced(emitter, self._sources[number]), owners == number
            weight, used = pieces.weight * own, pieces.weight[own]
            if x.shape == own.shape and torch.equal(places[own], own.flatten().nonzero().flatten()):
                yield x * weight
            else:
                yield x.gather(places.where(own, -1)) * (used[0] if compact(used).numel() == 1 else weight)


def _moved(x: _Pieces, gather: LinearMap) -> _Pieces:
    rows, columns, _ = gather.entries()

    def move(part: Tensor) -> Tensor:
        moved = part.new_zeros(math.prod(gather.output_shape)).index_put((rows,), part.flatten()[columns])
        return moved.reshape(gather.output_shape)

    weight, shift = move(x.weight) * gather.gain, move(x.shift) * gather.gain
    return _Pieces(move(x.origin), weight, shift, x.joins, x.masks + 1)
