"""How values travel through loops, branches and calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ringloom.ir.operations import Op

if TYPE_CHECKING:
    from ringloom.ir.program import Program

Flow = tuple[Sequence[SSAValue], Sequence[SSAValue]]

STRUCTURED = (scf.ForOp, scf.IfOp, scf.WhileOp)
_KNOWN = frozenset((func.FuncOp, ModuleOp, *STRUCTURED))


def is_private(function: func.FuncOp) -> bool:
    return function.sym_visibility is not None and function.sym_visibility.data == "private"


def is_sealed(op: Operation | None) -> bool:
    """Whether an operation stands in a region of an unknown one, which alone knows what the region means."""
    while op is not None and (op := op.parent_op()) is not None:
        if type(op) not in _KNOWN and not isinstance(op, Op):
            return True
    return False


def trip_count(lower: object, upper: object, step: object) -> int | None:
    """The rounds of an `scf.for` with these bounds; `None` unless all are integers and the step is positive."""
    if isinstance(lower, int) and isinstance(upper, int) and isinstance(step, int) and step > 0:
        return max(0, -((lower - upper) // step))
    return None


def region_flows(op: Operation) -> Iterator[Flow]:
    """Pairs of the operands that an `scf` operation or its terminator hands on, and the values that they become."""
    parent = op.parent_op() if isinstance(op, scf.YieldOp | scf.ConditionOp) else None
    if isinstance(op, scf.ForOp) or isinstance(parent, scf.ForOp):
        loop, carried = (op, op.operands[3:]) if parent is None else (parent, op.operands[:])
        yield carried, loop.regions[0].block.args[1:]
        yield carried, loop.results
    elif isinstance(parent, scf.IfOp):
        yield op.operands[:], parent.results
    elif isinstance(op, scf.WhileOp):
        yield op.operands[:], op.before_region.block.args
    elif isinstance(parent, scf.WhileOp) and isinstance(op, scf.ConditionOp):
        yield op.operands[1:], parent.after_region.block.args
        yield op.operands[1:], parent.results
    elif isinstance(parent, scf.WhileOp):
        yield op.operands[:], parent.before_region.block.args


class CallGraph:
    """The top-level functions that have a body, and their calls."""

    def __init__(self, program: Program) -> None:
        self.functions = {f.sym_name.data: f for f in program.functions if not f.is_declaration}
        self.calls_in: dict[Operation, list[func.CallOp]] = {}
        self.calls_of: dict[Operation, list[func.CallOp]] = {function: [] for function in self.functions.values()}
        for function in self.functions.values():
            self.calls_in[function] = [op for op in function.walk() if isinstance(op, func.CallOp)]
            for call in self.calls_in[function]:
                if (callee := self.callee(call)) is not None:
                    self.calls_of[callee].append(call)

    def callee(self, op: Operation) -> func.FuncOp | None:
        """The function that an operation calls, if it is a call and the function has a body."""
        return self.functions.get(op.callee.string_value()) if isinstance(op, func.CallOp) else None

    def is_entry(self, function: func.FuncOp) -> bool:
        """Whether a function may be entered from outside, with arguments that no call here describes."""
        return not (is_private(function) and self.calls_of.get(function))

    def reached_from(self, function: func.FuncOp) -> list[func.FuncOp]:
        """The functions that a function calls, directly or not. It is among them only if it is recursive."""
        found: dict[func.FuncOp, None] = {}
        waiting = [function]
        while waiting:
            for call in self.calls_in.get(waiting.pop(), ()):
                if (callee := self.callee(call)) is not None and callee not in found:
                    found[callee] = None
                    waiting.append(callee)
        return list(found)

    def flows(self, op: Operation) -> Iterator[Flow]:
        """`region_flows`, and those into and out of a called function."""
        if (callee := self.callee(op)) is not None:
            yield op.operands[:], callee.args
        elif isinstance(op, func.ReturnOp):
            for call in self.calls_of.get(op.parent_op(), ()):  # type: ignore[arg-type]
                yield op.operands[:], call.results
        else:
            yield from region_flows(op)


def blocks_of(op: Operation) -> Iterator[Block]:
    """The blocks directly inside an operation."""
    return (block for region in op.regions for block in region.blocks)
