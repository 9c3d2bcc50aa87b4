"""Two threads against one. They take turns in one process, so that a busy moment of the machine falls on both."""

import argparse
from collections.abc import Callable

import torch

import ringloom as rl
from benchmarks.contenders import own, workloads
from benchmarks.timing import best_seconds

_TURNS = 5


def compare(title: str, action: Callable[[], rl.Ciphertext]) -> None:
    def timed(threads: int) -> float:
        torch.set_num_threads(threads)
        workloads.require(float((action().data != expected).any()), 0, f"{title} on {threads} threads")
        return best_seconds(action, seconds=0.5, runs=1)

    expected = action().data
    one, two = map(min, zip(*((timed(1), timed(2)) for _ in range(_TURNS)), strict=True))
    print(f"{title}: {one * 1e3:.0f} ms on one thread, {two * 1e3:.0f} ms on two, {one / two:.2f} times")


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(prog="python -m benchmarks two_threads", description=__doc__).parse_args(arguments)
    compare("multiply at L", own.operation_actions(*workloads.SIZES["L"])[2][workloads.MULTIPLY])
    config = rl.CkksConfig.for_bootstrapping()
    secret = rl.SecretKey.generate(config)
    engine = rl.CkksEngine(config, keys=secret.evaluation_keys(bootstrap=True))
    spent = secret.encrypt(workloads.message(config.log_n), depth=config.max_depth)
    compare("bootstrap", lambda: engine.bootstrap(spent))
