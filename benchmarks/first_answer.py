"""The demo's model from `import ringloom` to its first decrypted answer, with a cold and a warm kernel cache."""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

STEPS = ("import", "build", "keys", "first call")


def _answer() -> list[float]:
    """The seconds of each step, in a process that has imported neither PyTorch nor ringloom."""
    marks = [time.perf_counter()]
    import torch
    from torch import nn

    import ringloom as rl

    class Square(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x * x

    marks.append(time.perf_counter())
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 7, stride=3), Square(), nn.Flatten(), nn.Linear(256, 64), Square(), nn.Linear(64, 10)
    model, images = nn.Sequential(*layers).eval(), torch.rand(2000, 1, 28, 28)
    circuit = rl.build(model, images[:1], calibration=images)
    marks.append(time.perf_counter())
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    marks.append(time.perf_counter())
    answer = client.decrypt(server(client.encrypt(images[:1])))
    marks.append(time.perf_counter())
    if not (answer - model(images[:1])).abs().max() <= circuit.report().allowed[0]:
        raise SystemExit("The answer misses the tolerance")
    return [end - start for start, end in pairwise(marks)]


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(prog="python -m benchmarks first_answer", description=__doc__).parse_args(arguments)
    with tempfile.TemporaryDirectory() as os.environ["RINGLOOM_CACHE"]:
        for cache in ("cold", "warm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds = pool.submit(_answer).result()
            steps = ", ".join(f"{step} {each:.1f}" for step, each in zip(STEPS, seconds, strict=True))
            print(f"{cache}: {sum(seconds):.1f} s ({steps})")
