"""Available expressions, by global value numbering: values with one number are equal wherever both can be used."""

from collections.abc import Hashable, Sequence

from xdsl.ir import Operation, SSAValue

from ringloom.ir.analysis.control import blocks_of
from ringloom.ir.analysis.dataflow import ForwardAnalysis
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.catalog import spec_of
from ringloom.ir.operations import Effect
from ringloom.ir.program import Program

# Attributes that say where an operation came from, and nothing about its value.
_DESCRIPTIVE = {"ringloom.frontend.target"}

Number = int | None


class ValueNumbering(ForwardAnalysis[Number]):
    """Numbers loops optimistically. `None` marks a value that is only known to equal itself."""

    follows_calls = False

    def __init__(self, program: Program, effects: Effects) -> None:
        self._effects = effects
        self._numbers: dict[Hashable, int] = {}
        self._epochs: dict[Operation, int] = {}
        epoch = 0
        for function in program.functions:
            for op in function.body.walk():
                # An operation that holds a writer starts an epoch too: a loop may have written in its last round.
                epoch += effects.writes(op) or (op.prev_op is not None and effects.writes(op.prev_op))
                self._epochs[op] = epoch

    def initial(self, value: SSAValue) -> Number:
        return None if self._effects.may_change(value) else self._number(value)

    def join(self, a: Number, b: Number) -> Number:
        return a if a == b else None

    def transfer(self, op: Operation, facts: Sequence[Number]) -> Sequence[Number]:
        effects = self._effects
        fixed = effects.is_movable(op)
        if not fixed and (effects.of(op) is not Effect.NONE or any(map(effects.is_written, op.results))):
            return [None] * len(op.results)
        operands = [
            self._number(value) if fact is None else fact for value, fact in zip(op.operands, facts, strict=True)
        ]
        if (spec := spec_of(op)) is not None and spec.commutative:
            operands.sort()
        # What reads storage that may change equals only its like in the same block, with no writer between them.
        moment = None if fixed else (op.parent, self._epochs[op])
        key = (_form(op, {}), tuple(operands), moment)
        return [self._number((key, index)) for index in range(len(op.results))]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _form(op: Operation, local: dict[SSAValue, int]) -> Hashable:
    """All that an operation is, apart from its operands. In its regions, a value from outside stands for itself."""
    body: list[Hashable] = []
    for block in blocks_of(op):
        for argument in block.args:
            local[argument] = len(local)
        body.append(block.arg_types)
        for inner in block.ops:
            body.append(
                (tuple(local.get(value, value) for value in inner.operands), _form(inner, local), *inner.successors)
            )
            for result in inner.results:
                local[result] = len(local)
    attributes = frozenset(item for item in op.attributes.items() if item[0] not in _DESCRIPTIVE)
    return op.name, attributes, frozenset(op.properties.items()), tuple(op.result_types), tuple(body)
