"""Turns a block into a Python function that runs its operations in order, and drops each value after its last use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from ringloom.backend.running.registry import Step
from ringloom.ir.analysis.control import STRUCTURED
from ringloom.ir.blocks import captured_values, inputs_of, is_control
from ringloom.ir.dialects import core
from ringloom.ir.locations import describe
from ringloom.support.errors import RingloomError

if TYPE_CHECKING:
    from ringloom.backend.running.context import ExecutionContext
    from ringloom.backend.running.weights import Weights

# Is given each operation other than a loop, a branch or a call, with the function that runs it. Returns what that does.
Observer = Callable[[Operation, Callable[[], Any]], Any]
REFERENCES = (core.Constant, core.MaterialRef, core.ResourceRef)

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows `observer` the operations that this thread runs meanwhile."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def is_observed() -> bool:
    return _observer.get() is not None


class _Entry(NamedTuple):
    op: Operation
    step: Step
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    drops: list[int]


def prepare_block(
    block: Block, context: "ExecutionContext", weights: "Weights | None" = None
) -> Callable[..., tuple[Any, ...]]:
    """A function from the block's arguments, and then its `captured_values`, to its terminator's operands.

    Each call has its own frame, so that threads may share the function. With `weights`, those values are fetched
    for each user instead of being computed in turn.
    """
    parameters = (*block.args, *captured_values(block))
    slots = {value: slot for slot, value in enumerate(parameters)}
    initial: list[Any] = [None] * len(parameters)
    entries: list[_Entry] = []

    def allocate(content: object = None) -> int:
        initial.append(content)
        return len(initial) - 1

    def slot_of(value: SSAValue, shared: bool) -> int:
        if value in slots:
            return slots[value]
        assert weights is not None and isinstance(value.owner, Operation)
        entries.append(_Entry(value.owner, weights.loader(value, shared), (), (allocate(),), []))
        return entries[-1].writes[0]

    *body, end = block.ops
    for op in body:
        if isinstance(op, REFERENCES):
            slots[op.result] = allocate(context.prepare(op)())
        elif weights is None or not weights.covers(op):
            reads = tuple(
                slot_of(x, shared=True) for x in (inputs_of(op) if isinstance(op, STRUCTURED) else op.operands)
            )
            slots.update((result, allocate()) for result in op.results)
            entries.append(_Entry(op, context.prepare(op), reads, tuple(slots[x] for x in op.results), []))
    # A caller may write to what it is given, so a result is never the cache's own copy.
    returned = [slot_of(value, shared=False) for value in end.operands]

    last_use = {slot: entry for entry in entries for slot in (*entry.reads, *entry.writes)}
    for slot in last_use.keys() - set(returned):
        last_use[slot].drops.append(slot)
    rest = initial[len(parameters) :]

    def run(*arguments: Any) -> tuple[Any, ...]:
        frame, observer = [*arguments, *rest], _observer.get()
        for op, step, reads, writes, drops in entries:
            try:
                if observer is None or is_control(op):
                    result = step(*[frame[slot] for slot in reads])
                else:
                    result = observer(op, partial(step, *[frame[slot] for slot in reads]))
            except Exception as error:
                _locate(error, op)
                raise
            if len(writes) == 1:
                frame[writes[0]] = result
            elif writes:
                for slot, value in zip(writes, result, strict=True):
                    frame[slot] = value
                del value
            del result
            for slot in drops:
                frame[slot] = None
        return tuple([frame[slot] for slot in returned])

    return run


def _locate(error: Exception, op: Operation) -> None:
    """Says where a failure happened, and leaves its class as it is."""
    if is_control(op):
        return
    if isinstance(error, RingloomError) and error.args and isinstance(error.args[0], str):
        error.args = (f"{describe(op)}: {error.args[0]}", *error.args[1:])
    else:
        error.add_note(f"While running {describe(op)}.")
