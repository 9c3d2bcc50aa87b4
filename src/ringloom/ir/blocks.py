"""Views of blocks for the passes that reorder operations, and for the linker."""

from collections.abc import Iterable, Iterator

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir.analysis.control import STRUCTURED, blocks_of
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.program import Program
from ringloom.ir.rewriting import is_terminator


def executed_blocks(program: Program) -> list[Block]:
    """The blocks of functions, loops and branches. Any other region is the business of its owner."""
    blocks = [block for function in program.functions for block in blocks_of(function)]
    for block in blocks:
        blocks += [inner for op in block.ops if isinstance(op, STRUCTURED) for inner in blocks_of(op)]
    return blocks


def executed_operations(program: Program) -> list[Operation]:
    """The operations of `executed_blocks`, without terminators."""
    return [op for block in executed_blocks(program) for op in block.ops if not is_terminator(op)]


def is_control(op: Operation) -> bool:
    return isinstance(op, (*STRUCTURED, func.CallOp))


def captured_values(block: Block) -> tuple[SSAValue, ...]:
    """The values from outside that a block uses, at any nesting, in the order of their first use."""
    inside: set[SSAValue] = set(block.args)
    used: dict[SSAValue, None] = {}
    for op in block.walk():
        inside.update(op.results, *(inner.args for inner in blocks_of(op)))
        used.update(dict.fromkeys(op.operands))
    return tuple(value for value in used if value not in inside)


def inputs_of(op: Operation) -> tuple[SSAValue, ...]:
    """An operation's operands, and then what each of its blocks captures."""
    return (*op.operands, *(value for block in blocks_of(op) for value in captured_values(block)))


def pure_runs(block: Block, effects: Effects) -> Iterator[tuple[list[Operation], Operation]]:
    """Each stretch of operations without effects, with the operation that ends it. Any order will do within one."""
    run: list[Operation] = []
    for op in list(block.ops):
        if op.next_op is not None and not effects.of(op):
            run.append(op)
        elif run:
            yield run, op
            run = []


def reorder(ops: Iterable[Operation], end: Operation) -> None:
    """Moves operations, in this order, to just before another of their block."""
    assert end.parent is not None
    for op in ops:
        op.detach()
        end.parent.insert_op_before(op, end)
