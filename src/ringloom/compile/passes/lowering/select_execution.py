"""Decides for each operation between running it whole and lowering it."""

from dataclasses import dataclass, field
from typing import ClassVar

from xdsl.ir import Operation

from ringloom.backend import OperationBackend
from ringloom.backend.running.registry import ImplementationRegistry
from ringloom.compile.passes.lowering.lower_ckks import PRIMITIVES, obstacle
from ringloom.ir import set_attribute, state_of
from ringloom.ir.analysis.state import config_in
from ringloom.ir.blocks import executed_operations
from ringloom.ir.dialects import fusion
from ringloom.ir.dialects.core import LOWERING, REQUESTED
from ringloom.ir.key_operands import KEYED
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import users
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter

# A key switch spends this much more of the budget than a sum, as it lowers to many operations for each digit.
_BUDGET_PER_KEY = 6


@dataclass(frozen=True)
class SelectExecutionPass(RewritePass):
    """Chooses for each primitive `ckks` operation whether it runs whole in the engine, or is lowered and fused.

    It writes `ringloom.implementation` on each that has none and whose states are known. An operation is lowered if it
    has a neighbour to be fused with. It stays whole if it has none, since the engine's kernels are then the same, or if
    the backend has an implementation of it from outside the package.

    `budget` bounds the compile time of a large program. Lowering an operation spends one unit of it, and six more if it
    uses a key. The operations with the most limbs come first.
    """

    backend: OperationBackend = field(default_factory=OperationBackend)
    budget: int = 4096
    name: ClassVar[str] = "select-execution"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        config = config_in(compilation.workspace)
        standard = ImplementationRegistry.standard()
        whole: dict[Operation, str] = {}
        lowerable: set[Operation] = set()
        for op in executed_operations(compilation.program):
            if fusion.is_fusible(op) or (isinstance(op, PRIMITIVES) and op.get(REQUESTED) == LOWERING):
                lowerable.add(op)
            elif isinstance(op, PRIMITIVES) and op.get(REQUESTED) is None:
                found = self.backend.registry.select(op)
                if found is not None and found is not standard.select(op):
                    _choose(op, found.name, found.name, "the backend has its own implementation", rewriter)
                elif problem := obstacle(op, compilation, config):
                    rewriter.skip(op, f"it runs whole: {problem}")
                elif found is not None:
                    whole[op] = found.name
                    lowerable.add(op)
        spent = 0
        for op in sorted(whole, key=lambda op: state_of(op.operands[0])["depth"]):
            spent += 1 + _BUDGET_PER_KEY * len(op.results) * isinstance(op, KEYED)
            if spent > self.budget:
                lowerable.remove(op)
                name = whole.pop(op)
                _choose(op, name, name, "the budget for lowering is spent", rewriter)
        for op, name in whole.items():
            if any(other in lowerable and other.parent is op.parent for other in _neighbours(op)):
                _choose(op, LOWERING, name, "it can be fused with a neighbour", rewriter)
            else:
                _choose(op, name, name, "there is nothing to fuse it with", rewriter)


def _neighbours(op: Operation) -> list[Operation]:
    """The operations that give or take its ciphertexts."""
    sources = [value.owner for value in op.operands if is_encrypted(value) and isinstance(value.owner, Operation)]
    return [*sources, *(user for result in op.results for user in users(result))]


def _choose(op: Operation, selected: str, whole: str, reason: str, rewriter: Rewriter) -> None:
    set_attribute(op, REQUESTED, selected)
    rewriter.decisions.append(DecisionRecord(describe(op), selected, (whole, LOWERING), reason))
    rewriter.changed()
