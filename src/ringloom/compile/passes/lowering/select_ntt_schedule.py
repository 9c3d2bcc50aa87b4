"""Chooses how the transform's butterflies are grouped, by what this machine measures."""

from dataclasses import dataclass, field
from typing import ClassVar

from ringloom.backend import OperationBackend
from ringloom.backend.linking.ntt_schedules import schedule_seconds
from ringloom.backend.linking.passes import NTT_SCHEDULE
from ringloom.ir import get_attribute, set_attribute
from ringloom.ir.analysis.state import config_in
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter


@dataclass(frozen=True)
class SelectNttSchedulePass(RewritePass):
    """Chooses how the NTT's layers of butterflies are grouped into passes over memory.

    It writes the module's `ringloom.ntt_schedule`, unless it has one: the layers in each pass, and in the innermost.
    The engine's schedule stays unless another saves the share `margin`, since its kernels are compiled already. Below
    `min_log_n` a transform is too short for the choice to matter.
    """

    backend: OperationBackend = field(default_factory=OperationBackend)
    margin: float = 0.05
    min_log_n: int = 13
    name: ClassVar[str] = "select-ntt-schedule"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        module = compilation.program.module
        config = config_in(compilation.workspace)
        device = self.backend.kernels
        if config is None:
            rewriter.skip(module, "the schedule awaits a configuration: set workspace[CkksConfig]")
        elif get_attribute(module, NTT_SCHEDULE) or config.log_n < self.min_log_n or not isinstance(device, CpuDevice):
            rewriter.kept()
        else:
            seconds = schedule_seconds(device, config.log_n, config.primes)
            usual, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
            chosen = best if seconds[best] < (1 - self.margin) * seconds[usual] else usual
            set_attribute(module, NTT_SCHEDULE, chosen)
            times = ", ".join(f"{schedule}: {time * 1e6:.1f} µs" for schedule, time in seconds.items())
            rewriter.decisions.append(
                DecisionRecord(f"NTT of 2^{config.log_n}", str(chosen), tuple(map(str, seconds)), times)
            )
            rewriter.changed()
