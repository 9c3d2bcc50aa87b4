"""Proves that a function treats the rows of its inputs one by one, and all alike.

`encrypt` takes another number of rows than the example has only when rows are proved independent. The proof follows the
first axis through the program. It holds if every linear map does the same to each row, and every constant or other
input that meets the rows is the same for all. A reshape may merge them with other axes, as attention does with heads
and tokens. A mean over the rows, or a weight for each row, ends it.

A program shows nothing of an axis of length 1, so for an example with one row the proof runs on a second capture with
three. `build` also runs the function on calibration rows together and apart, which exposes a factor such as `len(x)`,
and a Python branch on the number of rows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.walker import Walker
from ringloom.compile.ops.operation import Rows, meeting_rows
from ringloom.compile.ops.table import tensor_operation
from ringloom.compile.tensor.emitter import Materials, constant_of, material_of
from ringloom.compile.tensor.maps.blocks import Identity, Sparse
from ringloom.compile.tensor.maps.constructors import compact, gather_map, sum_map
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.values import carried_values, returned, shape_of
from ringloom.ir import get_attribute
from ringloom.ir.dialects import logical, tensor
from ringloom.ir.dialects import torch as calls

# The most sets of inputs that are tried as the ones with rows, largest first.
_MAX_TRIES = 64
_MOVES = """
    alias clone contiguous detach expand flatten flip index narrow permute repeat reshape roll select slice squeeze
    transpose unflatten unsqueeze view _unsafe_view
"""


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
        finder = _RowFinder(function, materials, subset)
        if finder.keeps_rows_apart() and all(finder.fact_of(result).axis == 0 for result in results):
            return subset
    return ()


def row_axes(function: func.FuncOp, materials: Materials, positions: Sequence[int]) -> dict[SSAValue, int]:
    """The axis that holds the rows, each in one stretch, in every value that has such an axis."""
    facts = _RowFinder(function, materials, positions).facts
    return {value: place.axis for value, place in facts.items() if place.axis is not None}


class _Place(NamedTuple):
    """The axis of `rows` runs through all of them so many `times`, as tokens × rows does once for each token."""

    rows: Rows = Rows()
    times: int = 1

    @property
    def axis(self) -> int | None:
        return self.rows.axis if self.times == 1 else None


class _RowFinder(Walker[_Place]):
    """Follows the first axis of the inputs at `positions`. A variable of a loop or a branch has rows if any value that
    reaches it has, and is never taken to be uniform.
    """

    def __init__(self, function: func.FuncOp, materials: Materials, positions: Sequence[int]) -> None:
        super().__init__()
        self._function, self._materials, self._count = function, materials, shape_of(function.args[positions[0]])[0]
        self._apart: dict[Operation, bool] = {}
        places = [_Place(Rows(0 if at in positions else None)) for at in range(len(function.args))]
        self.walk(function.body.block, places)

    def initial(self, value: SSAValue) -> _Place:
        return _Place()

    def transfer(self, op: Operation, facts: Sequence[_Place]) -> list[_Place]:
        if not op.results:
            return []
        operation, operands, times = tensor_operation(op, self._materials), [x.rows for x in facts], _times(facts)
        having = [(x, place) for x, place in zip(op.operands, facts, strict=True) if place.rows.axis is not None]
        if isinstance(constant := constant_of(op.results[0], self._materials), torch.Tensor):
            sizes = (1,) * constant.dim() + compact(constant).shape
            return [_Place(Rows(None, frozenset(a for a in range(constant.dim()) if sizes[a - constant.dim()] == 1)))]
        if having and operation.is_elementwise():
            back = (having[0][1].rows.axis or 0) - len(shape_of(having[0][0]))
            operands = [self._as_met(x, rows, back, max(times)) for x, rows in zip(op.operands, operands, strict=True)]
        rows, apart = operation.rows(operands, self._count)
        place = _Place(rows, max(times, default=1))
        may_move = having and operands[0].axis is not None and not operation.is_elementwise()
        if may_move and (linear := _map_of(op, self._materials)):
            found = _through(linear, operands[0].axis or 0, facts[0].times, self._count)
            axis, again = found or (None, 1)
            place, apart = _Place(rows._replace(axis=axis), again), found is not None
        self._apart[op] = apart and len(times) < 2
        # A reduction over the rows leaves none.
        return [_Place() if (at := place.rows.axis) is not None and shape_of(y)[at] == 1 else place for y in op.results]

    def _as_met(self, value: SSAValue, rows: Rows, back: int, times: int) -> Rows:
        """A constant that repeats with each row counts as uniform along their axis, which is `back` from the end."""
        constant = constant_of(value, self._materials)
        if not isinstance(constant, torch.Tensor) or constant.dim() < -back or constant.shape[back] == 1:
            return rows
        by_row = constant.movedim(back, 0).reshape(times, self._count, -1)
        repeats = bool((by_row == by_row[:, :1]).all())
        return rows._replace(uniform=rows.uniform | {constant.dim() + back}) if repeats else rows

    def join(self, a: _Place, b: _Place) -> _Place:
        rows, times = b if a.rows.axis is None else a
        return _Place(Rows(rows.axis), times)

    def keeps_rows_apart(self) -> bool:
        def agrees(group: Sequence[SSAValue]) -> bool:
            places = list(map(self.fact_of, group))
            return len(_times(places)) < 2 and meeting_rows(group, [x.rows for x in places], len(shape_of(group[0])))[1]

        groups = (group for op in self._function.walk() for group in carried_values(op))
        return all(self._apart.values()) and all(map(agrees, groups))


def _times(places: Sequence[_Place]) -> set[int]:
    return {place.times for place in places if place.rows.axis is not None}


def _map_of(op: Operation, materials: Materials) -> LinearMap | None:
    """That of a linear operation, or of a public call that only moves or sums the elements of its first operand."""
    if not isinstance(op, calls.Call):
        return material_of(op, materials) if isinstance(op, tensor.LinearOp | logical.Linear) else None
    name, shape = get_attribute(op, calls.TARGET).split(".")[1:2], shape_of(op.operands[0])
    others = [constant_of(x, materials) for x in op.operands[1:]]
    if any(x is None for x in others) or not (target := calls.audited_callable(op)):
        return None
    numbers = torch.arange(math.prod(shape)).reshape(shape)
    args, kwargs = calls.call_arguments(op, [numbers, *others])
    if name == ["sum"] and len(args) > 1 and args[1]:
        return sum_map(shape, args[1], len(shape_of(op.results[0])) == len(shape))
    moves = name and name[0] in _MOVES.split() and args[0] is numbers
    return gather_map(shape, target(*args, **kwargs)) if moves else None


def _through(linear: LinearMap, axis: int, times: int, count: int) -> tuple[int, int] | None:
    """The output's axis and `times`, if the map does the same to each of the `count` rows and mixes none."""
    inputs, outputs, block = next(factor for factor in linear.factors if axis in factor.inputs)
    step = math.prod(linear.input_shape[a] for a in inputs[inputs.index(axis) :]) // (times * count)
    if not isinstance(block, Identity):
        step = _step_after(block, step, count) if isinstance(block, Sparse) else 0
    for at, output in enumerate(outputs if step else ()):
        inner = math.prod(linear.output_shape[a] for a in outputs[at + 1 :])
        again, rest = divmod(linear.output_shape[output] * inner, step * count)
        if not rest and not step % inner:
            return output, again
    return None


def _step_after(block: Sparse, step: int, count: int) -> int:
    """How far apart the rows lie after a block if they are `step` apart before, or 0 unless it treats them alike."""
    outputs, inputs, values = block.entries()
    owners = inputs // step % count
    if not block.count or (owners.bincount(minlength=count) * count != block.count).any():
        return 0
    after = int(outputs[owners == 1].min() - outputs[owners == 0].min())
    if after <= 0 or not torch.equal(outputs // after % count, owners):
        return 0
    # Moved onto the first row, the entries of all rows have to coincide.
    keys, order = ((outputs - owners * after) * block.shape[1] + inputs - owners * step).sort()
    keys, values = keys.view(-1, count), values[order].view(-1, count)
    return after if (keys == keys[:, :1]).all() and (values == values[:, :1]).all() else 0
