"""`OperationBackend`: a registry of implementations on one device, and the linker over it."""

from dataclasses import replace

import torch

from ringloom.backend.linking.executable import ProgramExecutable
from ringloom.backend.linking.ntt_schedules import SCHEDULES
from ringloom.backend.linking.passes import BuildExecutablePass, CheckMaterialsPass, ResolveImplementationsPass
from ringloom.backend.running.registry import Implementation, ImplementationRegistry
from ringloom.ckks import CkksConfig, CkksEngine, EvaluationKeys
from ringloom.ckks.cache import Cache, shared_cache
from ringloom.kernels import open_device
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.pipeline import Compilation, PassError, Pipeline
from ringloom.rns import Runner
from ringloom.support.errors import FormatError, InputError


class OperationBackend:
    """Runs programs on `device`, with the standard implementations and those that you `register`.

    `cache_bytes` bounds the memory for encoded weights and the uniform halves of keys. What does not fit is made again
    on each use. The default admits them until the process holds half of the machine's memory, or 9 GiB.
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
