"""The worklist solver: it carries facts along SSA values, loops, branches and calls to a fixed point."""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir.analysis.control import CallGraph, blocks_of, region_flows, trip_count
from ringloom.support.errors import RingloomError

if TYPE_CHECKING:
    from ringloom.ir.program import Program

Fact = TypeVar("Fact")

_MAX_UPDATES = 10_000


class Analysis(ABC, Generic[Fact]):
    """A lattice of facts about values. Facts are immutable and compare with `==`."""

    widen_after: ClassVar[int] = 3
    """How often the fact at a meeting of paths may grow before `widen` applies."""

    @abstractmethod
    def initial(self, value: SSAValue) -> Fact:
        """Forward: the fact of a value that comes from outside. Backward: that of a value with no use."""

    @abstractmethod
    def transfer(self, op: Operation, facts: Sequence[Fact]) -> Sequence[Fact]:
        """Forward: the results' facts from the operands'. Backward: the operands' from the results'. It is monotone."""

    @abstractmethod
    def join(self, a: Fact, b: Fact) -> Fact:
        """The least fact that covers both."""

    def widen(self, old: Fact, new: Fact) -> Fact:
        """A fact that covers `new` and stops growing in finitely many steps. A lattice of finite height needs none."""
        return new


class ForwardAnalysis(Analysis[Fact]):
    """An analysis that works from the definitions of values to their uses, as constant propagation does.

    Subclass it and write `initial`, `transfer` and `join`. The solver itself follows `scf` operations and calls, and
    calls `transfer` for all other operations.
    """

    follows_calls: ClassVar[bool] = True
    """Whether facts enter a callee, joined over its calls. If not, `transfer` gets the calls too."""

    def constant(self, fact: Fact) -> object:
        """The Boolean or integer that a fact proves, or `None`. The solver leaves out the code that this rules out."""
        return None

    def solve(self, program: Program) -> dict[SSAValue, Fact]:
        """The fact of each value that can be reached."""
        return _Forward(self, program).solve()


class BackwardAnalysis(Analysis[Fact]):
    """An analysis that works from the uses of values back to their definitions, as liveness does.

    Subclass it and write `initial`, `transfer` and `join`. `transfer` is called for every operation. Where a value is
    handed to a region or a function, the solver also joins in the fact of the value that receives it.
    """

    def solve(self, program: Program) -> dict[SSAValue, Fact]:
        """The fact of each value."""
        return _Backward(self, program).solve()


class _Solver(Generic[Fact]):
    """Visits in a fixed order, so that straight code takes one sweep and a loop settles before what follows."""

    def __init__(self, analysis: Analysis[Fact], program: Program, order: Iterable[Operation]) -> None:
        self.analysis = analysis
        self.calls = CallGraph(program)
        self.facts: dict[SSAValue, Fact] = {}
        self._order = list(order)
        self._rank = {op: rank for rank, op in enumerate(self._order)}
        self._heap: list[int] = []
        self._waiting: set[int] = set()
        self._updates: Counter[SSAValue] = Counter()

    def push(self, op: Operation) -> None:
        rank = self._rank.get(op)
        if rank is not None and rank not in self._waiting:
            self._waiting.add(rank)
            heapq.heappush(self._heap, rank)

    def drain(self) -> Iterator[Operation]:
        while self._heap:
            rank = heapq.heappop(self._heap)
            self._waiting.remove(rank)
            yield self._order[rank]

    def merge(self, value: SSAValue, fact: Fact, *, may_cycle: bool = True) -> bool:
        """Joins a fact into a value's, and says whether that grew."""
        if value in self.facts:
            old = self.facts[value]
            fact = self.analysis.join(old, fact)
            if fact == old:
                return False
            if may_cycle:
                self._updates[value] += 1
                if self._updates[value] > _MAX_UPDATES:
                    raise RingloomError(f"{type(self.analysis).__name__} reaches no fixed point; give it a `widen`")
                if self._updates[value] > self.analysis.widen_after:
                    fact = self.analysis.widen(old, fact)
            if fact == old:
                return False
        self.facts[value] = fact
        return True


class _Forward(_Solver[Fact]):
    analysis: ForwardAnalysis[Fact]

    def __init__(self, analysis: ForwardAnalysis[Fact], program: Program) -> None:
        super().__init__(analysis, program, (op for function in program.functions for op in function.body.walk()))
        self._entered: set[Block] = set()

    def solve(self) -> dict[SSAValue, Fact]:
        for function in self.calls.functions.values():
            if self.calls.is_entry(function) or not self.analysis.follows_calls:
                self._enter_from_outside(blocks_of(function))
        for op in self.drain():
            if op.parent in self._entered and all(operand in self.facts for operand in op.operands):
                self._visit(op, [self.facts[operand] for operand in op.operands])
        return self.facts

    def _visit(self, op: Operation, facts: list[Fact]) -> None:
        constant = self.analysis.constant
        if not op.name.startswith(("scf.", "func.")):
            self._transfer(op, facts)
        elif isinstance(op, scf.ForOp):
            rounds = trip_count(*map(constant, facts[:3]))
            if not rounds:
                self._hand_on(op.operands[3:], op.results)
            if rounds != 0:
                counter, *carried = op.body.block.args
                self._hand_on(op.operands[3:], carried)
                self._enter(op.body.block, [counter])
        elif isinstance(op, scf.IfOp):
            for taken, region in zip((True, False), op.regions, strict=True):
                if region.first_block and constant(facts[0]) in (None, taken):
                    self._enter(region.first_block)
        elif isinstance(op, scf.WhileOp):
            self._hand_on(op.operands, op.before_region.block.args)
            self._enter(op.before_region.block)
        elif isinstance(op, scf.ConditionOp) and isinstance(loop := op.parent_op(), scf.WhileOp):
            self._hand_on(op.operands[1:], loop.results)
            if constant(facts[0]) in (None, True):
                self._hand_on(op.operands[1:], loop.after_region.block.args)
                self._enter(loop.after_region.block)
        elif self.analysis.follows_calls and (callee := self.calls.callee(op)) is not None:
            self._hand_on(op.operands, callee.args)
            for block in blocks_of(callee):
                self._enter(block, () if block.prev_block is None else block.args)
        elif isinstance(op, scf.YieldOp | func.ReturnOp):
            for sources, targets in self.calls.flows(op) if self.analysis.follows_calls else region_flows(op):
                self._hand_on(sources, targets)
        else:
            self._transfer(op, facts)

    def _transfer(self, op: Operation, facts: list[Fact]) -> None:
        self._enter_from_outside(blocks_of(op))
        for result, fact in zip(op.results, self.analysis.transfer(op, facts) if op.results else (), strict=True):
            if result not in self.facts or self.facts[result] != fact:
                self.facts[result] = fact
                self._wake_users(result)

    def _hand_on(self, sources: Sequence[SSAValue], targets: Sequence[SSAValue]) -> None:
        for fact, target in [(self.facts[source], target) for source, target in zip(sources, targets, strict=False)]:
            if self.merge(target, fact):
                self._wake_users(target)

    def _enter(self, block: Block, unknown: Sequence[SSAValue] = ()) -> None:
        if block not in self._entered:
            self._entered.add(block)
            for argument in unknown:
                self.merge(argument, self.analysis.initial(argument))
            for op in block.ops:
                self.push(op)

    def _enter_from_outside(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._enter(block, block.args)

    def _wake_users(self, value: SSAValue) -> None:
        for use in value.uses:
            self.push(use.operation)


class _Backward(_Solver[Fact]):
    def __init__(self, analysis: BackwardAnalysis[Fact], program: Program) -> None:
        order = [op for function in program.functions for op in function.body.walk()]
        super().__init__(analysis, program, reversed(order))
        self._sources: dict[SSAValue, list[SSAValue]] = defaultdict(list)
        for op in (*program.functions, *order):
            self.push(op)
            for value in (*op.results, *(argument for block in blocks_of(op) for argument in block.args)):
                self.facts[value] = analysis.initial(value)
            for sources, targets in self.calls.flows(op):
                for source, target in zip(sources, targets, strict=False):
                    self._sources[target].append(source)

    def solve(self) -> dict[SSAValue, Fact]:
        for op in self.drain():
            facts = self.analysis.transfer(op, [self.facts[result] for result in op.results])
            pending = [(operand, fact, False) for operand, fact in zip(op.operands, facts, strict=True)]
            while pending:
                value, fact, handed_on = pending.pop()
                if self.merge(value, fact, may_cycle=handed_on):
                    pending += [(source, self.facts[value], True) for source in self._sources.get(value, ())]
                    if isinstance(value.owner, Operation):
                        self.push(value.owner)
        return self.facts
