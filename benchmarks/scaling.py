"""What ten times the batch, or ten times the rows, costs a server in time and memory."""

import argparse

import torch
from torch import Tensor

import ringloom as rl
from benchmarks.serving import Served, serve
from examples import mnist


def batch(size: int, planned: int) -> Served:
    images, labels = mnist.load_digits()
    model = mnist.train("cnn", images, labels)
    return serve(rl.build(model, images[:planned], calibration=images), model, images[:size])


def rows(count: int) -> Served:
    def moments(table: Tensor) -> Tensor:
        return torch.stack([table.mean(0), table.var(0)])

    table = torch.rand(count, 2, dtype=torch.float64)
    return serve(rl.build(moments, table, ranges=(0, 1)), moments, table)


CASES = {
    "10 and 100 images, built for one": (lambda size: batch(size, 1), 10),
    "100 and 1,000 images, built for all": (lambda size: batch(size, size), 100),
    "mean and variance of 10^5 and 10^6 rows": (rows, 100_000),
}


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(prog="python -m benchmarks scaling", description=__doc__).parse_args(arguments)
    for title, (case, size) in CASES.items():
        small, large = case(size), case(10 * size)
        print(
            f"{title}: {small.seconds:.3g} s to {large.seconds:.3g} s ({large.seconds / small.seconds:.1f}×), "
            f"{small.memory / 1e6:.0f} MB to {large.memory / 1e6:.0f} MB ({large.memory / small.memory:.1f}×)"
        )
