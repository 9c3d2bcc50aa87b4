"""Compiled functions against the same engine calls made eagerly, on one thread."""

import argparse
import time
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

import ringloom as rl
from benchmarks.contenders.workloads import SIZES
from benchmarks.peaks import bytes_per_second
from benchmarks.timing import best_seconds
from ringloom import compile as fc
from ringloom.ckks import operations
from ringloom.rns import Runner

PRODUCTS, SHIFTS = 32, range(1, 17)
Case = tuple[Callable[..., rl.Ciphertext], tuple[Any, ...], torch.Tensor]


def cases(engine: rl.CkksEngine, secret: rl.SecretKey) -> dict[str, Case]:
    """Each function with its arguments, and its values in the clear."""
    random = torch.Generator().manual_seed(0)
    v, w = torch.rand(2, PRODUCTS, engine.config.slots, dtype=torch.float64, generator=random) * 2 - 1
    xs, plaintexts = [*map(secret.encrypt, v)], [*map(engine.encode, w)]

    def products(xs: list[rl.Ciphertext], plaintexts: list[rl.Plaintext]) -> rl.Ciphertext:
        return reduce(engine.add, map(engine.multiply_plaintext, xs, plaintexts))

    def rotations(x: rl.Ciphertext, plaintexts: list[rl.Plaintext] = plaintexts) -> rl.Ciphertext:
        return reduce(engine.add, map(engine.multiply_plaintext, (engine.rotate(x, k) for k in SHIFTS), plaintexts))

    def rotated_sum(xs: list[rl.Ciphertext]) -> rl.Ciphertext:
        return reduce(engine.add, map(engine.rotate, xs, SHIFTS))

    def multiply(a: rl.Ciphertext, b: rl.Ciphertext) -> rl.Ciphertext:
        return engine.rescale(engine.relinearize(engine.multiply(a, b)))

    def powers(x: rl.Ciphertext) -> rl.Ciphertext:
        return reduce(lambda y, _: engine.add_plaintext(multiply(y, x), 0.25), range(5), x)

    def folding(x: rl.Ciphertext) -> rl.Ciphertext:
        return reduce(lambda y, k: engine.add(y, engine.rotate(y, k)), (1, 2, 4, 8), x)

    stencil = sum(v[0].roll(k) * p for k, p in zip(SHIFTS, w, strict=False))
    return {
        "32 ciphertext-plaintext products": (products, (xs, plaintexts), (v * w).sum(0)),
        "16 rotations times plaintexts": (rotations, (xs[0],), stencil),
        "the same, plaintexts as arguments": (rotations, (xs[0], plaintexts[:16]), stencil),
        "16 ciphertexts rotated and summed": (
            rotated_sum,
            (xs[:16],),
            sum(x.roll(k) for k, x in zip(SHIFTS, v, strict=False)),
        ),
        "4 rotate-and-add steps": (folding, (xs[0],), sum(v[0].roll(k) for k in range(16))),
        "multiply, relinearize, rescale": (multiply, (xs[0], xs[1]), v[0] * v[1]),
        "5 steps of Horner's rule": (powers, (xs[0],), reduce(lambda y, _: y * v[0] + 0.25, range(5), v[0])),
        "one rotation": (lambda x: engine.rotate(x, 1), (xs[0],), v[0].roll(1)),
    }


def call_overhead() -> tuple[float, float]:
    """A whole warm call on a ring so small that the arithmetic takes no time, and the launch of its kernel alone."""
    config = rl.CkksConfig(4, 1, security=None)
    secret = rl.SecretKey.generate(config)
    engine, a, b = rl.CkksEngine(config, keys=secret.evaluation_keys()), secret.encrypt([0.5]), secret.encrypt([2.0])
    compiled = fc.compile(lambda a, b: engine.add(a, b))
    assert abs(secret.decrypt(compiled(a, b))[0] - 2.5) < 1e-6
    launch = partial(Runner(config.ring).run, operations.add, a.residues, b.residues, a.residues.basis)
    return best_seconds(partial(compiled, a, b)), best_seconds(launch)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks fusion", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="M")
    torch.set_num_threads(1)
    config = rl.CkksConfig(*SIZES[parser.parse_args(arguments).size])
    secret = rl.SecretKey.generate(config)
    engine = rl.CkksEngine(config, keys=secret.evaluation_keys(rotations=list(SHIFTS)))
    print(f"{config}\n{'':36}{'eager ms':>10}{'compiled':>10}{'ratio':>8}{'first call':>12}")
    for name, (function, given, expected) in cases(engine, secret).items():
        calls = [partial(each, *given) for each in (function, fc.compile(function))]
        for call in calls:
            start = time.perf_counter()
            result = call()
            first = time.perf_counter() - start
            assert (secret.decrypt(result) - expected).abs().max() < 1e-4, name
        # The two take turns, so that a busy moment of the machine is not held against one of them.
        turns = [[best_seconds(call, seconds=0.2, runs=2) for call in calls] for _ in range(3)]
        eager, compiled = map(min, zip(*turns, strict=True))
        print(f"{name:36}{1e3 * eager:10.2f}{1e3 * compiled:10.2f}{eager / compiled:7.2f}x{1e3 * first:12.0f}")
        if name.startswith(f"{PRODUCTS} "):
            rate = sum(x.data.nbytes for x in (*given[0], *given[1], result)) / compiled
            peak = bytes_per_second()
            print(f"  it moves {rate / 1e9:.1f} GB/s, {rate / peak:.0%} of the {peak / 1e9:.1f} GB/s measured")
    whole, launch = call_overhead()
    print(
        f"A warm compiled call on a toy ring adds {1e6 * (whole - launch):.0f} µs to a launch of {1e6 * launch:.0f} µs."
    )
