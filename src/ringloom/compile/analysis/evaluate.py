"""Runs a program of whole tensors, packed or not, in the clear and on many samples at once. Gradients flow."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor
from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.analysis.walker import Round, Walker
from ringloom.compile.ops.table import tensor_operation
from ringloom.compile.tensor.emitter import Materials
from ringloom.ir import Program
from ringloom.ir.blocks import inputs_of
from ringloom.ir.dialects import core
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import definer
from ringloom.support.errors import PlanningError

Watch = Callable[[SSAValue, Tensor], Tensor]
"""Sees each value that depends on an input, each time that it is computed, and returns what takes its place."""
Functions = Mapping[Operation, Callable[..., Any]]
"""Stand-ins for operations."""

# A while loop that runs longer than this is taken to be endless.
MAX_ROUNDS = 100_000


class Evaluator(Walker[Any]):
    """Runs a program on tensors with a leading axis of samples, which has length 1 for a constant.

    A program with public branches takes one sample at a time.
    """

    def __init__(self, program: Program, materials: Materials) -> None:
        super().__init__()
        self.block = program.function().body.block
        self.single = False
        """That of every `TensorOperation`, if it is set before the first run."""
        self.shortened: dict[Operation, int] = {}
        """Loops that may stop after fewer rounds, as they have converged by then."""
        self._materials = materials
        self._functions: dict[Operation, Callable[..., Any]] = {}
        self._last_uses = cache(_last_uses)
        self._watch: Watch | None = None
        self._stand_ins: Functions = {}

    def run(
        self, inputs: Sequence[Tensor], watch: Watch | None = None, functions: Functions | None = None
    ) -> list[Tensor]:
        # Each run has its own values, so that threads can share an evaluator.
        run = copy.copy(self)
        run.facts, run._watch, run._stand_ins = {}, watch, functions or {}
        return run.walk(self.block, inputs)

    def function_of(self, op: Operation) -> Callable[..., Any]:
        """What an operation does to its operands."""
        if op not in self._functions:
            self._functions[op] = tensor_operation(op, self._materials, self.single).evaluate
        return self._functions[op]

    def initial(self, value: SSAValue) -> Any:
        """A constant is read where it is used, and no watch sees it."""
        return self.function_of(definer(value))()

    def visit(self, op: Operation) -> None:
        if type(op) not in (core.MaterialRef, arith.ConstantOp):
            super().visit(op)
            for value in self._last_uses(op.parent)[op]:
                self.facts.pop(value, None)

    def transfer(self, op: Operation, facts: Sequence[Any]) -> Sequence[Any]:
        results = (self._stand_ins.get(op) or self.function_of(op))(*facts)
        return results if isinstance(results, list) else [results]

    def define(self, value: SSAValue, fact: Any) -> None:
        self.facts[value] = self._watch(value, fact) if self._watch and isinstance(fact, Tensor) else fact

    def control(self, op: Operation, facts: list[Any]) -> Sequence[Any]:
        if isinstance(op, scf.IfOp):
            return self.walk(op.regions[0 if facts[0].any() else 1].block, [])
        if isinstance(op, scf.ForOp):
            return super().control(op, facts)
        for _ in range(MAX_ROUNDS):
            condition, *state = self.walk(op.regions[0].block, facts)
            if not condition.any():
                return state
            facts = self.walk(op.regions[1].block, state)
        raise PlanningError(f"{describe(op)} does not end within {MAX_ROUNDS:,} rounds on an input from the ranges")

    def repeat(self, loop: Operation, state: list[Any], advance: Round[Any]) -> list[Any]:
        for _ in range(self.rounds(loop)):
            state = advance(state)
        return state

    def rounds(self, loop: Operation) -> int:
        return self.shortened.get(loop, len(range(*map(self.fact_of, loop.operands[:3]))))


def _last_uses(block: Block) -> dict[Operation, list[SSAValue]]:
    """For each operation of a block, the values made in that block which nothing reads after it."""
    last_users = {value: op for op in block.ops for value in inputs_of(op)}
    return {op: [x for x in inputs_of(op) if last_users[x] is op and x.owner.parent is block] for op in block.ops}
