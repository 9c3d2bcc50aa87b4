"""The mean of a million parameters from three parties, from encryption to decryption, all on one thread."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

import ringloom as rl
from examples.federated_averaging import mean


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks parties", description=__doc__)
    parser.add_argument("--parameters", type=int, default=1_000_000)
    parser.add_argument("--parties", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    times: dict[str, float] = {}

    def timed(name: str, action: Callable[..., Any], *given: object, **named: object) -> Any:
        started = time.perf_counter()
        value = action(*given, **named)
        times[name] = times.get(name, 0.0) + time.perf_counter() - started
        return value

    def show(title: str, end: str) -> None:
        steps = ", ".join(f"{name} {seconds:.2f}" for name, seconds in times.items())
        print(f"{title}: {sum(times.values()):.2f} s ({steps}); {end}", flush=True)
        times.clear()

    example = tuple(torch.zeros(options.parties, options.parameters))
    circuit = timed("build", rl.build, mean, example, ranges=(-1, 1), parties=options.parties)
    parties = [circuit.interface.new_party(index, group="benchmark") for index in range(options.parties)]
    commitments = [timed("keys", party.commitment) for party in parties]
    first = [timed("keys", party.first_message, commitments) for party in parties]
    group = timed("keys", rl.Group, first, [timed("keys", party.second_message, first) for party in parties])
    server = timed("server", circuit.server, group.evaluation_keys)
    show("Setup", str(circuit.config))

    for number in range(1, options.rounds + 1):
        updates = 2 * torch.rand(options.parties, options.parameters) - 1
        inputs = [timed("encrypt", group.encrypt, x, input=index) for index, x in enumerate(updates)]
        result = timed("run", server, *inputs)
        shares = [timed("shares", party.decryption_share, result) for party in parties]
        error = (timed("decrypt", group.decrypt, result, shares) - updates.mean(0)).abs().max().item()
        if not error <= circuit.report().allowed[0]:
            raise SystemExit(f"The error of {error:.2g} is over the tolerance")
        show(f"Round {number}", f"error {error:.1e}")
    sent = {"an update": inputs[0], "the result": result, "a share": shares[0]}
    print("Files:", ", ".join(f"{name} {len(each.to_bytes()) / 1e6:.1f} MB" for name, each in sent.items()))
