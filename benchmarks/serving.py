"""Runs a circuit's server in a process of its own, where its time and memory can be told from the build's."""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import ringloom as rl
from benchmarks.machine import peak_bytes
from benchmarks.timing import best_seconds


class Served(NamedTuple):
    seconds: float
    memory: int
    key_bytes: int
    error: float


def _serve(folder: Path) -> tuple[float, int]:
    """The seconds of a warm call, and what the process has grown by since it imported the server."""
    torch.set_num_threads(1)
    _ = rl.Circuit, rl.load
    before = peak_bytes()
    server, request = rl.load(folder / "circuit").server(rl.load(folder / "keys")), rl.load(folder / "input")
    server(request).save(folder / "result")
    return best_seconds(lambda: server(request), runs=2), peak_bytes() - before


def serve(circuit: rl.Circuit, function: Callable[[Tensor], Tensor], x: Tensor) -> Served:
    """Measures a call on x, and holds its result to the function's."""
    client, allowed = circuit.new_client(), circuit.report().allowed[0]
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        for part, value in {"circuit": circuit, "keys": client.evaluation_keys, "input": client.encrypt(x)}.items():
            value.save(folder / part)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, memory = pool.submit(_serve, folder).result()
        key_bytes = (folder / "keys").stat().st_size
        error = (client.decrypt(rl.load(folder / "result")) - function(x)).abs().max().item()
    if not error <= allowed:
        raise SystemExit(f"An error of {error:.1e} misses the tolerance of {allowed:.1e}")
    return Served(seconds, memory, key_bytes, error)
