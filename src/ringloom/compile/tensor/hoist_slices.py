"""Moves a slice up through the operations that treat its axis element by element, so that they compute only it."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.contraction import Contraction, labelled_axes
from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, material_of, tensor_type
from ringloom.compile.tensor.maps.blocks import Identity, Ones, Sparse
from ringloom.compile.tensor.maps.constructors import make_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Shape
from ringloom.compile.tensor.values import shape_of
from ringloom.ir import get_attribute, set_attribute
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import ContractOp, FunctionOp, LinearOp, NormalizeOp, SoftmaxOp
from ringloom.ir.rewriting import replace
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter

# A normalisation and a softmax count as elementwise along the axes that they do not reduce.
_ELEMENTWISE = (semantic.Add, semantic.Subtract, semantic.Multiply, semantic.Negate, FunctionOp, NormalizeOp, SoftmaxOp)


class _Slice(NamedTuple):
    axis: int
    indices: tuple[int, ...]

    def of(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], len(self.indices), *shape[self.axis + 1 :])


@dataclass(frozen=True)
class HoistSlicesPass(RewritePass):
    """Computes only the part of a tensor that a later slice reads.

    For example, a classifier reads one token, so a transformer's last layer needs only that token's query. A slice
    moves only if it saves a function or a product on a tensor of more than `least` elements.
    """

    name: ClassVar[str] = "hoist-slices"
    least: int = 1024

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        block, materials = compilation.program.function().body.block, compilation.material_bindings
        needs: dict[tuple[Operation, int], _Slice | None] = {}
        narrowed: dict[Operation, _Slice] = {}
        for op in reversed(block.ops):
            wanted = {needs.get((use.operation, use.index)) for result in op.results for use in result.uses}
            part = wanted.pop() if len(wanted) == 1 and is_encrypted(op.results[0]) else None
            if part and (axes := _operand_axes(op, part.axis, materials)) is not None:
                narrowed[op] = part
                needs |= {(op, at): part._replace(axis=axis) for at, axis in enumerate(axes) if axis is not None}
            elif isinstance(op, LinearOp):
                needs[op, 0] = _read_by(material_of(op, materials))
        dear = (op for op in narrowed if isinstance(op, FunctionOp | ContractOp | NormalizeOp | SoftmaxOp))
        if not any(math.prod(shape_of(op.results[0])) > self.least for op in dear):
            return

        narrow: dict[SSAValue, SSAValue] = {}
        for op in list(block.ops):
            emitter = Emitter.before(op, materials)
            if op in narrowed:
                parts = [needs.get((op, at)) for at in range(len(op.operands))]
                operands = [
                    narrow.get(x) or _take(emitter, x, part) if part else x
                    for x, part in zip(op.operands, parts, strict=True)
                ]
                narrow.update(zip(op.results, _narrowed(emitter, op, operands, narrowed[op], parts[0]), strict=True))
                rewriter.changed()
            elif (part := needs.get((op, 0))) and op.operands[0] in narrow:
                linear = _after(material_of(op, materials), part)
                replace(op, [Traced(emitter, narrow[op.operands[0]]).linear(linear).value])
        remove_dead_operations(block)


def _read_by(linear: LinearMap) -> _Slice | None:
    """The part of one axis that a map reads, if that is at most half of it."""
    for inputs, _, block in linear.factors:
        if (
            len(inputs) == 1
            and isinstance(block, Sparse)
            and 0 < 2 * len(read := block.columns.unique()) <= block.shape[1]
        ):
            return _Slice(inputs[0], tuple(read.tolist()))
    return None


def _after(linear: LinearMap, part: _Slice) -> LinearMap:
    """The same map on a tensor that has been cut down to the `part` that it reads."""
    factors = list(linear.factors)
    for at, (inputs, outputs, block) in enumerate(factors):
        if inputs == (part.axis,) and isinstance(block, Sparse):
            columns = torch.searchsorted(torch.tensor(part.indices), block.columns.contiguous())
            factors[at] = Factor(
                inputs, outputs, Sparse((block.shape[0], len(part.indices)), block.rows, columns, block.values)
            )
    strides = [stride for stride in linear.strides if stride.input != part.axis]
    return make_map(part.of(linear.input_shape), linear.output_shape, factors, linear.gain, strides)


def _operand_axes(op: Operation, axis: int, materials: Materials) -> list[int | None] | None:
    """The axis of each operand that goes in step with the result's, or None for an operation that mixes along it."""
    shape = shape_of(op.results[0])
    if isinstance(op, LinearOp):
        for inputs, outputs, block in material_of(op, materials).factors:
            if outputs == (axis,) and len(inputs) < 2 and isinstance(block, Identity | Ones):
                return [inputs[0] if inputs else None]
    elif isinstance(op, ContractOp):
        contraction = Contraction.of(op)
        label = next(label for label, at in labelled_axes(shape, contraction.output).items() if at == axis)
        terms = zip(op.operands, (contraction.left, contraction.right), strict=True)
        return [labelled_axes(shape_of(x), term).get(label) for x, term in terms]
    elif isinstance(op, _ELEMENTWISE) and axis not in (*get_attribute(op, "axes", ()), get_attribute(op, "axis")):
        back = axis - len(shape)
        return [
            len(own) + back if own[back:][:1] == (shape[axis],) and -back <= len(own) else None
            for own in map(shape_of, op.operands)
        ]
    return None


def _take(emitter: Emitter, value: SSAValue, part: _Slice) -> SSAValue:
    x, indices = emitter.wrap(value), torch.tensor(part.indices)
    if isinstance(x, Tensor):
        return emitter.unwrap(x.index_select(part.axis, indices))
    return x.gather(torch.arange(math.prod(x.shape)).reshape(x.shape).index_select(part.axis, indices)).value


def _narrowed(
    emitter: Emitter, op: Operation, operands: list[SSAValue], part: _Slice, first: _Slice | None
) -> tuple[SSAValue, ...]:
    """The operation on narrowed operands. `first` is the part that was taken of the first."""
    shapes = [part.of(shape_of(result)) for result in op.results]
    count = len(part.indices)
    if isinstance(op, LinearOp):
        linear = material_of(op, emitter.materials)
        block = Identity(count) if first else Ones(count, 1)
        factors = [f._replace(block=block) if f.outputs == (part.axis,) else f for f in linear.factors]
        narrow = make_map(shape_of(operands[0]), shapes[0], factors, linear.gain, linear.strides)
        return (Traced(emitter, operands[0]).linear(narrow).value,)
    types = [tensor_type(shape, True) for shape in shapes]
    copy = emitter.builder.insert(
        type(op).create(operands=operands, result_types=types, attributes=dict(op.attributes))
    )
    if isinstance(op, ContractOp) and count == 1:
        axes = labelled_axes(shape_of(op.results[0]), Contraction.of(op).output)
        label = next(label for label, at in axes.items() if at == part.axis)
        set_attribute(copy, "equation", get_attribute(op, "equation").replace(label, ""))
    return tuple(copy.results)
