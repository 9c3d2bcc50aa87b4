"""Times the CPU's NTT schedules on a ring, once for each machine. All of them give the same bits."""

import json
from dataclasses import astuple, replace
from functools import cache
from time import perf_counter
from typing import Any

from ringloom.kernels.cpu import cache as disk
from ringloom.kernels.cpu.ntt import NttSchedule
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.rns import Residues, Ring, RnsEvaluator, Runner

SCHEDULES = {astuple(each): each for each in (NttSchedule(), NttSchedule(3, 2), NttSchedule(2, 3), NttSchedule(2, 2))}
# Each schedule is timed this many times, on this many limbs.
_ROUNDS = 12
_LIMBS = 4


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
