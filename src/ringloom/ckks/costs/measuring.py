"""Times a few operations on this machine, and fits the prices of the cost model to them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ringloom.ckks import operations
from ringloom.ckks.costs.tally import Tally
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.kernels import Device
from ringloom.rns import Automorphism, Residues, Runner
from ringloom.rns.tracing import Function
from ringloom.support.arrays import is_cpu, loaded_torch

# Their median counts. It leaves out compilation, and includes what a busy machine usually takes from a long call.
_RUNS = 12
# A GPU has to be waited for, so it is timed on this many calls in a row.
_CALLS_IN_A_QUEUE = 20
# As many baby steps as a typical dense layer has. Their keys together outgrow the caches.
_BABY_STEPS = 6
# Enough for the fit to settle to three digits, which is finer than the timings.
_FITTING_ROUNDS = 500


class Timing(NamedTuple):
    work: Tally
    seconds: float


def timings(device: Device, log_n: int) -> Iterator[Timing]:
    """A key switch, and then operations that are mostly transfers, transforms, products and calls. One thread."""
    from ringloom.kernels.cpu.runtime import CpuDevice  # here, since it loads LLVM

    # Its key outgrows the caches, as a circuit's keys do.
    config = CkksConfig(log_n=log_n, max_depth=15, scale_bits=40)
    runner = Runner(config.ring, replace(device, most_threads=1) if isinstance(device, CpuDevice) else device)
    switching = config.switching(0)
    wide, narrow = switching.basis, switching.modulus

    def ones(count: int, basis: range) -> Residues:
        data = runner.empty((count, len(basis), config.n))
        data[...] = 1
        return Residues(data, basis)

    def key() -> list[Residues]:
        return [ones(len(switching.digits), wide) for _ in range(2)]

    def switches(count: int) -> Tally:
        work = Tally(config.log_n)
        work.count_decomposition(switching)
        for _ in range(count):
            work.count_key_product(switching)
        return work

    x, work = ones(2, narrow), switches(1)
    work.count_division(len(wide), len(narrow), 2)
    yield Timing(work, _seconds(runner, operations.switch_key, x, key(), switching))

    keys = [key() for _ in range(_BABY_STEPS)]
    shifts = [Automorphism(pow(5, shift + 1, 2 * config.n)) for shift in range(_BABY_STEPS)]
    yield Timing(switches(_BABY_STEPS), _seconds(runner, operations.rotate, x, keys, shifts, switching, wide))

    work = Tally(config.log_n)
    work.count_elementwise(len(narrow), 4)
    work.transforms += 2 * len(narrow)
    yield Timing(work, _seconds(runner, operations.to_ntt, x))

    # Converting one half of the limbs to the other takes the most products for each transform.
    half, work = wide[len(wide) // 2 :], Tally(config.log_n)
    work.count_division(len(wide), len(half), 2)
    work.calls += 1
    yield Timing(work, _seconds(runner, operations.divide, ones(2, wide), half))

    limb, work = narrow[-1:], Tally(config.log_n)
    work.count_elementwise(1, 2)
    yield Timing(work, _seconds(runner, operations.negate, ones(1, limb)))


def fit(measured: Sequence[Timing], guess: Sequence[float]) -> list[float]:
    """The prices of `Tally.amounts` that come nearest to the timings, in relative terms.

    Each round multiplies a price by the mean of measured / predicted time, weighted by its share of each prediction.
    So prices stay positive, as in the multiplicative updates of non-negative least squares.
    """
    amounts, prices = np.array([each.work.amounts for each in measured]), np.array(guess)
    seconds = np.array([each.seconds for each in measured])
    for _ in range(_FITTING_ROUNDS):
        predicted = amounts @ prices
        shares = amounts * prices / predicted[:, None]
        prices *= seconds / predicted @ shares / shares.sum(axis=0)
    return list(map(float, prices))


def _seconds(runner: Runner, function: Function, *arguments: object) -> float:
    is_queued = not is_cpu(runner.device)
    calls, times = _CALLS_IN_A_QUEUE if is_queued else 1, []
    for _ in range(_RUNS):
        started = perf_counter()
        for _ in range(calls):
            runner.run(function, *arguments)
        if is_queued:
            loaded_torch().cuda.synchronize(runner.device)
        times.append((perf_counter() - started) / calls)
    return median(times)
