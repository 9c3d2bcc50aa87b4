"""Measures how the time and memory of `build` grow with the terms, layers, stacked rows and pixels of a model."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor, nn

import ringloom as rl

SAMPLES = 16
Model = tuple[Callable[[Tensor], Tensor], tuple[int, ...]]
"""A function and the shape of its input."""


def terms(count: int) -> Model:
    shifts = torch.rand(count, 2).tolist()
    return lambda x: sum((x + a) * (x - b) for a, b in shifts), (16,)


def layers(count: int) -> Model:
    """Residual layers, so that the signal neither dies nor explodes with depth."""
    blocks = [nn.Linear(16, 16).requires_grad_(False) for _ in range(count)]

    def network(x: Tensor) -> Tensor:
        for block in blocks:
            x = x + torch.tanh(block(x)) / count
        return x

    return network, (16,)


def rows(count: int) -> Model:
    return lambda x: torch.stack([x[i] ** 2 * (i + 1) for i in range(count)]), (count, 8)


def pixels(count: int) -> Model:
    side = round(count**0.5)
    first, second = (nn.Conv2d(channels, 4, 3, padding=1).requires_grad_(False) for channels in (3, 4))
    return lambda x: second(first(x) ** 2), (1, 3, side, side)


MODELS = {"terms": (terms, 100), "layers": (layers, 10), "rows": (rows, 30), "pixels": (pixels, 5_000)}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(name: str, count: int) -> tuple[float, float]:
    """The CPU seconds of one build, and the megabytes that it adds to the peak of the process."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # The first build of a process pays for imports.
    rl.build(lambda x: torch.tanh(x @ torch.eye(2)), torch.zeros(2), ranges=(-1, 1))
    function, shape = MODELS[name][0](count)
    samples = torch.rand(SAMPLES, *shape) * 2 - 1
    start, before = time.process_time(), _peak_megabytes()
    rl.build(function, samples[0], calibration=list(samples))
    return time.process_time() - start, _peak_megabytes() - before


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks growth", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    print(f"{'':8}{'count':>8}{'CPU s':>8}{'MB':>8}{'10× count':>12}{'CPU s':>8}{'MB':>8}{'time':>8}{'memory':>8}")
    for name in parser.parse_args(arguments).models:
        count = MODELS[name][1]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            (seconds, memory), (more_seconds, more_memory) = pool.map(measure, [name] * 2, [count, 10 * count])
        print(
            f"{name:8}{count:8}{seconds:8.2f}{memory:8.0f}{10 * count:12}{more_seconds:8.2f}{more_memory:8.0f}"
            f"{more_seconds / seconds:7.1f}×{more_memory / max(memory, 1):7.1f}×",
            flush=True,
        )
