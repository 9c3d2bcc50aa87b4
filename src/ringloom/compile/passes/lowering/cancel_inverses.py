"""Removes pairs of operations that undo each other exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ringloom.ir.builder import Builder
from ringloom.ir.ckks_state import COEFFICIENT, NTT
from ringloom.ir.dialects import ckks, ntt, rns
from ringloom.ir.dialects.core import is_pinned
from ringloom.ir.rewriting import leaf_operations, producer
from ringloom.ir.types import state_of
from ringloom.pipeline import Compilation, RewritePass, Rewriter

Rule = Callable[[Operation], Sequence[SSAValue] | None]


def _undoes(inner_kind: type[Operation]) -> Rule:
    def rule(op: Operation) -> Sequence[SSAValue] | None:
        inner = producer(op.operands[0])
        return inner.operands if isinstance(inner, inner_kind) and inner.operand_types == op.result_types else None

    return rule


def _pack(op: Operation) -> Sequence[SSAValue] | None:
    inner = producer(op.operands[0])
    return _undoes(rns.Unpack)(op) if inner and tuple(inner.results) == tuple(op.operands) else None


def _restrict(op: Operation) -> Sequence[SSAValue] | None:
    if op.operand_types == op.result_types:
        return op.operands
    if isinstance(inner := producer(op.operands[0]), rns.Restrict):
        return [Builder.before(op).emit(rns.Restrict, inner.operands[0], type=op.results[0].type)]
    return None


def _change_domain(domain: str, inverse: type[Operation]) -> Rule:
    def rule(op: Operation) -> Sequence[SSAValue] | None:
        inner = producer(op.operands[0])
        candidates = [op.operands[0], *(inner.operands if isinstance(inner, inverse) else ())]
        return next(([x] for x in candidates if state_of(x).get("domain") == domain), None)

    return rule


_RULES: dict[type[Operation], Rule] = {
    rns.Unpack: _undoes(rns.Pack),
    rns.Pack: _pack,
    rns.Negate: _undoes(rns.Negate),
    rns.Divide: _undoes(rns.Lift),
    rns.Restrict: _restrict,
    ntt.Forward: _undoes(ntt.Inverse),
    ntt.Inverse: _undoes(ntt.Forward),
    ckks.ToNtt: _change_domain(NTT, ckks.FromNtt),
    ckks.FromNtt: _change_domain(COEFFICIENT, ckks.ToNtt),
}


@dataclass(frozen=True)
class CancelInversesPass(RewritePass):
    """Cancels a transform and its inverse, a pack and an unpack, a lift and its division. No result changes a bit."""

    name = "cancel-inverses"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        for op in leaf_operations(compilation.program):
            if (rule := _RULES.get(type(op))) and op.operands:
                if any(map(is_pinned, filter(None, (op, producer(op.operands[0]))))):
                    rewriter.skip(op, "it or its inverse requests an implementation")
                elif (values := rule(op)) and len(values) == len(op.results):
                    rewriter.replace(op, *values)
                else:
                    rewriter.kept()
