"""The report's estimates over the measured time, memory, key size and error, each server in a process of its own."""

import argparse
from collections.abc import Callable

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import ringloom as rl
from benchmarks.serving import serve
from examples import mnist

Case = tuple[Callable[[Tensor], Tensor], Tensor, float]
"""A function, its calibration inputs, and its tolerance."""


def _network(name: str, batch: int, tolerance: float) -> Case:
    images, labels = mnist.load_digits()
    return mnist.train(name, images, labels), images[: max(1000, 10 * batch)].unflatten(0, (-1, batch)), tolerance


def _logistic_map(x: Tensor) -> Tensor:
    return rl.repeat(60, lambda x: 2 * x * (1 - x), x)


CASES: dict[str, Callable[[], Case]] = {
    "cnn": lambda: _network("cnn", 1, 1e-3),
    "mlp": lambda: _network("mlp", 1, 1e-2),
    "mlp-100": lambda: _network("mlp", 100, 1e-2),
    "lenet": lambda: _network("lenet", 1, 1e-2),
    "linear": lambda: (nn.Linear(1024, 1024).requires_grad_(False), torch.rand(16, 1, 1024), 1e-3),
    "column": lambda: (lambda x: x * x - x.mean(), torch.rand(8, 200_000), 1e-4),
    "loop": lambda: (_logistic_map, 0.3 + 0.4 * torch.rand(16, 1000), 1e-3),
}


def measure(name: str) -> list[str]:
    torch.manual_seed(0)
    function, samples, tolerance = CASES[name]()
    circuit = rl.build(function, samples[0], calibration=samples, tolerance=tolerance)
    report, (seconds, memory, key_bytes, error) = circuit.report(), serve(circuit, function, samples[0])
    return [
        name,
        f"2^{circuit.config.log_n}",
        f"{seconds:.3g} s ({report.seconds / seconds:.2f})",
        f"{memory / 1e6:.0f} MB ({report.memory_bytes / memory:.2f})",
        f"{key_bytes / 1e6:.1f} MB ({report.key_bytes / key_bytes:.3f})",
        f"{error:.1e} ({report.errors[0] / error:.1f})",
    ]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks estimates", description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="all of them unless given")
    caption = "Measured on one thread; in brackets, the report's figure over the measured one."
    table = Table("Case", "Ring", "Time", "Memory", "Keys", "Error", box=None, caption=caption)
    for name in parser.parse_args(arguments).case or CASES:
        table.add_row(*measure(name))
    Console(width=120).print(table)
