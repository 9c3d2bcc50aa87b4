"""Time, precision and key size of a bootstrap at N = 2^16, for each kind of input."""

import argparse
import math
import time
from functools import partial

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import ringloom as rl
from benchmarks.machine import cpu_name, peak_bytes
from benchmarks.timing import best_seconds


def inputs(slots: int) -> dict[str, np.ndarray]:
    real, imaginary = np.random.default_rng(0).uniform(-1, 1, (2, slots))
    return {
        "uniform": real,
        "constant": np.ones(slots),
        "±1": np.sign(real),
        "complex": real + 1j * imaginary,
        "eight values": real[:8],
    }


def measure(precision: int, scale_bits: int, max_depth: int | None) -> Table:
    config = rl.CkksConfig.for_bootstrapping(precision_bits=precision, scale_bits=scale_bits, max_depth=max_depth)
    secret, started = rl.SecretKey.generate(config), time.perf_counter()
    keys = secret.evaluation_keys(bootstrap=True)
    title = (
        f"{precision} bits, {config.max_depth} levels, Q·P of {config.modulus_bits} bits: "
        f"{keys.request.saved_bytes(config) / 1e9:.2f} GB of keys as saved, "
        f"made in {time.perf_counter() - started:.1f} s"
    )
    table = Table("Input", "First call (s)", "Warm (s)", "Mean bits", "Worst bits", title=title)
    engine = rl.CkksEngine(config, keys=keys)
    for name, values in inputs(config.slots).items():
        x, started = secret.encrypt(values, depth=config.max_depth), time.perf_counter()
        result = engine.bootstrap(x)
        first = time.perf_counter() - started
        error = secret.decrypt(result, complex=True).numpy()[: len(values)] - values
        parts = np.abs([error.real, error.imag] if np.iscomplexobj(values) else error.real)
        mean, worst = -math.log2(parts.mean()), -math.log2(parts.max())
        if mean < precision or result.levels_left != config.max_depth:
            raise SystemExit(f"The bootstrap of {name} kept {mean:.1f} bits and {result.levels_left} levels.")
        warm = best_seconds(partial(engine.bootstrap, x))
        table.add_row(name, f"{first:.2f}", f"{warm:.2f}", f"{mean:.1f}", f"{worst:.1f}")
    return table


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks bootstrap", description=__doc__)
    parser.add_argument("--precision", type=int, nargs="+", default=[16, 24], help="in bits")
    parser.add_argument("--scale-bits", type=int, default=40)
    parser.add_argument("--levels", type=int, help="how many to leave; as many as fit unless given")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    for precision in options.precision:
        Console().print(measure(precision, scale_bits=options.scale_bits, max_depth=options.levels))
    print(f"{cpu_name()}, {options.threads} thread(s), {peak_bytes() / 2**30:.1f} GiB at the peak.")
