"""The one walker of a tensor program's loops and branches.

The solver in `ir/analysis/dataflow.py` joins all the rounds of a loop into one fixed point. Samples, bounds and depths
change from round to round, so the walker takes the same kind of analysis through the program in the order in which
it runs.
"""

from collections.abc import Callable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir.analysis.control import STRUCTURED
from ringloom.ir.analysis.dataflow import Analysis, Fact

Round = Callable[[list[Fact]], list[Fact]]
"""Gives the state of a loop after one more round."""


class Walker(Analysis[Fact]):
    """A subclass writes `initial` and `transfer`. `facts` has the latest fact of each value that it has met."""

    def __init__(self) -> None:
        self.facts: dict[SSAValue, Fact] = {}

    def walk(self, block: Block, arguments: Sequence[Fact]) -> list[Fact]:
        """The facts of the values that a block hands on."""
        for value, fact in zip(block.args, arguments, strict=True):
            self.define(value, fact)
        *body, end = block.ops
        for op in body:
            self.visit(op)
        return list(map(self.fact_of, end.operands))

    def visit(self, op: Operation) -> None:
        step = self.control if type(op) in STRUCTURED else self.transfer
        for value, fact in zip(op.results, step(op, list(map(self.fact_of, op.operands))), strict=True):
            self.define(value, fact)

    def join(self, a: Fact, b: Fact) -> Fact:
        """Only a walker that leaves a loop or a branch to the methods below needs it."""
        raise NotImplementedError

    def fact_of(self, value: SSAValue) -> Fact:
        return self.facts[value] if value in self.facts else self.initial(value)

    def define(self, value: SSAValue, fact: Fact) -> None:
        self.facts[value] = fact

    def control(self, op: Operation, facts: list[Fact]) -> Sequence[Fact]:
        """As `transfer`, for a loop or a branch. It takes both sides of a branch."""
        first, last = op.regions[0].block, op.regions[-1].block
        if isinstance(op, scf.IfOp):
            return list(map(self.join, self.walk(first, []), self.walk(last, [])))
        if isinstance(op, scf.ForOp):
            # A captured body never reads its index.
            return self.repeat(op, facts[3:], lambda state: self.walk(first, [facts[0], *state]))
        return self.repeat(op, facts, lambda state: self.walk(last, self.walk(first, state)[1:]))

    def repeat(self, loop: Operation, state: list[Fact], advance: Round[Fact]) -> list[Fact]:
        """The state after a loop. Unless a subclass counts the rounds, that is one which covers any number of them."""
        while (joined := list(map(self.join, state, advance(state)))) != state:
            state = joined
        return state
