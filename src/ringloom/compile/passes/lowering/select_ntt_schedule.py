"""Chooses among the CPU's NTT schedules, by timing them once on each machine. All of them give the same bits."""

import json
from dataclasses import dataclass, field, replace
from functools import cache
from time import perf_counter
from typing import Any

from ringloom.backend import OperationBackend
from ringloom.backend.linking.operation_backend import NTT_SCHEDULE
from ringloom.ir import get_attribute, set_attribute
from ringloom.ir.analysis.state import config_in
from ringloom.kernels.cpu import cache as disk
from ringloom.kernels.cpu.ntt import SCHEDULES
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter
from ringloom.rns import Residues, Ring, RnsEvaluator, Runner

# Each schedule is timed this many times, on this many limbs.
_ROUNDS = 12
_LIMBS = 4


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
    name = "select-ntt-schedule"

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


def _there_and_back(evaluator: RnsEvaluator[Any], x: tuple[Any, ...]) -> tuple[Any, ...]:
    return (evaluator.ntt(evaluator.inverse_ntt(x[0])),)


@cache
def schedule_seconds(device: CpuDevice, log_n: int, primes: tuple[int, ...]) -> dict[tuple[int, ...], float]:
    """For each schedule, the best time of one transform on the last primes. It is kept beside the compiled kernels."""
    ring = Ring(log_n, primes[-_LIMBS:])
    names = ".".join(f"{outer}{leaf}" for outer, leaf in SCHEDULES)
    key = f"schedules-{device.target.name}-{log_n}-{max(ring.moduli).bit_length()}-{names}"
    if (saved := disk.read(key)) is not None:
        return dict(zip(SCHEDULES, json.loads(saved), strict=True))
    runners = [Runner(ring, replace(device, schedule=schedule)) for schedule in SCHEDULES.values()]
    limbs = len(ring.moduli)
    x = Residues(device.empty((1, limbs, ring.n)).zero_(), range(limbs))
    best = [float("inf")] * len(runners)
    # The schedules take turns, so that a busy moment of the machine is not held against one of them.
    for _ in range(_ROUNDS):
        for index, runner in enumerate(runners):
            start = perf_counter()
            runner.run(_there_and_back, x)
            best[index] = min(best[index], (perf_counter() - start) / (2 * limbs))
    disk.write(key, json.dumps(best).encode())
    return dict(zip(SCHEDULES, best, strict=True))
