"""From the operations of the engine to arithmetic on polynomials, and the choice of those that run whole."""

from dataclasses import dataclass, field
from typing import Any

from xdsl.ir import Operation, SSAValue

from ringloom.backend import OperationBackend
from ringloom.backend.operations.keys import prepare_on
from ringloom.backend.running.context import ExecutionContext, keys_in
from ringloom.backend.running.registry import ImplementationRegistry
from ringloom.ckks import CkksConfig
from ringloom.compile.passes.lowering.recorder import LoweringEvaluator
from ringloom.ir import Builder, EncryptedType, get_attribute, set_attribute, state_of, value_role
from ringloom.ir.analysis.constants import literal
from ringloom.ir.analysis.state import config_in
from ringloom.ir.blocks import executed_operations
from ringloom.ir.ckks_state import known_state, state_facts
from ringloom.ir.dialects import ckks, core, fusion, rns
from ringloom.ir.dialects.core import LOWERING, REQUESTED
from ringloom.ir.key_operands import KEYED, key_names
from ringloom.ir.locations import describe
from ringloom.ir.operations import Op
from ringloom.ir.rewriting import users
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, DecisionRecord, PassError, RewritePass, Rewriter
from ringloom.support.errors import StateError

PRIMITIVES = (
    *(ckks.Add, ckks.Subtract, ckks.Negate, ckks.Multiply, ckks.AddPlaintext, ckks.MultiplyPlaintext),
    *(ckks.Rescale, ckks.DropTo, ckks.ToNtt, ckks.FromNtt, *KEYED),
)
# These fuse their own steps, and as one operation each they keep a program small. They are lowered on request.
COMPOSITES = (ckks.Polynomial, ckks.BlockTransform, ckks.Bootstrap)
# A key switch spends this much more of the budget than a sum, as it lowers to many operations for each digit.
_BUDGET_PER_KEY = 6


def obstacle(op: Op, compilation: Compilation, config: CkksConfig | None) -> str | None:
    """What keeps an operation from being lowered, if anything does."""
    if problems := op.spec.problems(op):
        return problems[0]
    if config is None:
        return "it awaits a configuration: set workspace[CkksConfig]"
    if core.owes(op):
        return "it still owes a relinearization or a rescale"
    for position, value in enumerate(op.operands):
        if value_role(value) is not None and known_state(state_of(value)) is None:
            return f"operand {position} awaits its depth, scale and components"
    if isinstance(op, KEYED) and len(op.operands) > 1 and not _operand_keys(op).keys() >= set(key_names(op, config)):
        return "the types of its key operands do not name the keys that it needs"
    if isinstance(op, ckks.BlockTransform) and _symbol(op.operands[-1]) not in compilation.material_bindings:
        return "its matrix is not bound"
    return None


def _symbol(value: SSAValue) -> str | None:
    return value.owner.get("symbol") if isinstance(value.owner, core.MaterialRef) else None


def _operand_keys(op: Operation) -> dict[Any, SSAValue]:
    return {state_of(value)["key"]: value for value in op.operands if "key" in state_of(value)}


@dataclass(frozen=True)
class LowerCkksToRnsPass(RewritePass):
    """Lowers each primitive operation whose states are known, unless it requests an implementation.

    `ringloom.implementation = "rns"` requests the lowering, also of a polynomial, a transform or a bootstrap.
    """

    name = "lower-ckks-to-rns"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        config = config_in(compilation.workspace)
        context = ExecutionContext(compilation.program, {})
        for op in executed_operations(compilation.program):
            requested = get_attribute(op, REQUESTED)
            if not isinstance(op, (*PRIMITIVES, *COMPOSITES)):
                continue
            if requested != LOWERING and (requested is not None or isinstance(op, COMPOSITES)):
                rewriter.kept()
            elif problem := obstacle(op, compilation, config):
                if requested == LOWERING:
                    raise PassError(f"{describe(op)} requests its lowering, but {problem}.")
                rewriter.skip(op, problem)
            else:
                assert config is not None
                try:
                    rewriter.replace(op, *_lower(op, compilation, config, context))
                except StateError as error:
                    raise StateError(f"{describe(op)}: {error}") from None


def _lower(op: Op, compilation: Compilation, config: CkksConfig, context: ExecutionContext) -> list[SSAValue]:
    """Runs the operation's own implementation, on the evaluator that records."""
    builder = Builder.before(op)
    evaluator = LoweringEvaluator(config, keys_in(compilation.workspace), compilation, builder, _operand_keys(op))

    def operand(value: SSAValue) -> object:
        if value_role(value) is None or (state := known_state(state_of(value))) is None:
            return compilation.material_bindings[_symbol(value) or ""]
        if isinstance(value.owner, ckks.Encode) and isinstance(number := literal(value.owner.operands[0]), int | float):
            return evaluator.encode(number, depth=state.depth, scale=state.scale)
        return evaluator.unpack(value, state)

    values = op.operands[:1] if isinstance(op, KEYED) else op.operands
    given = {value: operand(value) for value in dict.fromkeys(values)}
    results = prepare_on(evaluator, op, context)(*(given[value] for value in values))
    packed = []
    for old, new in zip(op.results, results if len(op.results) > 1 else [results], strict=True):
        kind = EncryptedType.of({**state_of(old), **state_facts(new.state)})
        packed.append(builder.emit(rns.Pack, *(part.value for part in new.residues.parts), type=kind))
    return packed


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
    name = "select-execution"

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
