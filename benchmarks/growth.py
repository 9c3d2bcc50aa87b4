"""Measures how the time and memory of `build` grow with the size of a model, a table or an example."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ringloom as rl

SAMPLES = 16
TABLE_ROWS = 1_000
EXAMPLE_ROWS = 32
Build = Callable[[], rl.Circuit]


def _calibrated(function: Callable[[Tensor], Tensor], *shape: int) -> Build:
    samples = torch.rand(SAMPLES, *shape) * 2 - 1
    return partial(rl.build, function, samples[0], calibration=list(samples))


def terms(count: int) -> Build:
    shifts = torch.rand(count, 2).tolist()
    return _calibrated(lambda x: sum((x + a) * (x - b) for a, b in shifts), 16)


def layers(count: int) -> Build:
    """Residual layers, so that the signal neither dies nor explodes with depth."""
    blocks = [nn.Linear(16, 16).requires_grad_(False) for _ in range(count)]

    def network(x: Tensor) -> Tensor:
        for block in blocks:
            x = x + torch.tanh(block(x)) / count
        return x

    return _calibrated(network, 16)


def rows(count: int) -> Build:
    return _calibrated(lambda x: torch.stack([x[i] ** 2 * (i + 1) for i in range(count)]), count, 8)


def pixels(count: int) -> Build:
    side = round(count**0.5)
    first, second = (nn.Conv2d(channels, 4, 3, padding=1).requires_grad_(False) for channels in (3, 4))
    return _calibrated(lambda x: second(first(x) ** 2), 1, 3, side, side)


def columns(count: int) -> Build:
    import pandas as pd
    from sklearn.preprocessing import StandardScaler

    generator = np.random.default_rng(0)
    numbers = generator.normal(1, 1, (TABLE_ROWS, count)) * 10 ** generator.uniform(-1, 2, count)
    return _ridge_after(StandardScaler(), pd.DataFrame(numbers).add_prefix("column_"))


def categories(count: int) -> Build:
    """One column, in which each category occurs three times."""
    import pandas as pd
    from sklearn.preprocessing import OneHotEncoder

    codes = np.random.default_rng(0).permutation(3 * count) % count
    return _ridge_after(OneHotEncoder(), pd.DataFrame({"city": [f"city {code}" for code in codes]}))


def _ridge_after(step: object, frame: Any) -> Build:
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(step, Ridge()).fit(frame, np.random.default_rng(1).normal(size=len(frame)))
    return partial(rl.build, model.predict, frame[:EXAMPLE_ROWS], calibration=frame)


def batch(count: int) -> Build:
    """An example of so many rows."""
    return partial(rl.build, nn.Linear(30, 1), torch.rand(count, 30), ranges=(0, 1))


MODELS = {
    "terms": (terms, (100, 1_000)),
    "layers": (layers, (10, 100)),
    "rows": (rows, (300, 3_000)),
    "pixels": (pixels, (5_000, 50_000)),
    "columns": (columns, (30, 100, 300)),
    "categories": (categories, (300, 1_000, 3_000)),
    "batch": (batch, (500, 5_000, 15_000)),
}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(name: str, count: int) -> tuple[float, float, float]:
    """The CPU seconds of one build, the megabytes that it adds to the peak of the process, and that peak."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # The first build of a process pays for imports.
    rl.build(lambda x: torch.tanh(x @ torch.eye(2)), torch.zeros(2), ranges=(-1, 1))
    build = MODELS[name][0](count)
    start, before = time.process_time(), _peak_megabytes()
    build()
    return time.process_time() - start, _peak_megabytes() - before, _peak_megabytes()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks growth", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    names = parser.parse_args(arguments).models
    print(f"{'':12}{'count':>8}{'CPU s':>8}{'added MB':>10}{'peak MB':>10}{'count':>9}{'time':>8}{'memory':>8}")
    for name in names:
        first = None
        for count in MODELS[name][1]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, added, peak = process.submit(measure, name, count).result()
            figures = count, seconds, max(added, 1)
            first = first or figures
            ratios = "".join(f"{now / then:7.1f}×" for now, then in zip(figures, first, strict=True))
            print(f"{name:12}{count:8}{seconds:8.2f}{added:10.0f}{peak:10.0f} {ratios}", flush=True)
