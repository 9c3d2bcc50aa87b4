"""The pure gate before execution. It reports every problem at once, and calls no resolver and no handler.

The keys of a workspace, each with the codes that report its lack:

- `engine` (`missing-engine`, `incompatible-engine`): a `CkksEngine`. A subclass has its own methods called.
- `evaluation_keys` (`missing-rotation-key` and the like, `incompatible-evaluation-keys`): keys for it, unless the
  engine has them.
- `public_key` (`missing-public-key`, `incompatible-public-key`): needed only once a tensor is given for an encrypted
  argument.
- `materials`, `resources` (`missing-material`, `missing-resource`): bindings by symbol.
- `material_resolver`, `resource_resolver` (`invalid-resolver`): optional: `(symbol, kind, binding, workspace)` gives
  the value, during a run.
- `handlers` (`unsupported-operation`, `invalid-handler`): by operation name: `(op, operands, workspace)` gives `None`,
  one value or a tuple, for no result, one or several.
- `torch_handlers` (`missing-torch-handler`): by call target: takes the call's own arguments.

The program itself can give `missing-entry`, `malformed-entry`, `malformed-operation`, `malformed-metadata`,
`unresolved-obligation`, `unsupported-version`, and the warning `missing-version`.

Text never causes an import. A `torch.call` runs by itself only if its operands and result are all messages and its
target is one of the deterministic functions listed in `ir/dialects/torch.py`. No handler overrides a built-in operation
or such a call. Handlers and passes are trusted code, and a program may still ask for any amount of time and memory.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from xdsl.dialects import func, scf
from xdsl.ir import Operation

from ringloom.backend.operations.torch import authorised_callable
from ringloom.backend.running.context import handlers_in, keys_in
from ringloom.backend.running.interface import result_builder
from ringloom.backend.running.registry import ImplementationRegistry
from ringloom.ckks.engine import CkksEngine
from ringloom.ckks.keys.evaluation import EvaluationKeys, KeyRequest, PublicKey, is_sparse, signed_shift
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ir import Program, get_attribute, operation_name
from ringloom.ir.analysis.control import STRUCTURED, CallGraph, is_sealed
from ringloom.ir.analysis.requirements import ProgramRequirements, analyze_requirements, entry_operations
from ringloom.ir.analysis.state import config_in
from ringloom.ir.attributes import own_name
from ringloom.ir.catalog import spec_of
from ringloom.ir.dialects import torch
from ringloom.ir.dialects.core import OBLIGATIONS, REQUESTED, owes
from ringloom.ir.locations import describe
from ringloom.ir.program import VERSIONS
from ringloom.ir.specs import input_spec_of
from ringloom.support.errors import FormatError, InputError, RingloomError

# The most findings that a message lists.
_SHOWN = 20
_ENDS = (func.ReturnOp, scf.YieldOp, scf.ConditionOp)


@dataclass(frozen=True)
class Diagnostic:
    """One finding of the readiness check. Only an error stops a run."""

    severity: Literal["error", "warning"]
    code: str
    message: str


@dataclass(frozen=True)
class ReadinessReport:
    """All that the readiness check found."""

    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def runnable(self) -> bool:
        """Whether no diagnostic is an error."""
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)

    def __str__(self) -> str:
        ordered = sorted(self.diagnostics, key=lambda diagnostic: diagnostic.severity)
        lines = [f"{found.severity} [{found.code}] {found.message}" for found in ordered[:_SHOWN]]
        return "\n".join([*lines, f"and {len(ordered) - _SHOWN} more"] if len(ordered) > _SHOWN else lines)


class ProgramNotReadyError(RingloomError):
    """A program cannot run with this workspace. `report` holds every reason."""

    def __init__(self, report: ReadinessReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return f"The program is not ready to run:\n{self.report}"


def _error(code: str, message: str) -> Diagnostic:
    return Diagnostic("error", code, message)


def check_readiness(
    program: Program, workspace: Mapping[Any, Any] | None = None, *, entry: str = "main"
) -> ReadinessReport:
    """Checks the function `entry`, and those that it calls, against the capabilities of a workspace."""
    workspace = {} if workspace is None else workspace
    if not isinstance(program, Program):
        raise InputError(f"Expected a Program, not a {type(program).__name__}. A capture has one as its `program`.")
    if not isinstance(workspace, Mapping):
        raise InputError(f'A workspace is a mapping, such as {{"engine": engine}}, not a {type(workspace).__name__}.')
    found = [*graph_diagnostics(program, workspace, entry=entry)]
    if not any(diagnostic.code in ("invalid-structure", "missing-entry") for diagnostic in found):
        materials = workspace.get("materials")
        needs = analyze_requirements(
            program,
            entry=entry,
            config=config_in(workspace),
            materials=materials if isinstance(materials, Mapping) else None,
            held=keys.request if isinstance(keys := keys_in(workspace), EvaluationKeys) else None,
        )
        found += (*_binding_diagnostics(needs, workspace), *_engine_diagnostics(needs, workspace))
    return ReadinessReport(tuple(found))


def graph_diagnostics(
    program: Program,
    workspace: Mapping[Any, Any],
    *,
    entry: str = "main",
    registry: ImplementationRegistry | None = None,
) -> Iterator[Diagnostic]:
    """What stops the graph itself from running: versions, the entry's form, schemas, obligations and authority."""
    try:
        program.verify()
    except FormatError as error:
        yield _error("invalid-structure", str(error))
        return
    for name, current in VERSIONS.items():
        if (version := get_attribute(program.module, name)) is None:
            yield Diagnostic("warning", "missing-version", f'The module has no {name}; "{current}" is assumed.')
        elif version != current:
            yield _error("unsupported-version", f'{name} is {version!r}, and only "{current}" can run here.')
    calls = CallGraph(program)
    if (function := calls.functions.get(entry)) is None:
        yield _error(
            "missing-entry", f"No function @{entry} has a body. There are: {', '.join(calls.functions) or 'none'}."
        )
        return
    for each in dict.fromkeys((function, *calls.reached_from(function))):
        if len(each.body.blocks) != 1 or each.get_return_op() is None:
            yield _error("malformed-entry", f"@{each.sym_name.data} must be one block that ends in func.return.")
    try:
        result_builder(program, function)
        for argument in function.args:
            input_spec_of(argument)
    except FormatError as error:
        yield _error("malformed-metadata", f"The record of the inputs and outputs is damaged: {error}.")
    registry = ImplementationRegistry.standard() if registry is None else registry
    for op in (program.module, function, *entry_operations(program, function)):
        if owes(op):
            owed = get_attribute(op, OBLIGATIONS)
            yield _error("unresolved-obligation", f"{describe(op)} still owes {owed}. Run the passes that insert them.")
        if op is not program.module and op is not function and not isinstance(op, _ENDS):
            yield from _operation_diagnostics(op, workspace, registry, calls)


def _operation_diagnostics(
    op: Operation, workspace: Mapping[Any, Any], registry: ImplementationRegistry, calls: CallGraph
) -> Iterator[Diagnostic]:
    name, spec, parent = operation_name(op), spec_of(op), op.parent_op()
    if spec is not None and (problems := spec.problems(op)):
        yield from (_error("malformed-operation", f"{describe(op)}: {problem}.") for problem in problems)
    elif not isinstance(parent, (func.FuncOp, *STRUCTURED)) or is_sealed(op):
        return  # What stands in any other region is for the implementation of its owner to run.
    elif isinstance(op, func.CallOp) and calls.callee(op) is None:
        yield _error("unsupported-operation", f"{describe(op)} calls {op.callee}, which has no body.")
    elif name not in registry:
        if own_name(name) not in (handlers := handlers_in(workspace)):
            advice = "Lower it with a pipeline" if spec and name.startswith("ringloom.") else "Bind a handler"
            yield _error(
                "unsupported-operation", f'{describe(op)} cannot run. {advice}; workspace["handlers"] has none.'
            )
        elif not callable(handlers[own_name(name)]):
            yield _error("invalid-handler", f"The handler for {name} is not callable.")
    elif registry.select(op) is None:
        requested = get_attribute(op, REQUESTED)
        named = "" if requested is None else f" named {requested!r}"
        yield _error("unsupported-operation", f"{describe(op)} has no implementation{named} for its types.")
    elif isinstance(op, torch.Call) and authorised_callable(op, workspace) is None:
        target = get_attribute(op, torch.TARGET)
        reason = "is not an audited call" if torch.is_public(op) else "touches a value that is not a message"
        advice = f'Bind a callable as workspace["torch_handlers"][{target!r}].'
        yield _error("missing-torch-handler", f"{describe(op)}: {target} {reason}. {advice}")


def _binding_diagnostics(needs: ProgramRequirements, workspace: Mapping[Any, Any]) -> Iterator[Diagnostic]:
    for key in ("materials", "resources", "handlers", "torch_handlers"):
        if not isinstance(workspace.get(key, {}), Mapping):
            yield _error("invalid-workspace", f"workspace[{key!r}] must be a mapping.")
    for family, symbols in (("material", needs.materials), ("resource", needs.resources)):
        bindings, resolver = workspace.get(f"{family}s"), workspace.get(f"{family}_resolver")
        for symbol in sorted(symbols):
            if not (isinstance(bindings, Mapping) and symbol in bindings):
                yield _error(f"missing-{family}", f'workspace["{family}s"] has no {symbol!r}.')
        if resolver is not None and not callable(resolver):
            yield _error("invalid-resolver", f'workspace["{family}_resolver"] is not callable.')


def _engine_diagnostics(needs: ProgramRequirements, workspace: Mapping[Any, Any]) -> Iterator[Diagnostic]:
    if not needs.needs_engine:
        return
    engine = workspace.get("engine")
    keys = workspace.get("evaluation_keys")
    config = config_in(workspace)
    if not isinstance(getattr(engine, "config", None), CkksConfig):
        yield _error("missing-engine", 'workspace["engine"] must be a CkksEngine.')
    elif engine.config != config:  # type: ignore[union-attr]
        yield _error("incompatible-engine", f"The engine is not for the workspace's {config}.")
    elif not isinstance(engine, CkksEngine):
        return  # An evaluator of another kind computes without keys.
    if keys is not None and not (isinstance(keys, EvaluationKeys) and keys.config == config):
        yield _error("incompatible-evaluation-keys", f'workspace["evaluation_keys"] must be keys for {config}.')
        return
    held = KeyRequest() if (keys := keys_in(workspace)) is None else keys.request
    lacking, limit = held.lacks(needs.keys), config.max_depth if config else 0
    if "to_sparse" in dict(lacking):
        yield _error("missing-bootstrap-keys", "The evaluation keys were not made with bootstrap=True.")
    for name, depth in lacking:
        if "to_sparse" in dict(lacking) and (is_sparse(name) or not 0 <= depth <= limit):
            continue
        if isinstance(name, int):
            shift = name if config is None else signed_shift(config, name)
            yield _error("missing-rotation-key", f"The evaluation keys lack rotations=[{shift}] at depth {depth}.")
        else:
            yield _error(f"missing-{name}-key", f"The evaluation keys lack the {name} key at depth {depth}.")


def public_key_diagnostics(workspace: Mapping[Any, Any], names: list[str]) -> Iterator[Diagnostic]:
    """What stops the named arguments from being encrypted on the way in."""
    key = workspace.get("public_key")
    config = config_in(workspace)
    keys = keys_in(workspace)
    if not isinstance(key, PublicKey):
        yield _error(
            "missing-public-key", f'Encrypting {", ".join(names)} needs a PublicKey as workspace["public_key"].'
        )
    elif config not in (None, key.config) or (keys is not None and keys.key_id != key.key_id):
        yield _error(
            "incompatible-public-key", "The public key is for other parameters or another secret than the engine."
        )
