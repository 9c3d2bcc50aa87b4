"""Measures this machine against the fixed cost model."""

from functools import cache
from time import perf_counter

from ringloom.ckks import operations
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import fresh
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.kernels.cpu.targets import Target
from ringloom.rns import Residues, Runner

_RUNS = 5


@cache
def slowdown(target: Target) -> float:
    """The time of a key switch on one thread, over the model's. Its key outgrows the caches, as a circuit's keys do."""
    config = CkksConfig(log_n=15, max_depth=15, scale_bits=40)
    runner, switching = Runner(config.ring, CpuDevice(target, most_threads=1)), config.switching(0)

    def ones(count: int, basis: range) -> Residues:
        return Residues(runner.empty((count, len(basis), config.n)).fill_(1), basis)

    x, key = ones(2, switching.modulus), [ones(len(switching.digits), switching.basis) for _ in range(2)]

    def seconds() -> float:
        started = perf_counter()
        runner.run(operations.switch_key, x, key, switching)
        return perf_counter() - started

    counter = CostCounter(config)
    counter.rotate(fresh(config, 0), 1)
    return min(seconds() for _ in range(_RUNS)) / counter.seconds
