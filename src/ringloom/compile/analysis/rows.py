"""Proves that a function treats the rows of its inputs one by one, and all alike.

`encrypt` takes another number of rows than the example has only when rows are proved independent. The proof follows the
first axis through the program. It holds if every linear map leaves that axis alone, and every constant or other input
that meets it is the same along it. A mean over the rows, or a weight for each row, ends it.

A program shows nothing of an axis of length 1, so for an example with one row the proof runs on a second capture with
three. `build` also runs the function on calibration rows together and apart, which exposes a factor such as `len(x)`,
and a Python branch on the number of rows.
"""

import itertools
from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.walker import Walker
from ringloom.compile.ops.operation import Rows, meeting_rows
from ringloom.compile.ops.table import tensor_operation
from ringloom.compile.tensor.emitter import Materials
from ringloom.compile.tensor.values import carried_values, returned, shape_of

# The most sets of inputs that are tried as the ones with rows, largest first.
_MAX_TRIES = 64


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
    """The axis that holds the rows in each value that has them, where the inputs at `positions` do."""
    facts = _RowFinder(function, materials, positions).facts
    return {value: rows.axis for value, rows in facts.items() if rows.axis is not None}


class _RowFinder(Walker[Rows]):
    """Follows the first axis of the inputs at `positions`. A variable of a loop or a branch has rows if any value that
    reaches it has, and is never taken to be uniform.
    """

    def __init__(self, function: func.FuncOp, materials: Materials, positions: Sequence[int]) -> None:
        super().__init__()
        self._function, self._materials, self._count = function, materials, shape_of(function.args[positions[0]])[0]
        self._apart: dict[Operation, bool] = {}
        self.walk(function.body.block, [Rows(0 if at in positions else None) for at in range(len(function.args))])

    def initial(self, value: SSAValue) -> Rows:
        return Rows()

    def transfer(self, op: Operation, facts: Sequence[Rows]) -> list[Rows]:
        if not op.results:
            return []
        rows, self._apart[op] = tensor_operation(op, self._materials).rows(facts, self._count)
        return [rows] * len(op.results)

    def join(self, a: Rows, b: Rows) -> Rows:
        return Rows(b.axis if a.axis is None else a.axis)

    def keeps_rows_apart(self) -> bool:
        groups = (group for op in self._function.walk() for group in carried_values(op))
        agree = (meeting_rows(group, list(map(self.fact_of, group)), len(shape_of(group[0])))[1] for group in groups)
        return all(self._apart.values()) and all(agree)
