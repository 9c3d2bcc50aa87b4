"""A packed program as a graph for placement, with a node for each tensor.

Loops, branches and feedback lie in the same graph as straight code. A *carry* is a set of values that must all have one
level and one scale: those that enter a loop, start a round, end a round and leave; or a fed-back result and its input.

Several levels are tried for a loop's carry, and what its body only reads is dropped or bootstrapped once, outside. A
loop of known length that uses up levels is unrolled whole if that avoids bootstrapping and is faster. Otherwise it is
unrolled until a round fills the levels between two bootstraps, up to 8 times for a long loop. Each side of a branch has
its own bootstraps, and both end at one level.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.analysis.depths import encrypted_operands, times_run
from ringloom.compile.packing.lowerings import Recipes, has_recipe
from ringloom.compile.tensor.values import facts_of, layout_of
from ringloom.ir.dialects import logical
from ringloom.ir.locations import describe
from ringloom.ir.types import is_encrypted
from ringloom.support.errors import PlanningError


@dataclass(frozen=True)
class Carry:
    """`owner` is a loop, or the entry function for feedback."""

    owner: Operation
    key: Hashable


@dataclass(eq=False)
class Vertex:
    """The value that `op` gives from the vertices numbered `operands`, or the values at the edge of a region.

    A vertex without values is a demand on its operand, and one without operands is a supply. `count` is the number of
    its distinct ciphertexts.
    """

    operands: tuple[int, ...] = ()
    levels: int = 0
    times: int = 1
    op: Operation | None = None
    values: list[SSAValue] = field(default_factory=list)
    carry: Carry | None = None
    argument: int | None = None
    result: int | None = None
    magnitude: float = 0.0
    sensitivity: float = 0.0
    period: int = 1
    count: int = 0


class LevelGraph:
    """The vertices in topological order, and the vertex of each encrypted value.

    `bounds` has the largest slot of each result, and `feedback` the input that a result is fed back to.
    """

    def __init__(
        self, function: func.FuncOp, recipes: Recipes, bounds: Sequence[float], feedback: Mapping[int, int]
    ) -> None:
        self.function, self.recipes = function, recipes
        self.vertices: list[Vertex] = []
        self.vertex_of: dict[SSAValue, int] = {}
        self.demand_of: dict[tuple[Operation, int], int] = {}
        """The vertex that sets the level of an operand of a loop, a terminator or a bootstrap."""
        self._numbers: dict[Hashable, int] = {}

        block = function.body.block
        for position, value in enumerate(block.args):
            if is_encrypted(value):
                carry = Carry(function, position) if position in feedback.values() else None
                self._define(value, position, Vertex(carry=carry, argument=position))
        self._visit(block)
        assert block.last_op is not None
        # Evidence that follows the results is meant to stay below 1.
        for position, bound in enumerate([*bounds, 1.0][: len(block.last_op.operands)]):
            carry = Carry(function, feedback[position]) if position in feedback else None
            self._demand(block.last_op, position, Vertex(carry=carry, result=position, magnitude=bound))

    @property
    def carries(self) -> list[Carry]:
        return list(dict.fromkeys(vertex.carry for vertex in self.vertices if vertex.carry is not None))

    @property
    def has_bootstraps(self) -> bool:
        return any(isinstance(vertex.op, logical.Bootstrap) for vertex in self.vertices)

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, logical.Bootstrap):
                self._demand(op, 0, Vertex())
                self._define(op.result, op, Vertex(times=times_run(op), op=op))
            elif has_recipe(op):
                operands = tuple(sorted({self.vertex_of[operand] for operand in encrypted_operands(op)}))
                self._define(op.results[0], op, Vertex(operands, self.recipes.levels(op), times_run(op), op))
            elif isinstance(op, scf.IfOp):
                self._visit_branch(op)
            elif isinstance(op, scf.ForOp | scf.WhileOp):
                self._visit_loop(op)
            elif op is not block.last_op and any(map(is_encrypted, (*op.operands, *op.results))):
                raise PlanningError(f"Levels cannot be planned for {describe(op)}, which gives no encrypted tensor.")

    def _visit_branch(self, op: scf.IfOp) -> None:
        blocks = [block for region in op.regions for block in region.blocks]
        for block in blocks:
            self._visit(block)
        ends = [block.last_op for block in blocks if block.last_op is not None]
        for index, value in enumerate(op.results):
            if is_encrypted(value):
                operands = tuple(self.vertex_of[end.operands[index]] for end in ends)
                self._define(value, (op, operands), Vertex(operands, times=times_run(op)))
                self.demand_of.update({(end, index): self.vertex_of[value] for end in ends})

    def _visit_loop(self, loop: scf.ForOp | scf.WhileOp) -> None:
        # Positions count from the end, as bounds, counters and conditions come first. The two regions of a `while`
        # may order their values differently, so all of those form one carry.
        def carry_at(position: int) -> Carry:
            return Carry(loop, self.vertex_of[loop.operands[position]] if isinstance(loop, scf.ForOp) else None)

        def supply(values: Sequence[SSAValue], place: Hashable, times: int) -> None:
            for position, value in enumerate(values, -len(values)):
                if is_encrypted(value):
                    self._define(value, (place, carry_at(position)), Vertex(times=times, carry=carry_at(position)))

        def demand(op: Operation) -> None:
            for index, value in enumerate(op.operands):
                if is_encrypted(value):
                    self._demand(op, index, Vertex(carry=carry_at(index - len(op.operands))))

        demand(loop)
        for block in (region.block for region in loop.regions):
            assert block.last_op is not None
            supply(block.args, block, times_run(block.last_op))
            self._visit(block)
            demand(block.last_op)
        supply(loop.results, loop, times_run(loop))

    def _number(self, key: Hashable, vertex: Vertex) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.vertices)
            self.vertices.append(vertex)
        return self._numbers[key]

    def _define(self, value: SSAValue, key: Hashable, new: Vertex) -> None:
        self.vertex_of[value] = self._number(("values", key), new)
        vertex = self.vertices[self.vertex_of[value]]
        vertex.period = max(vertex.period, layout_of(value).period)
        vertex.count += layout_of(value).count if vertex.op is None else len(set(self.recipes[vertex.op].outputs))
        vertex.values.append(value)
        magnitude, sensitivity = facts_of(value)
        vertex.magnitude, vertex.sensitivity = (
            max(vertex.magnitude, magnitude),
            math.hypot(vertex.sensitivity, sensitivity),
        )

    def _demand(self, op: Operation, index: int, new: Vertex) -> None:
        new.operands = (self.vertex_of[op.operands[index]],)
        self.demand_of[op, index] = self._number(("demand", new.operands, new.carry, new.result), new)
