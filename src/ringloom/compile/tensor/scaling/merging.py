"""Rewrites runs of affine operations as one map and one addition, and computes equal values once."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.passes.program import ReuseIntermediatesPass
from ringloom.compile.tensor.cleanup import remove_dead_operations, share_equal_materials
from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, constant_of, material_of
from ringloom.compile.tensor.maps.blocks import Dense, Identity, Ones, Sparse
from ringloom.compile.tensor.maps.compose import compose, groups, scale_inputs, scale_outputs, scales_in_place
from ringloom.compile.tensor.maps.constructors import diagonal_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap
from ringloom.compile.tensor.scaling.pieces import join_pieces
from ringloom.compile.tensor.values import shape_of, within
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.ir.rewriting import erase, producer, replace
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.bits import ceil_log2

# A sum or broadcast longer than this stays whole, as it takes only a logarithmic number of rotations.
_LONG = 16
# A layer with so many weights has some hundred diagonals.
_LARGE = 2**14
# The most products of entries that one merge may take.
_TERMS = 2**26
# A map is split over at most so many pieces of a tensor, as each part has rotations of its own.
_PIECES = 4


@dataclass(frozen=True)
class MergeLinearMapsPass(RewritePass):
    """Merges consecutive linear maps, such as a convolution and a batch norm, into one.

    A merge saves a level. It is made unless it multiplies the number of entries by more than `growth`.
    """

    name: ClassVar[str] = "merge-linear-maps"
    growth: float = 1.5

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        rewriter.changed(merge_linear_maps(compilation, self.growth, final=False))
        if joined := join_pieces(compilation.program.function().body.block, compilation.material_bindings):
            rewriter.changed(joined + merge_linear_maps(compilation, self.growth, final=False))


def merge_linear_maps(compilation: Compilation, growth: float = 1.5, final: bool = True) -> int:
    """Rewrites until nothing changes, and returns the number of rewrites.

    Unless `final`, a map without weights gets none from a scaling that may yet vanish when scales are folded.
    """
    block, materials = compilation.program.function().body.block, compilation.material_bindings
    merger, total = _Merger(materials, growth, final), 0
    while True:
        remove_dead_operations(block)
        share_equal_materials(compilation)
        total += ReuseIntermediatesPass().run(compilation).stats.transformed
        count = 0
        # A weighted sum goes first, before the maps ahead of it take its weights.
        for rewrite, op in ((rule, op) for rule in (merger.weigh_sum, merger.rewrite) for op in list(block.walk())):
            if (value := rewrite(op)) is not None:
                if (bounds := within(op.results[0])) and not within(value):
                    Traced(Emitter.before(op, materials), value).within(*bounds)
                operands = [producer(operand) for operand in op.operands]
                replace(op, [value])
                _erase_unused(operands)
                count += 1
        if not count:
            return total
        total += count


def _erase_unused(ops: list[Operation | None]) -> None:
    """Whether a value has one use decides what merges, so dead users go at once."""
    while ops:
        op = ops.pop()
        if op is not None and op.parent is not None and not op.regions and not any(r.uses for r in op.results):
            ops += [producer(operand) for operand in op.operands]
            erase(op)


def _is_relabelling(linear: LinearMap) -> bool:
    return _kinds(linear) <= {Identity}


def _kinds(linear: LinearMap) -> set[type]:
    return {type(factor.block) for factor in linear.factors}


def _is_large(layer: LinearMap) -> bool:
    return any(block.weights.numel() >= _LARGE for block in layer.weighted)


def _spoils_diagonals(layer: LinearMap, own: list[Factor], others: list[Factor]) -> bool:
    """Whether the `others` slice or pad a long axis, along which a layer's `own` factors only carry its rows.

    Its diagonals repeat along that axis, and merged they would fill the ring. In a large layer that costs more than
    the level saves, and padding up to a power of two takes no level at all.
    """
    if not (layer.weighted and all(isinstance(factor.block, Identity) for factor in own)):
        return False
    is_large = _is_large(layer)
    shapes = (factor.block.shape for factor in others if isinstance(factor.block, Sparse))
    return any(columns > _LONG and (is_large or columns < rows == 1 << ceil_log2(columns)) for rows, columns in shapes)


class _Merger:
    def __init__(self, materials: Materials, growth: float, final: bool) -> None:
        self._materials, self._growth, self._final = materials, growth, final
        self._refused: set[tuple[LinearMap, LinearMap]] = set()

    def _constant(self, op: Operation | None, kind: type) -> Tensor | None:
        return constant_of(op.operands[1], self._materials) if op is not None and isinstance(op, kind) else None

    def weigh_sum(self, op: Operation) -> SSAValue | None:
        """Makes one row of weights of a constant factor and a long sum, which saves a level.

        That is where the maps before them then merge with it, or on an input that can be packed to suit it.
        """
        inner = producer(op.operands[0]) if isinstance(op, LinearOp) else None
        if inner is None or (scale := self._constant(inner, semantic.Multiply)) is None or scale.numel() == 1:
            return None
        linear, x = material_of(op, self._materials), inner.operands[0]
        summed = {axis for factor in linear.factors if not factor.outputs for axis in factor.inputs}
        varying = {axis for axis, size in enumerate(scale.shape, len(linear.input_shape) - scale.dim()) if size > 1}
        if _kinds(linear) - {Identity} != {Ones} or varying != summed or shape_of(x) != linear.input_shape:
            return None
        if inner.parent is not op.parent or not inner.results[0].has_one_use():
            return None
        linear = scale_inputs(linear, scale)
        while isinstance(x.owner, LinearOp) and _is_relabelling(first := material_of(x.owner, self._materials)):
            if not x.has_one_use() or x.owner.parent is not op.parent:
                return None
            linear, x = compose(first, linear), x.owner.operands[0]
        is_input = isinstance(x.owner, Block) and isinstance(x.owner.parent_op(), func.FuncOp) and x.has_one_use()
        if not (is_input or self._absorbs(x, linear)):
            return None
        return Traced(Emitter.before(op, self._materials), x).linear(linear).value

    def rewrite(self, op: Operation) -> SSAValue | None:
        inner = producer(op.operands[0]) if op.operands else None
        shift, scale = self._constant(op, semantic.Add), self._constant(op, semantic.Multiply)
        if inner is None or not inner.operands or (shift is None and scale is None and not isinstance(op, LinearOp)):
            return None
        # Work moved into a loop's body would be done in every round.
        if inner.parent is not op.parent:
            return None
        emitter = Emitter.before(op, self._materials)
        x, alone = Traced(emitter, inner.operands[0]), inner.results[0].has_one_use()
        before_shift, before_scale = self._constant(inner, semantic.Add), self._constant(inner, semantic.Multiply)
        before = material_of(inner, self._materials) if isinstance(inner, LinearOp) else None
        result = None
        if shift is not None:
            result = None if before_shift is None else x + (before_shift + shift)
        elif scale is not None:
            if before_scale is not None and (alone or before_scale.numel() == 1):
                result = x * (before_scale * scale)
            elif before_shift is not None and alone:
                result = x * scale + before_shift * scale
            elif before is not None and alone and self._takes(before, scale, outputs=True):
                emitter.builder.location = inner.location
                result = x.linear(scale_outputs(before, scale))
        else:
            linear = material_of(op, self._materials)
            if before_scale is not None and (alone or linear.has_weights) and self._takes(linear, before_scale, False):
                result = x.linear(scale_inputs(linear, before_scale))
            elif before_shift is not None and alone and self._merges_past(producer(x.value), linear):
                result = x.linear(linear) + linear.apply_broadcast(before_shift)
            elif before is not None and (alone or before.is_gather) and (merged := self._merged(before, linear)):
                emitter.builder.location = (inner if before.has_weights and not linear.has_weights else op).location
                result = x.linear(merged)
            elif self._splits_over(inner, linear):
                result = x.linear(linear) + Traced(emitter, inner.operands[1]).linear(linear)
        return None if result is None else result.value

    def _takes(self, linear: LinearMap, scale: Tensor, outputs: bool) -> bool:
        """Whether scaling the map's inputs or outputs keeps it as cheap as it is."""
        if scale.numel() == 1 or scales_in_place(linear, scale, outputs):
            return True
        if _is_relabelling(linear) or not (self._final or linear.has_weights or not scale.all()):
            return False
        diagonal = diagonal_map(linear.output_shape if outputs else linear.input_shape, scale)
        return self._merged(*((linear, diagonal) if outputs else (diagonal, linear))) is not None

    def _merges_past(self, op: Operation | None, linear: LinearMap) -> bool:
        """Whether a map would merge with `op`, if the addition between them came after."""
        if op is None or len(op.results) != 1 or not op.results[0].has_one_use():
            return False
        if (scale := self._constant(op, semantic.Multiply)) is not None:
            return self._takes(linear, scale, outputs=False)
        if isinstance(op, LinearOp):
            return self._merged(material_of(op, self._materials), linear) is not None
        return self._splits_over(op, linear)

    def _splits_over(self, op: Operation, linear: LinearMap) -> bool:
        """Whether to write W·(A·x + B·y) as (W·A)·x + (W·B)·y, which saves a level and never makes the wide sum."""
        is_sum = isinstance(op, semantic.Add) and self._constant(op, semantic.Add) is None
        return is_sum and self._absorbs(op.results[0], linear)

    def _absorbs(self, value: SSAValue, linear: LinearMap) -> bool:
        """Whether a matrix that narrows a value merges with the maps that each fill a part of it, as in `cat`."""
        narrows = math.prod(linear.output_shape) < math.prod(linear.input_shape)
        if not (narrows and linear.has_weights and _kinds(linear) <= {Identity, Dense, Sparse}):
            return False
        merged = [self._merged(piece, linear) for piece in self._pieces(value)]
        return bool(merged) and sum(each.count if each else math.inf for each in merged) <= self._growth * linear.count

    def _pieces(self, total: SSAValue) -> list[LinearMap]:
        """The maps whose results add up to a value, but for constants. Empty unless they are few, and all its own."""
        maps: list[LinearMap] = []
        waiting = [total]
        while waiting and len(maps) + len(waiting) <= _PIECES:
            op = producer(value := waiting.pop())
            if op is None or op.parent is not total.owner.parent or not value.has_one_use():
                return []
            if shape_of(value) != shape_of(total):
                return []
            if isinstance(op, LinearOp):
                maps.append(material_of(op, self._materials))
            elif any(self._constant(op, kind) is not None for kind in (semantic.Add, semantic.Multiply)):
                waiting.append(op.operands[0])
            elif isinstance(op, semantic.Add):
                waiting += op.operands
            else:
                return []
        return [] if waiting else maps

    def _merged(self, first: LinearMap, second: LinearMap) -> LinearMap | None:
        if (first, second) in self._refused:
            return None
        merged = compose(first, second) if self._keeps_structure(first, second) else None
        # Flattening an image would hide the windows of a large convolution that made it, which a client can gather.
        windows = len(first.strides) if _is_large(first) and _is_relabelling(second) else 0
        if merged and len(merged.strides) >= windows and merged.count <= self._growth * (first.count + second.count):
            return merged
        self._refused.add((first, second))
        return None

    def _keeps_structure(self, first: LinearMap, second: LinearMap) -> bool:
        for group in groups(first, second):
            if _spoils_diagonals(first, *group) or _spoils_diagonals(second, *group[::-1]):
                return False
            if group.relabelled() is not None:
                continue
            blocks = [factor.block for factor in group.first + group.second]
            dense = any(isinstance(block, Dense) for block in blocks)
            if any(isinstance(block, Ones) and block.count > _LONG for block in blocks):
                return False
            # A reshape is free as it is, and would only hide the axes of its neighbour.
            if (
                not dense
                and (_is_relabelling(first) or _is_relabelling(second))
                and not (first.is_gather and second.is_gather)
            ):
                return False
            rows = [factor.block.shape[0] for factor in group.second]
            all_dense = all(isinstance(block, Dense) for block in blocks)
            if group.terms() > _TERMS and not (all_dense and rows[0] * blocks[0].shape[1] <= _TERMS):
                return False
        return True
