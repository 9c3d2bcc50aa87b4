"""What `ringloom serve` adds to a call of the demo's CNN, two clients against one, and the client's start and size."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ringloom as rl
from benchmarks.service_process import serving

ROOT = Path(__file__).parents[1]
_FIRST_CIPHERTEXT = """
import sys, numpy, ringloom
ringloom.load(sys.argv[1]).encrypt(numpy.load(sys.argv[2])).to_bytes()
assert "torch" not in sys.modules
sys.path.insert(0, sys.argv[3])
from benchmarks.machine import peak_bytes
print(peak_bytes())
"""


def size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def _build(folder: Path) -> "rl.Circuit":
    import torch

    from examples.mnist import cnn

    torch.manual_seed(0)
    model, images = cnn().eval().requires_grad_(False), torch.rand(2000, 1, 28, 28)
    circuit = rl.build(model, images[:1], calibration=images)
    circuit.save(folder / "circuit")
    np.save(folder / "x.npy", images[:1].numpy())
    np.save(folder / "y.npy", model(images[:1]).numpy())
    torch.set_num_threads(1)
    return circuit


def _timed(call: Callable[[np.ndarray], np.ndarray], folder: Path, allowed: float) -> Callable[[], float]:
    x, expected = np.load(folder / "x.npy"), np.load(folder / "y.npy")

    def seconds() -> float:
        started = time.perf_counter()
        answer = call(x)
        elapsed = time.perf_counter() - started
        if not np.abs(answer - expected).max() <= allowed:
            raise SystemExit("An answer misses the tolerance")
        return elapsed

    seconds()
    return seconds


def _calls_per_second(url: str, folder: Path, name: int, allowed: float, start: float, seconds: float) -> float:
    """In a client's own process, which has no PyTorch. All clients begin at the time `start`."""
    from ringloom.support import threads

    threads.allow(1)
    with rl.connect(url, folder / f"secret{name}") as model:
        call, count = _timed(model, folder, allowed), 0
        time.sleep(max(start - time.time(), 0))
        started = time.perf_counter()
        while time.perf_counter() < started + seconds:
            call()
            count += 1
        return count / (time.perf_counter() - started)


def _calls(circuit: "rl.Circuit", folder: Path, seconds: float) -> None:
    allowed = circuit.summary.allowed[0]
    with serving(folder / "circuit", folder / "state", "--threads", 1, "--workers", 2) as service:
        with rl.connect(service.url, folder / "secret0") as model:
            client = model.client
            server = circuit.server(client.evaluation_keys)
            local = _timed(lambda x: client.decrypt(server(client.encrypt(x)), numpy=True), folder, allowed)
            remote = _timed(model, folder, allowed)
            alone, served = (
                1000 * statistics.median(each) for each in zip(*((local(), remote()) for _ in range(200)), strict=True)
            )
        print(f"Median call: {alone:.1f} ms in one process, {served:.1f} ms served; it adds {served - alone:.1f} ms")
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

            def rate(clients: int, seconds: float) -> float:
                start = time.time() + 1
                jobs = [(service.url, folder, name, allowed, start, seconds) for name in range(clients)]
                return sum(pool.map(_calls_per_second, *zip(*jobs, strict=True)))

            rate(2, 1)
            one, two = (
                max(each) for each in zip(*((rate(1, seconds), rate(2, seconds)) for _ in range(3)), strict=True)
            )
        print(f"Calls a second: {one:.1f} for one client, {two:.1f} for two; {two / one:.2f} times as many")


def _start(python: str, folder: Path, environment: dict[str, str]) -> None:
    command, runs = [python, "-c", _FIRST_CIPHERTEXT, folder / "secret0", folder / "x.npy", ROOT], []
    for _ in range(7):
        started = time.perf_counter()
        peak = int(subprocess.check_output(command, cwd=folder, env=environment))
        runs.append((time.perf_counter() - started, peak))
    seconds, peak = min(runs)
    print(f"From a new process to its first ciphertext, with a warm kernel cache: {seconds:.2f} s, {peak / 1e6:.0f} MB")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks service", description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of each count of calls")
    parser.add_argument("--install", action="store_true", help="install ringloom-client afresh, and start that")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        folder, python, environment = Path(directory), sys.executable, dict(os.environ)
        _calls(_build(folder), folder, options.seconds)
        if options.install:
            python = str(folder / "venv" / "bin" / "python")
            environment.pop("PYTHONPATH", None)
            subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
            empty = size(folder / "venv")
            subprocess.run(
                [python, "-m", "pip", "install", "-q", ROOT / "packages/client"], check=True, env=environment
            )
            print(
                f"ringloom-client adds {(size(folder / 'venv') - empty) / 1e6:.0f} MB to an empty {empty / 1e6:.0f} MB"
            )
        _start(python, folder, environment)
