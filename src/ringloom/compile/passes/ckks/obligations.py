"""Scheduling obligations: the relinearization and the rescale that a product owes, and the passes that pay them."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ringloom.ir import Program, get_attribute, set_attribute
from ringloom.ir.analysis.control import STRUCTURED, blocks_of, is_private
from ringloom.ir.analysis.dataflow import BackwardAnalysis
from ringloom.ir.analysis.state import CkksStates
from ringloom.ir.ckks_state import FACTS, STORAGE_FACTS
from ringloom.ir.dialects import ckks
from ringloom.ir.dialects.core import OBLIGATIONS
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import follow, leaf_operations, open_operations
from ringloom.ir.types import OPEN, is_encrypted, refine, value_role
from ringloom.pipeline import Compilation, RewritePass, Rewriter

RELINEARIZATION, RESCALE = "relinearization", "rescale"
_AT_A_LEVELS_SCALE = (ckks.PREPARE["multiply", "message"], ckks.PREPARE["multiply", "static"])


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


def _debtors(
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


def forget_states(program: Program) -> None:
    """Opens the facts that were derived, after a change that makes them stale."""
    values: list[SSAValue] = [x for f in program.functions if is_private(f) and not f.is_declaration for x in f.args]
    for op in open_operations(program):
        if op.spec.state is not None if isinstance(op, Op) else isinstance(op, (*STRUCTURED, func.CallOp)):
            values += (*op.results, *(argument for block in blocks_of(op) for argument in block.args))
    for value in values:
        if value_role(value) in ("encrypted", "plaintext"):
            refine(value, **dict.fromkeys((*FACTS, *STORAGE_FACTS)))


@dataclass(frozen=True)
class InsertRelinearizationPass(RewritePass):
    """Puts `relinearize` after each product that is marked as owing one, or that reaches another product without."""

    name = "insert-relinearization"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        products = _debtors(compilation.program, RELINEARIZATION, (ckks.Multiply,), ckks.Relinearize, rewriter)
        for product in products:
            follow(product.result, ckks.Relinearize, name="relinearized")
            rewriter.changed()
        if products:
            forget_states(compilation.program)


@dataclass(frozen=True)
class InsertRescalePass(RewritePass):
    """Follows a product, or its relinearization, with `rescale` if it owes one or if none comes later.

    The rescale after a plaintext whose scale is known only at run time is conditional on that scale.
    """

    name = "insert-rescale"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        states = CkksStates().solve(compilation.program)
        products = _debtors(
            compilation.program, RESCALE, (ckks.Multiply, ckks.MultiplyPlaintext), ckks.Rescale, rewriter
        )
        for product in products:
            value, factor = product.result, product.operands[1]
            if isinstance(user := value.get_user_of_unique_use(), ckks.Relinearize) and len(user.results) == 1:
                value = user.result
            scale = states.get(factor, OPEN).get("scale")
            if isinstance(product, ckks.MultiplyPlaintext) and scale == 1:
                rewriter.kept()
                continue
            if isinstance(product, ckks.Multiply) or scale is not None or isinstance(factor.owner, _AT_A_LEVELS_SCALE):
                follow(value, ckks.Rescale, name="rescaled", condition="always")
            else:
                follow(value, ckks.Rescale, factor, name="rescaled", condition="plaintext_scale_not_one")
            rewriter.changed()
        if products:
            forget_states(compilation.program)
