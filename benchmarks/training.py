"""Logistic regression on encrypted MNIST batches: the mean time of 30 steps in a row, bootstraps included."""

import argparse
import time

import torch

from examples.train_mnist import BATCH, STEPS, TOLERANCE, build, load_batches, train


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks training", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args(arguments).threads
    torch.set_num_threads(threads)
    batches, _ = load_batches(STEPS + 4)
    started = time.perf_counter()
    circuit = build(batches[STEPS:])
    print(
        f"Built in {time.perf_counter() - started:.0f} s, with {circuit.report().key_bytes / 1e9:.1f} GB of keys",
        flush=True,
    )
    encrypted, clear, seconds = train(circuit, batches[:STEPS])
    error = (encrypted - clear).abs().max() / clear.abs().max()
    print(f"{seconds:.2f} s a step of {BATCH} images on {threads} threads, error {error:.1e} of the largest weight")
    if not error <= TOLERANCE:
        raise SystemExit(f"The error is over the tolerance of {TOLERANCE}")
