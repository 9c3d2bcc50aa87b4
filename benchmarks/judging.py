"""What every benchmark of a pretrained model does: build it, simulate it on unseen inputs, and run it encrypted."""

import argparse
import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ringloom as rl
from benchmarks.loopback import results
from benchmarks.machine import peak_bytes
from ringloom.kernels.cpu.memory import pool

TOLERANCE = 2e-2


def options_of(
    parser: argparse.ArgumentParser, arguments: list[str], data: str, calibration: int
) -> argparse.Namespace | None:
    """Adds the common options, parses them and sets the threads. None without `--data`, whose help is `data`."""
    parser.add_argument("--data", type=Path, help=data)
    parser.add_argument("--calibrate", type=int, default=calibration, help="how many inputs to calibrate on")
    parser.add_argument("--simulate", type=int, help="how many others to simulate")
    parser.add_argument("--count", type=int, help="how many of those to run under encryption")
    parser.add_argument("--circuit", type=Path, help="a file to read the circuit from, or else to write it to")
    parser.add_argument("--memory", type=float, help="the server's, in bytes")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ranks", type=int, default=0, help="how many ranks of one thread repeat the last call")
    parser.add_argument("--guard", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(arguments)
    if options.data is None:
        print("Skipped: this needs --data, and downloads its model.")
        return None
    torch.set_num_threads(options.threads)
    return options


def judge(
    build: Callable[[], rl.Circuit],
    function: Callable[[Any], Tensor],
    inputs: Sequence[Any],
    options: argparse.Namespace,
    simulated: int,
    encrypted: int,
) -> None:
    """The options may ask for other numbers of `simulated` and `encrypted` inputs."""
    started = time.perf_counter()
    if options.circuit and options.circuit.exists():
        circuit = rl.load(options.circuit)
    else:
        circuit = build()
        print(f"Built in {time.perf_counter() - started:.0f} s and {peak_bytes() / 1e9:.1f} GB")
        if options.circuit:
            circuit.save(options.circuit)
    print(circuit.report(), flush=True)
    simulate(circuit, function, inputs[: simulated if options.simulate is None else options.simulate])
    run(circuit, function, inputs[: encrypted if options.count is None else options.count], options)
    print(f"Peak memory: {peak_bytes() / 1e9:.1f} GB")


def simulate(circuit: rl.Circuit, function: Callable[[Any], Tensor], inputs: Sequence[Any]) -> None:
    same, errors, allowed = 0, [], circuit.report().allowed[0]
    for x in inputs:
        try:
            got, expected = circuit.simulate(x), function(x)
        except (rl.DecryptionError, rl.InputError):
            continue
        same += int(got.argmax() == expected.argmax())
        errors.append((got - expected).abs().max().item() / allowed)
    if inputs:
        print(
            f"Simulated {len(inputs)}: {len(inputs) - len(errors)} flagged or refused, {same} with PyTorch's largest "
            f"result, and none off by more than {max(errors, default=0):.2f} times the allowed error",
            flush=True,
        )


def timed_call(server: rl.Server, request: Any) -> tuple[Any, str]:
    """The result, and in words how long the device took to finish it."""
    device, started = torch.device(server.device), time.perf_counter()
    result = server(request)
    torch.get_device_module(device).synchronize(device)
    place = f"{torch.get_num_threads()} threads" if device.type == "cpu" else torch.cuda.get_device_name(device)
    return result, f"{time.perf_counter() - started:.3f} s on {place}"


def run(
    circuit: rl.Circuit, function: Callable[[Any], Tensor], inputs: Sequence[Any], options: argparse.Namespace
) -> None:
    if not inputs:
        return
    started, client, allowed = time.perf_counter(), circuit.new_client(), circuit.report().allowed[0]
    server = circuit.server(client.evaluation_keys, options.device, memory=options.memory)
    print(f"Keys and server in {time.perf_counter() - started:.0f} s", flush=True)
    for number, x in enumerate(inputs):
        result, took = timed_call(server, request := client.encrypt(x))
        error = (client.decrypt(result) - function(x)).abs().max() / allowed
        print(f"Call {number}: {took}, {error:.2f} of the allowed error", flush=True)
        if not error <= 1:
            raise SystemExit("That misses the tolerance.")
    if options.ranks:
        del server
        alone = client.decrypt(result)
        for rank, (seconds, size, shared) in enumerate(on_ranks(circuit, client.evaluation_keys, request, options)):
            apart = (client.decrypt(shared) - alone).abs().max() / allowed
            print(f"Rank {rank}: {seconds:.1f} s and {size / 1e9:.1f} GB, {apart:.2f} of the allowed error apart")
            if not apart <= 1:
                raise SystemExit("The ranks give another result.")


def on_ranks(circuit: rl.Circuit, keys: rl.EvaluationKeys, request: Any, options: argparse.Namespace) -> list[Any]:
    def work(rank: int, group: Any) -> tuple[float, int, Any]:
        torch.set_num_threads(1)
        server, started = circuit.server(keys, group=group, memory=options.memory), time.perf_counter()
        result = server(request)
        return time.perf_counter() - started, peak_bytes(), result

    # The ranks are forked, and so start with all that this process holds.
    gc.collect()
    pool.release()
    return results(work, options.ranks, timeout=600)
