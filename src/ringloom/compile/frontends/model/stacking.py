"""Does once, on a whole tensor, what a Python loop does to each of its slices before it stacks the results.

Left as it is written, each slice has a ciphertext of its own, and its place in the stack a map of the stack's size. So
the build would grow with the square of their number. The pieces may differ in constant factors and terms.
"""

from collections.abc import Collection, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.frontends.model.observing import observe
from ringloom.compile.frontends.model.pieces import numbered
from ringloom.compile.tensor.emitter import Emitter, Traced, constant_of, material_of, tensor_type
from ringloom.compile.tensor.maps.blocks import Identity
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Stride
from ringloom.compile.tensor.values import shape_of, within
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import FunctionOp, LinearOp
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation

# Fewer pieces cost little as they are, and keep their own scales and polynomials.
_FEWEST = 16
# The search gives up after so many operations in a row.
_DEEPEST = 100
# A function's operand may span this many times as much on the whole stack as on any piece.
_WIDENING = 3

_Pieces = tuple[SSAValue, ...]


def stacked(pieces: Sequence[Traced | Tensor]) -> Traced | None:
    """The pieces along a new first axis, if they are many, and all follow from shared tensors by the same steps."""
    traced = [x for x in pieces if isinstance(x, Traced) and x.encrypted]
    if len(traced) < max(len(pieces), _FEWEST):
        return None
    emitter = traced[0].emitter

    @cache
    def stack(values: _Pieces, depth: int) -> Traced | None:
        shape = shape_of(values[0])
        if depth > _DEEPEST or any(shape_of(x) != shape or not is_encrypted(x) for x in values):
            return None
        sources, factors, terms = zip(*(_without_constants(x, emitter) for x in values), strict=True)
        if (whole := alike(sources, depth + 1)) is None:
            return None
        factor, term = (torch.stack([each.expand(shape) for each in parts]) for parts in (factors, terms))
        return whole * factor + term

    def alike(values: _Pieces, depth: int) -> Traced | None:
        shape = len(values), *shape_of(values[0])
        if len({_gathers(x, emitter)[0] for x in values}) == 1:
            source = Traced(emitter, _gathers(values[0], emitter)[0])
            numbers = numbered(source).double() + 1
            places = [reduce(lambda x, each: each.apply(x), _gathers(x, emitter)[1], numbers) for x in values]
            return source.gather(torch.stack(places).long() - 1)
        ops: list[Any] = [x.owner for x in values]
        if any(type(op) is not type(ops[0]) for op in ops) or any(_is_noted(x, emitter) for x in values):
            return None
        if isinstance(first := ops[0], LinearOp):
            maps = [material_of(op, emitter.materials) for op in ops]
            whole = stack(tuple(op.operands[0] for op in ops), depth) if all(map(maps[0].equals, maps)) else None
            return whole and whole.linear(_for_each(maps[0], len(ops)))
        if not isinstance(first, semantic.Add | semantic.Subtract | semantic.Multiply | FunctionOp):
            return None
        is_function = isinstance(first, FunctionOp)
        if any(op.attributes != first.attributes for op in ops) or (is_function and emitter.stacked is None):
            return None
        found = [stack(each, depth) for each in zip(*(op.operands for op in ops), strict=True)]
        if len(operands := [x.value for x in found if x]) < len(found):
            return None
        op = type(first).create(
            operands=operands, result_types=[tensor_type(shape, True)], attributes=dict(first.attributes)
        )
        emitter.builder.insert(op).location = first.location
        if is_function and emitter.stacked is not None:
            emitter.stacked.append(op)
        return Traced(emitter, op.results[0])

    return stack(tuple(x.value for x in traced), 0)


def share_their_ranges(compilation: Compilation, functions: Collection[Operation], samples: Sequence[Tensor]) -> bool:
    """Whether, for each function on a stack, one polynomial suits all the pieces."""

    def ends(x: Tensor) -> Tensor:
        return torch.stack(x.transpose(0, 1).flatten(1).aminmax(dim=1))

    operands = {op.operands[0] for op in compilation.program.walk() if op in functions}
    spans = (each.aminmax(dim=0) for each in observe(compilation, operands, samples, ends).values())
    return all(high.max() - low.min() <= _WIDENING * (high - low).min() for low, high in spans)


def _is_noted(x: SSAValue, emitter: Emitter) -> bool:
    """Whether a later step looks for this very value."""
    return any(x in notes for notes in (emitter.comparisons, emitter.filled, emitter.choices, emitter.means))


def _gathers(x: SSAValue, emitter: Emitter) -> tuple[SSAValue, list[LinearMap]]:
    """The tensor whose elements x picks, and the maps that pick them."""
    maps: list[LinearMap] = []
    while (
        isinstance(x.owner, LinearOp) and (last := material_of(x.owner, emitter.materials)).is_gather and last.gain == 1
    ):
        x, maps = x.owner.operands[0], [last, *maps]
    return x, maps


def _without_constants(x: SSAValue, emitter: Emitter) -> tuple[SSAValue, Tensor, Tensor]:
    """y, a and b such that x = a · y + b."""
    factor, term = torch.tensor([1.0, 0.0], dtype=torch.float64)
    while isinstance(op := x.owner, semantic.Add | semantic.Multiply) and not (_is_noted(x, emitter) or within(x)):
        if (constant := constant_of(op.operands[1], emitter.materials)) is None or not constant.isfinite().all():
            break
        x, part = op.operands[0], factor * constant
        factor, term = (factor, term + part) if isinstance(op, semantic.Add) else (part, term)
    return x, factor, term


def _for_each(linear: LinearMap, count: int) -> LinearMap:
    """The map on each index of a new first axis."""
    factors = [Factor(tuple(a + 1 for a in i), tuple(a + 1 for a in o), block) for i, o, block in linear.factors]
    strides = [Stride(output + 1, source + 1, step) for output, source, step in linear.strides]
    shapes = (count, *linear.input_shape), (count, *linear.output_shape)
    return make_map(*shapes, [Factor((0,), (0,), Identity(count)), *factors], linear.gain, strides)
