"""Scheduling obligations: the mechanics that a product still owes, and that readiness insists on."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ringloom.ir import Builder, Program, get_attribute, set_attribute
from ringloom.ir.analysis.control import STRUCTURED, blocks_of, is_private
from ringloom.ir.analysis.dataflow import BackwardAnalysis
from ringloom.ir.attributes import PlainData
from ringloom.ir.ckks_state import FACTS, STORAGE_FACTS
from ringloom.ir.dialects import ckks
from ringloom.ir.dialects.core import OBLIGATIONS
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import leaf_operations, open_operations
from ringloom.ir.types import is_encrypted, refine, value_role
from ringloom.pipeline import Rewriter

RELINEARIZATION, RESCALE = "relinearization", "rescale"


class _Settled(BackwardAnalysis[bool]):
    """Whether a value reaches an operation of some class, other than through a `barrier`."""

    def __init__(self, cls: type[Op], barrier: tuple[type[Op], ...]) -> None:
        self._cls, self._barrier = cls, barrier

    def initial(self, value: SSAValue) -> bool:
        return False

    def join(self, a: bool, b: bool) -> bool:
        return a or b

    def transfer(self, op: Operation, facts: Sequence[bool]) -> Sequence[bool]:
        passes = not isinstance(op, self._barrier) and not op.regions and all(map(is_encrypted, op.results))
        return [isinstance(op, self._cls) or (passes and any(facts))] * len(op.operands)


def debtors(
    program: Program, obligation: str, products: tuple[type[Op], ...], settled_by: type[Op], rewriter: Rewriter
) -> list[Op]:
    """The products that carry the obligation, which is taken off them, or whose value nothing later settles."""
    settled = _Settled(settled_by, (ckks.Multiply,) if obligation == RELINEARIZATION else ()).solve(program)
    found = []
    for op in leaf_operations(program):
        if not isinstance(op, products):
            continue
        owed = get_attribute(op, OBLIGATIONS, ())
        if problems := op.spec.problems(op) or ([] if isinstance(owed, tuple) else [f"{OBLIGATIONS} is no array"]):
            rewriter.skip(op, problems[0])
        elif obligation in owed or not settled[op.result]:
            set_attribute(op, OBLIGATIONS, tuple(other for other in owed if other != obligation) or None)
            found.append(op)
        else:
            rewriter.kept()
    return found


def follow(value: SSAValue, cls: type[Op], name: str, *operands: SSAValue, **attributes: PlainData) -> None:
    """Applies an operation to a value as soon as it is defined, and moves the value's uses to the result."""
    uses = list(value.uses)
    successor = Builder.after(value).emit(cls, value, *operands, type=value.type, name=name, **attributes)
    for use in uses:
        use.operation.operands[use.index] = successor


def forget_states(program: Program) -> None:
    """Opens the facts that were derived, after a change that makes them stale."""
    values: list[SSAValue] = [x for f in program.functions if is_private(f) and not f.is_declaration for x in f.args]
    for op in open_operations(program):
        if op.spec.state is not None if isinstance(op, Op) else isinstance(op, (*STRUCTURED, func.CallOp)):
            values += (*op.results, *(argument for block in blocks_of(op) for argument in block.args))
    for value in values:
        if value_role(value) in ("encrypted", "plaintext"):
            refine(value, **dict.fromkeys((*FACTS, *STORAGE_FACTS)))
