"""Runs loops, branches and calls. The step of an `scf` operation takes `inputs_of` that operation."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

from xdsl.dialects import func, scf
from xdsl.ir import Block

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step, as_result
from ringloom.ir.blocks import captured_values
from ringloom.support.errors import InputError

Body = Callable[..., tuple[Any, ...]]


class LoopTier(Protocol):
    """Watches the loops of a program, as `workspace[LoopTier]`, and may replace a body between two rounds."""

    def next_body(self, block: Block, body: Body, seconds: float, rounds_left: int | None) -> Body:
        """The body for the next round, after one that took `seconds`. `rounds_left` is `None` in a `while` loop."""


def _rounds(block: Block, context: ExecutionContext) -> Callable[[Sequence[Any], int | None], tuple[Any, ...]]:
    """A function that runs one round of a loop's body."""
    body = context.prepare_block(block)
    tier: LoopTier | None = context.workspace.get(LoopTier)
    if tier is None:
        return lambda arguments, rounds_left: body(*arguments)

    def run(arguments: Sequence[Any], rounds_left: int | None) -> tuple[Any, ...]:
        nonlocal body
        current, start = body, perf_counter()
        results = current(*arguments)
        body = tier.next_body(block, current, perf_counter() - start, rounds_left)
        return results

    return run


def _for(op: scf.ForOp, context: ExecutionContext) -> Step:
    run, count = _rounds(op.body.block, context), len(op.results)

    def step(lower: int, upper: int, stride: int, *inputs: Any) -> Any:
        if stride <= 0:
            raise InputError(f"The step of a loop must be positive, not {stride}.")
        carried = inputs[:count]
        captured = inputs[count:]
        indices = range(lower, upper, stride)
        for index in indices:
            carried = run((index, *carried, *captured), (upper - 1 - index) // stride)
        return as_result(carried)

    return step


def _if(op: scf.IfOp, context: ExecutionContext) -> Step:
    then = context.prepare_block(op.true_region.block)
    split = len(captured_values(op.true_region.block))
    otherwise = context.prepare_block(op.false_region.block) if op.false_region.blocks else tuple
    return lambda condition, *captured: as_result(
        then(*captured[:split]) if condition else otherwise(*captured[split:])
    )


def _while(op: scf.WhileOp, context: ExecutionContext) -> Step:
    test = context.prepare_block(op.before_region.block)
    run = _rounds(op.after_region.block, context)
    count = len(op.operands)
    split = count + len(captured_values(op.before_region.block))

    def step(*inputs: Any) -> Any:
        condition, *values = test(*inputs[:split])
        while condition:
            condition, *values = test(*run((*values, *inputs[split:]), None), *inputs[count:split])
        return as_result(values)

    return step


def _call(op: func.CallOp, context: ExecutionContext) -> Step:
    name = op.callee.string_value()
    function = context.prepare_function(name)

    def step(*arguments: Any) -> Any:
        try:
            return as_result(function(*arguments))
        except RecursionError:
            raise InputError(f"The calls of @{name} nest too deeply. Write the recursion as a loop.") from None

    return step


IMPLEMENTATIONS = (
    Implementation(scf.ForOp.name, _for),
    Implementation(scf.IfOp.name, _if),
    Implementation(scf.WhileOp.name, _while),
    Implementation(func.CallOp.name, _call),
)
