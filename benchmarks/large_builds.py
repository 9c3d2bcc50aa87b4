"""Times `build` on a large dense layer, a product of encrypted matrices and one layer of BERT-base."""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import ringloom as rl

SAMPLES = 16
CASES = {
    "dense": lambda: (nn.Linear(768, 3072, bias=False).eval(), [(128, 768)], 1e-3),
    "product": lambda: (lambda x, y: x @ y, [(12, 128, 64), (12, 64, 128)], 1e-3),
    "bert": lambda: (
        nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True).eval(),
        [(1, 128, 768)],
        2e-2,
    ),
}


def measure(name: str, threads: int) -> tuple[float, float, float]:
    """Seconds on the clock and on the CPU, and the peak memory of the process in GB."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    function, shapes, tolerance = CASES[name]()
    samples = [tuple(torch.randn(shape) for shape in shapes) for _ in range(SAMPLES)]
    start, used = time.perf_counter(), time.process_time()
    rl.build(function, samples[0], calibration=samples, tolerance=tolerance)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, time.process_time() - used, peak / 2**30


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks large_builds", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args(arguments)
    print(f"{'build':10}{'seconds':>10}{'on CPU':>10}{'peak GB':>10}   ({SAMPLES} samples, {options.threads} threads)")
    for name in options.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure, name, options.threads).result()
        print(f"{name:10}" + "".join(f"{figure:10.1f}" for figure in figures), flush=True)
