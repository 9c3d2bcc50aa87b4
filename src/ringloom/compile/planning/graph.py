"""A packed program as a graph of groups of ciphertexts that share a level.

Loops, branches and feedback lie in the same graph as straight code. A *carry* is a set of values that must all have one
level and one scale: those that enter a loop, start a round, end a round and leave; or a fed-back result and its input.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.packing.emission import PARTIAL
from ringloom.compile.planning.operations import encrypted_operands, is_relabelling, levels_used, times_run
from ringloom.compile.tensor.emitter import Materials
from ringloom.compile.tensor.values import facts_of
from ringloom.errors import PlanningError
from ringloom.ir import get_attribute, state_of
from ringloom.ir.dialects import logical
from ringloom.ir.locations import describe, source_of
from ringloom.ir.types import is_encrypted

_ARITHMETIC = (
    logical.Add,
    logical.Subtract,
    logical.Multiply,
    logical.Negate,
    logical.Rotate,
    logical.BlockTransform,
    logical.Polynomial,
)


@dataclass(frozen=True)
class Boundary:
    """The tensors at the edge of the entry function, by position.

    `arguments` and `results` name the tensor that each ciphertext is part of, with None for a public argument.
    `bounds` has the largest slot of each result, and `feedback` the input that a result is fed back to.
    """

    arguments: Sequence[int | None]
    results: Sequence[int]
    bounds: Sequence[float]
    feedback: Mapping[int, int]


@dataclass(frozen=True)
class Carry:
    """`owner` is a loop, or the entry function for feedback."""

    owner: Operation
    key: Hashable


@dataclass(eq=False)
class Group:
    """The `values` that `operations` give from the values of the groups numbered `operands`.

    A group without values is a demand on its operand, and one without operands is a supply.
    """

    operands: tuple[int, ...] = ()
    levels: int = 0
    times: int = 1
    operations: list[Operation] = field(default_factory=list)
    values: list[SSAValue] = field(default_factory=list)
    carry: Carry | None = None
    argument: int | None = None
    result: int | None = None
    magnitude: float = 0.0
    sensitivity: float = 0.0
    period: int | None = None
    partial: bool = False
    """A step inside a linear map, whose magnitude is not known well enough to bootstrap it."""


class LevelGraph:
    """The groups in topological order, and the group of each encrypted value."""

    def __init__(self, function: func.FuncOp, materials: Materials, boundary: Boundary) -> None:
        self.function, self.materials, feedback = function, materials, boundary.feedback
        self.groups: list[Group] = []
        self.group_of: dict[SSAValue, int] = {}
        self.demand_of: dict[tuple[Operation, int], int] = {}
        """The group that sets the level of an operand of a loop or a terminator."""
        self._numbers: dict[Hashable, int] = {}

        block = function.body.block
        for value, position in zip(block.args, boundary.arguments, strict=True):
            if position is not None:
                carry = Carry(function, position) if position in feedback.values() else None
                self._define(value, position, Group(carry=carry, argument=position))
        self._visit(block)
        assert block.last_op is not None
        for index, position in enumerate(boundary.results):
            carry = Carry(function, feedback[position]) if position in feedback else None
            self._demand(block.last_op, index, Group(carry=carry, result=position, magnitude=boundary.bounds[position]))

    @property
    def carries(self) -> list[Carry]:
        return list(dict.fromkeys(group.carry for group in self.groups if group.carry is not None))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, _ARITHMETIC):
                self._visit_arithmetic(op)
            elif is_relabelling(op):
                self.group_of[op.results[0]] = self.group_of[op.operands[0]]
            elif isinstance(op, scf.IfOp):
                self._visit_branch(op)
            elif isinstance(op, scf.ForOp | scf.WhileOp):
                self._visit_loop(op)
            elif op is not block.last_op and any(map(is_encrypted, (*op.operands, *op.results))):
                raise PlanningError(
                    f"Levels cannot be planned for {describe(op)}. Lower it to logical operations first."
                )

    def _visit_arithmetic(self, op: Operation) -> None:
        operands = tuple(sorted({self.group_of[operand] for operand in encrypted_operands(op)}))
        levels, partial = levels_used(op, self.materials), bool(get_attribute(op, PARTIAL))
        key = (op.name, op.parent, source_of(op), operands, levels, partial)
        for value in op.results:
            group = self._define(value, key, Group(operands, levels, times_run(op), partial=partial))
        group.operations.append(op)

    def _visit_branch(self, op: scf.IfOp) -> None:
        blocks = [block for region in op.regions for block in region.blocks]
        for block in blocks:
            self._visit(block)
        ends = [block.last_op for block in blocks if block.last_op is not None]
        for index, value in enumerate(op.results):
            if is_encrypted(value):
                operands = tuple(self.group_of[end.operands[index]] for end in ends)
                self._define(value, (op, operands), Group(operands, times=times_run(op)))
                self.demand_of.update({(end, index): self.group_of[value] for end in ends})

    def _visit_loop(self, loop: scf.ForOp | scf.WhileOp) -> None:
        # Positions count from the end, as bounds, counters and conditions come first. The two regions of a `while`
        # may order their values differently, so all of those form one carry.
        def carry_at(position: int) -> Carry:
            return Carry(loop, self.group_of[loop.operands[position]] if isinstance(loop, scf.ForOp) else None)

        def supply(values: Sequence[SSAValue], place: Hashable, times: int) -> None:
            for position, value in enumerate(values, -len(values)):
                if is_encrypted(value):
                    self._define(value, (place, carry_at(position)), Group(times=times, carry=carry_at(position)))

        def demand(op: Operation) -> None:
            for index, value in enumerate(op.operands):
                if is_encrypted(value):
                    self._demand(op, index, Group(carry=carry_at(index - len(op.operands))))

        demand(loop)
        for block in (region.block for region in loop.regions):
            assert block.last_op is not None
            supply(block.args, block, times_run(block.last_op))
            self._visit(block)
            demand(block.last_op)
        supply(loop.results, loop, times_run(loop))

    def _number(self, key: Hashable, group: Group) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.groups)
            self.groups.append(group)
        return self._numbers[key]

    def _define(self, value: SSAValue, key: Hashable, new: Group) -> Group:
        self.group_of[value] = self._number(("values", key), new)
        group = self.groups[self.group_of[value]]
        period = state_of(value).get("period")
        group.period = period if not group.values else period and group.period and max(period, group.period)
        group.values.append(value)
        magnitude, sensitivity = facts_of(value)
        group.magnitude, group.sensitivity = max(group.magnitude, magnitude), math.hypot(group.sensitivity, sensitivity)
        return group

    def _demand(self, op: Operation, index: int, new: Group) -> None:
        new.operands = (self.group_of[op.operands[index]],)
        self.demand_of[op, index] = self._number(("demand", new.operands, new.carry, new.result), new)
