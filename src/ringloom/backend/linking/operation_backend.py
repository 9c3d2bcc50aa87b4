"""`OperationBackend`, and the passes with which it binds a program to implementations and materials.

None of them changes what the program computes.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from xdsl.ir import Block, Operation

from ringloom.backend.linking.executable import ProgramExecutable
from ringloom.backend.running import schedule
from ringloom.backend.running.context import ExecutionContext, keys_in
from ringloom.backend.running.readiness import Diagnostic, ProgramNotReadyError, ReadinessReport, graph_diagnostics
from ringloom.backend.running.registry import Implementation, ImplementationRegistry, Step
from ringloom.backend.running.weights import Weights
from ringloom.ckks import CkksConfig, CkksEngine, EvaluationKeys
from ringloom.ckks.cache import Cache, shared_cache
from ringloom.ckks.keys.evaluation import find_key
from ringloom.ir import Program, get_attribute
from ringloom.ir.analysis.requirements import analyze_requirements, entry_operations
from ringloom.ir.analysis.state import config_in
from ringloom.ir.key_operands import key_references, single_key
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import is_terminator
from ringloom.kernels import open_device
from ringloom.kernels.cpu.ntt import SCHEDULES
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.pipeline import Compilation, DecisionRecord, PassError, PassResult, Pipeline
from ringloom.rns import Runner
from ringloom.support.errors import FormatError, InputError, MissingKeyError

NTT_SCHEDULE = "ringloom.ntt_schedule"


class OperationBackend:
    """Runs programs on `device`, with the standard implementations and those that you `register`.

    `cache_bytes` bounds the memory for encoded weights and the uniform halves of keys. What does not fit is made again
    on each use. The default admits them until the process holds three quarters of the memory that it can have.
    """

    def __init__(self, device: str | torch.device = "cpu", *, cache_bytes: int | None = None) -> None:
        self.device = str(device)
        self.kernels = open_device(device)
        self.registry = ImplementationRegistry.standard()
        self.cache = shared_cache if cache_bytes is None else Cache(cache_bytes)

    def register(self, *implementations: Implementation) -> None:
        """Adds implementations, which take precedence over the built-in ones and over lowering."""
        self.registry.register(*implementations)

    def linking_pipeline(self, entry: str = "main") -> Pipeline:
        """The passes that `link` runs by default."""
        return Pipeline(
            (ResolveImplementationsPass(self, entry), CheckMaterialsPass(entry), BuildExecutablePass(self, entry))
        )

    def link(self, compilation: Compilation, pipeline: Pipeline | None = None) -> ProgramExecutable:
        """Binds the function `main` to implementations and materials, by the standard passes or by `pipeline`."""
        if not isinstance(compilation, Compilation):
            raise InputError(f"link takes a Compilation, not a {type(compilation).__name__}.")
        compilation.workspace.pop(ProgramExecutable, None)
        linked = (self.linking_pipeline() if pipeline is None else pipeline).run(compilation)
        executable = linked.workspace.get(ProgramExecutable)
        if not isinstance(executable, ProgramExecutable):
            raise PassError("The linking pipeline wrote no ProgramExecutable. End it with build-executable.")
        return executable

    def engine(
        self, config: CkksConfig, keys: EvaluationKeys | None, schedule: tuple[int, int] | None = None
    ) -> CkksEngine:
        """An engine on this backend's device and within its budget, with the NTT schedule that a program names."""
        engine = CkksEngine(config, keys, self.device)
        engine.evaluator.cache = self.cache
        if schedule is not None and isinstance(self.kernels, CpuDevice):
            if not isinstance(schedule, tuple) or schedule not in SCHEDULES:
                raise FormatError(f"There is no NTT schedule {schedule!r}. There are: {list(SCHEDULES)}.")
            engine.evaluator.runner = Runner(config.ring, replace(self.kernels, schedule=SCHEDULES[schedule]))
        return engine

    def __repr__(self) -> str:
        return f"OperationBackend(device={self.device!r})"


@dataclass(frozen=True, eq=False)
class ProgramDispatchTable(Mapping[Operation, Implementation]):
    """The implementation of each operation of `program`. One that is absent goes to the workspace's `handlers`."""

    program: Program
    entries: Mapping[Operation, Implementation]

    def __getitem__(self, op: Operation) -> Implementation:
        return self.entries[op]

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _materials(compilation: Compilation) -> dict[str, Any]:
    """The bindings, with the workspace's keys for the references that have none."""
    materials = {**compilation.workspace.get("materials", {}), **compilation.material_bindings}
    keys = keys_in(compilation.workspace)
    for op, name in key_references(compilation.program):
        if op.get("symbol") not in materials and (key := single_key(keys, name)) is not None:
            materials[op.get("symbol")] = key
    return materials


@dataclass(frozen=True)
class ResolveImplementationsPass:
    """Writes the `ProgramDispatchTable`. Raises `ProgramNotReadyError` with every operation that cannot run."""

    backend: OperationBackend
    entry: str = "main"
    name = "resolve-implementations"

    def run(self, compilation: Compilation) -> PassResult:
        program, registry = compilation.program, self.backend.registry
        report = ReadinessReport(
            tuple(graph_diagnostics(program, compilation.workspace, entry=self.entry, registry=registry))
        )
        if not report.runnable:
            raise ProgramNotReadyError(report)
        ops = [op for op in entry_operations(program, program.function(self.entry)) if not is_terminator(op)]
        entries = {op: found for op in ops if (found := registry.select(op)) is not None}
        compilation.workspace[ProgramDispatchTable] = ProgramDispatchTable(program, entries)
        decisions = [
            DecisionRecord(describe(op), found.name, names)
            for op, found in entries.items()
            if len(names := tuple(other.name for other in registry.candidates(op))) > 1
        ]
        return PassResult.unchanged(program, matched=len(entries), decisions=decisions)


@dataclass(frozen=True)
class CheckMaterialsPass:
    """Lists by symbol whatever is unbound: as `MissingKeyError` if only keys are, else as `ProgramNotReadyError`."""

    entry: str = "main"
    name = "check-materials"

    def run(self, compilation: Compilation) -> PassResult:
        program = compilation.program
        workspace = compilation.workspace
        materials = _materials(compilation)
        config = config_in(workspace)
        held = None if (keys := keys_in(workspace)) is None else keys.request
        needs = analyze_requirements(program, entry=self.entry, config=config, materials=materials, held=held)
        missing = [("material", symbol) for symbol in sorted(needs.materials - materials.keys())]
        missing += [("resource", symbol) for symbol in sorted(needs.resources - set(workspace.get("resources", ())))]
        key_symbols = {op.get("symbol") for op, _ in key_references(program)}
        if missing and key_symbols.issuperset(symbol for _, symbol in missing):
            raise MissingKeyError(
                f"No key is bound to {', '.join(symbol for _, symbol in missing)}. "
                "Make them with secret.evaluation_keys(...), and give them to the pipeline as keys=."
            )
        found = [
            Diagnostic("error", f"missing-{kind}", f"No {kind} is bound to {symbol!r}.") for kind, symbol in missing
        ]
        if needs.needs_engine and config is None:
            found.append(
                Diagnostic("error", "missing-engine", "Set workspace[CkksConfig], or give the pipeline keys=.")
            )
        if found:
            raise ProgramNotReadyError(ReadinessReport(tuple(found)))
        if config is not None and isinstance(workspace.get("engine"), CkksEngine | None):
            for name, depth in needs.keys:
                find_key(config, keys, name, depth)
        return PassResult.unchanged(program, matched=len(needs.materials) + len(needs.resources))


class _LinkContext(ExecutionContext):
    """Follows a dispatch table, and computes weights once. Later changes to the compilation do not reach it."""

    conceals_results = True

    def __init__(self, compilation: Compilation, backend: OperationBackend, table: ProgramDispatchTable) -> None:
        program, shared = compilation.program, compilation.workspace
        super().__init__(
            program, shared, materials=_materials(compilation), registry=backend.registry, device=backend.device
        )
        self._table = table
        config = config_in(shared)
        device = torch.device("cpu")
        if config is not None and isinstance(shared.get("engine"), CkksEngine | None):
            self.engine = self._engine(config, backend)
            self.engine.conceals = False
            device = self.engine.device
        # A cycle would keep the keys and the encoded weights until Python's next full collection.
        self._weights = Weights(weakref.proxy(self), backend.cache, device, (config, device))
        self.workspace = {key: value for key, value in shared.items() if key is not ProgramExecutable}

    def _engine(self, config: CkksConfig, backend: OperationBackend) -> CkksEngine:
        keys = keys_in(self.workspace)
        if keys is None:
            # With keys only as operands, their public key still hides a result that would show its values.
            bound = (self.materials.get(op.get("symbol")) for op, _ in key_references(self.program))
            keys = next((found for found in bound if isinstance(found, EvaluationKeys)), None)
        return backend.engine(config, keys, get_attribute(self.program.module, NTT_SCHEDULE))

    def prepare(self, op: Operation) -> Step:
        implementation = self._table.get(op)
        return super().prepare(op) if implementation is None else implementation.prepare(op, self)

    def prepare_block(self, block: Block) -> Callable[..., tuple[Any, ...]]:
        return schedule.prepare_block(block, self, self._weights)


@dataclass(frozen=True)
class BuildExecutablePass:
    """Prepares every operation by the workspace's `ProgramDispatchTable`, and writes the `ProgramExecutable`."""

    backend: OperationBackend
    entry: str = "main"
    name = "build-executable"

    def run(self, compilation: Compilation) -> PassResult:
        table = compilation.workspace.get(ProgramDispatchTable)
        if not isinstance(table, ProgramDispatchTable) or table.program is not compilation.program:
            raise PassError(f"{self.name} needs the dispatch table of this program: run resolve-implementations first.")
        context = _LinkContext(compilation, self.backend, table)
        compilation.workspace[ProgramExecutable] = ProgramExecutable(context, self.entry)
        return PassResult.unchanged(compilation.program, matched=len(table))
