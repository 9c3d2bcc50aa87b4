"""Proves that a function treats the rows of its inputs one by one, and all alike.

`encrypt` takes another number of rows than the example has only when rows are proved independent. The proof follows the
first axis through the program. It holds if every linear map leaves that axis alone, and every constant or other input
that meets it is the same along it. A mean over the rows, or a weight for each row, ends it.

A program shows nothing of an axis of length 1, so for an example with one row the proof runs on a second capture with
three. `build` also runs the function on calibration rows together and apart, which exposes a factor such as `len(x)`,
and a Python branch on the number of rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tag
from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.ops.table import meaning_of
from ringloom.compile.tensor.contraction import Contraction, labelled_axes
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.maps.blocks import Identity, Ones
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import carried_values, returned, shape_of
from ringloom.ir.dialects import core, semantic, tensor, torch
from ringloom.ir.operations import Op

_ELEMENTWISE = (
    *(semantic.Add, semantic.Subtract, semantic.Multiply, semantic.Negate),
    *(tensor.FunctionOp, tensor.PolynomialOp, tensor.SoftmaxOp, tensor.NormalizeOp, core.Cast),
)
_CONVERSIONS = ("double", "aten._to_copy.default", "aten.view.dtype")
# The most sets of inputs that are tried as the ones with rows, largest first.
_MAX_TRIES = 64


class _Rows(NamedTuple):
    """Equal stretches of `axis` belong to the rows in turn. Along the `uniform` axes, the value does not change."""

    axis: int | None = None
    uniform: frozenset[int] = frozenset()


_Known = defaultdict[SSAValue, _Rows]


def independent_rows(function: func.FuncOp, materials: Materials) -> tuple[int, ...]:
    """The positions of inputs such that row r of every result depends on row r of those alone, the same way for all r.

    It is empty if there are none. An axis of length 1 leaves no trace in a program, so one row proves nothing.
    """
    arguments, results = function.body.block.args, returned(function)
    lengths = {shape_of(result)[:1] for result in results}
    if len(lengths) != 1 or (length := lengths.pop()) in ((), (1,)):
        return ()
    positions = [position for position, argument in enumerate(arguments) if shape_of(argument)[:1] == length]
    subsets = (subset for size in range(len(positions), 0, -1) for subset in itertools.combinations(positions, size))
    for subset in itertools.islice(subsets, _MAX_TRIES):
        known: _Known = defaultdict(_Rows, {arguments[position]: _Rows(0) for position in subset})
        if _follow(function.body.block, known, length[0], materials) and all(known[r].axis == 0 for r in results):
            return subset
    return ()


def row_axes(function: func.FuncOp, materials: Materials, positions: Sequence[int]) -> dict[SSAValue, int]:
    """The axis that holds the rows in each value that has them, where the inputs at `positions` do."""
    known: _Known = defaultdict(_Rows, {function.args[position]: _Rows(0) for position in positions})
    _follow(function.body.block, known, shape_of(function.args[positions[0]])[0], materials)
    return {value: rows.axis for value, rows in known.items() if rows.axis is not None}


def _follow(block: Block, known: _Known, rows: int, materials: Materials) -> bool:
    """Finds the rows of each value, and returns whether they all stay apart."""
    apart = True
    for op in block.ops:
        if op.regions:
            apart &= _follow_regions(op, known, rows, materials)
        elif meaning_of(op) is tensor.LinearOp:
            before = known[op.operands[0]]
            known[op.results[0]] = _through_map(material_of(op, materials), before, rows)
            apart &= before.axis is None or known[op.results[0]].axis is not None
        elif meaning_of(op) is tensor.OneHotOp:
            known[op.results[0]] = _Rows(known[op.operands[0]].axis)
        elif meaning_of(op) is tensor.ContractOp:
            known[op.results[0]], agree = _through_contraction(op, known)
            apart &= agree
        elif _is_elementwise(op):
            joined, agree = _join(op.operands, len(shape_of(op.results[0])), known)
            if isinstance(op, tensor.SoftmaxOp | tensor.NormalizeOp):
                joined, agree = _Rows(joined.axis), agree and joined.axis not in op.get("axes", [op.get("axis", -1)])
            known.update(dict.fromkeys(op.results, joined))
            apart &= agree
        elif op.results:
            apart &= all(known[operand].axis is None for operand in op.operands)
    return apart


def _is_elementwise(op: Operation) -> bool:
    if isinstance(op, torch.Call):
        keeps_shape = op.get(torch.TARGET) in _CONVERSIONS and shape_of(op.result) == shape_of(op.operands[0])
        return keeps_shape or Tag.pointwise in getattr(torch.audited_callable(op), "tags", ())
    return meaning_of(op) in _ELEMENTWISE or (isinstance(op, Op) and op.spec.elementwise)


def _follow_regions(op: Operation, known: _Known, rows: int, materials: Materials) -> bool:
    """A carried variable has rows at the edges of the regions as soon as any value that reaches them has."""
    blocks = [block for region in op.regions for block in region.blocks]
    edges = {*op.results, *(argument for block in blocks for argument in block.args)}
    while True:
        verdicts = [_follow(block, known, rows, materials) for block in blocks]
        found: dict[SSAValue, _Rows] = {}
        for group in carried_values(op):
            joined, agree = _join(group, len(shape_of(group[0])), known)
            verdicts.append(agree)
            if joined.axis is not None:
                found |= {value: _Rows(joined.axis) for value in group if value in edges and known[value].axis is None}
        if not found:
            return all(verdicts)
        known.update(found)


def _join(values: Sequence[SSAValue], rank: int, known: _Known) -> tuple[_Rows, bool]:
    """The rows of values that meet element by element, broadcast to `rank` axes, and whether they agree."""
    aligned = []
    for value in values:
        shape, (axis, uniform) = shape_of(value), known[value]
        extra = rank - len(shape)
        own = (extra + other for other, size in enumerate(shape) if size == 1 or other in uniform)
        aligned.append(_Rows(None if axis is None else axis + extra, frozenset([*range(extra), *own])))
    axis = next((each.axis for each in aligned if each.axis is not None), None)
    agree = all(each.axis == axis or (each.axis is None and axis in each.uniform) for each in aligned)
    return _Rows(axis, frozenset.intersection(*(each.uniform for each in aligned))), agree


def _through_contraction(op: Operation, known: _Known) -> tuple[_Rows, bool]:
    """Rows stay apart along one axis of the result, if an operand without them does not change along it."""
    contraction = Contraction.of(op)
    having: set[str] = set()
    varying: set[str] = set()
    for value, term in zip(op.operands, (contraction.left, contraction.right), strict=True):
        for label, axis in labelled_axes(shape_of(value), term).items():
            if axis == known[value].axis:
                having.add(label)
            elif axis not in known[value].uniform:
                varying.add(label)
    axes = [labelled_axes(contraction.shape, contraction.output).get(label) for label in having]
    return _Rows(next(iter(axes), None)), len(axes) < 2 and None not in axes and not having & varying


def _through_map(linear: LinearMap, before: _Rows, rows: int) -> _Rows:
    axis = None
    uniform: set[int] = set()
    for inputs, outputs, block in linear.factors:
        if before.axis in inputs:
            if isinstance(block, Identity) and inputs[0] == before.axis and linear.output_shape[outputs[0]] % rows == 0:
                axis = outputs[0]
        elif isinstance(block, Ones) or (isinstance(block, Identity) and before.uniform.issuperset(inputs)):
            uniform.update(outputs)
    return _Rows(axis, frozenset(uniform))
