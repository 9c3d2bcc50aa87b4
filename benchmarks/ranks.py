"""Two ranks of one thread on loopback against one process, and the cost model's forecast for more."""

import argparse
import os
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import ringloom as rl
from benchmarks.loopback import results
from examples.mnist import cnn
from ringloom import compile as fc
from ringloom.ckks.cache import shared_cache
from ringloom.ckks.evaluators.supply import drawn_keys

RUNS = 20
BATCH = 16
# Latency in seconds and bandwidth in bytes a second.
NETWORKS = {"10 Gb/s, 100 µs": (100e-6, 1.2e9), "100 Gb/s, 10 µs": (10e-6, 12e9)}


class Measured(NamedTuple):
    seconds: float
    weight_bytes: int
    keys: int
    result: rl.EncryptedTensor


def workloads() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    torch.manual_seed(0)
    return {"batch": (cnn(), torch.rand(BATCH, 1, 28, 28)), "linear": (nn.Linear(4096, 4096), torch.rand(1, 4096))}


def pin(rank: int) -> None:
    """A core for each rank: a scheduler may leave two processes that wake each other on one."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[-1 - rank % len(cores)]})


def best_together(action, group: dist.ProcessGroup) -> float:
    """The shortest of several runs, each from a common start until the last rank is done."""
    times = []
    for _ in range(RUNS):
        dist.barrier(group)
        started = time.perf_counter()
        action()
        dist.barrier(group)
        times.append(time.perf_counter() - started)
    return min(times)


def measure(circuit: rl.Circuit, keys: rl.EvaluationKeys, x: rl.EncryptedTensor, size: int) -> list[Measured]:
    def work(rank: int, group: dist.ProcessGroup) -> Measured:
        pin(rank)
        server = circuit.server(keys, group=group if size > 1 else None)
        result = server(x)
        kept = [key for key in keys.switching.values() if shared_cache.find(key, torch.device("cpu"))]
        weights, used = shared_cache.nbytes - sum(key.data.nbytes for key in kept), {*kept, *drawn_keys}
        return Measured(best_together(lambda: server(x), group), weights, len(used), result)

    return results(work, size)


def loopback() -> tuple[float, float]:
    """Latency and bandwidth, from round trips of a small and a large message."""

    def work(rank: int, group: dist.ProcessGroup) -> list[float]:
        def round_trips(words: torch.Tensor) -> None:
            for exchange in (dist.recv, dist.send) * 10 if rank else (dist.send, dist.recv) * 10:
                exchange(words, 1 - rank)

        pin(rank)
        messages = [torch.zeros(size, dtype=torch.uint8) for size in (8, 1 << 20)]
        return [best_together(lambda words=words: round_trips(words), group) / 20 for words in messages]

    small, large = results(work)[0]
    return small, (1 << 20) / (large - small)


def forecast(circuit: rl.Circuit, ranks: int, network: tuple[float, float]) -> float:
    """The speed-up of one run of the program."""
    alone, together = (fc.PartitionPass(0, n, *network).schedule(circuit.compilation).seconds for n in (1, ranks))
    return alone / together


def main(arguments: list[str]) -> None:
    cases = workloads()
    parser = argparse.ArgumentParser(prog="ranks", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    names = parser.parse_args(arguments).cases
    torch.set_num_threads(1)
    network = loopback()
    print(f"Loopback: {network[0] * 1e6:.0f} µs, {network[1] / 1e9:.1f} GB/s")
    for name in names:
        model, x = cases[name]
        circuit = rl.build(model, x[:1], calibration=torch.cat([x, torch.rand(32, *x.shape[1:])]))
        client, expected = circuit.new_client(), model(x).detach()
        given = circuit, client.evaluation_keys, client.encrypt(x)
        (alone,), pair = measure(*given, 1), measure(*given, 2)
        for measured in (alone, *pair):
            error = (client.decrypt(measured.result) - expected).abs().max() / expected.abs().max()
            assert error < 2e-3, f"{name} is off by {error:.2g}"
        seconds = max(rank.seconds for rank in pair)
        print(
            f"{name} ({circuit.config}): {alone.seconds * 1e3:.1f} ms alone, {seconds * 1e3:.1f} ms on two ranks, "
            f"{alone.seconds / seconds:.2f} times. A rank holds at most "
            f"{max(rank.weight_bytes for rank in pair) / alone.weight_bytes:.0%} of {alone.weight_bytes / 1e6:.0f} MB "
            f"of encoded weights, and {max(rank.keys for rank in pair)} of {alone.keys} keys."
        )
        if len(x) == 1:
            predicted = forecast(circuit, 2, network)
            error = predicted * seconds / alone.seconds - 1
            print(f"  forecast for two on loopback: {predicted:.2f} times, off by {error:+.0%}")
            for title, other in NETWORKS.items():
                print(
                    f"  forecast at {title}:",
                    ", ".join(f"{forecast(circuit, n, other):.1f} times on {n}" for n in (2, 8, 64)),
                )
