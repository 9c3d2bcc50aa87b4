"""The MNIST networks of examples/mnist.py, one image at a time and in a batch, beside their reports' estimates."""

import argparse
import time

import torch
from rich.console import Console
from rich.table import Table

import ringloom as rl
from benchmarks.timing import best_seconds
from examples.mnist import HELD_OUT, MODELS, load_digits, train

TOLERANCES = {"cnn": 1e-3, "mlp": 1e-2, "lenet": 1e-2}
COLUMNS = ("Model", "Batch", "Ring", "Build", "Server", "Estimate", "Client", "Keys", "Error")


def measure(name: str, model: torch.nn.Module, images: torch.Tensor, batch: int, guard: bool) -> list[str]:
    calibration, inputs = images[-2000:], images[:batch]
    started = time.perf_counter()
    circuit = rl.build(model, images[-batch:], calibration=calibration, tolerance=TOLERANCES[name], guard=guard)
    build_seconds = time.perf_counter() - started
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    request, results = client.encrypt(inputs), []
    server_seconds = best_seconds(lambda: results.append(server(request)))
    client_seconds = best_seconds(lambda: (client.encrypt(inputs), client.decrypt(results[0])), 0.3)

    error = max((client.decrypt(result) - model(inputs)).abs().max() for result in results)
    error /= model(calibration).abs().max()
    if not error <= TOLERANCES[name]:
        raise SystemExit(f"{name}: an error of {error:.1e} misses the tolerance {TOLERANCES[name]}")
    report = circuit.report()
    times = (build_seconds, server_seconds, report.seconds, client_seconds)
    cells = (name, str(batch), f"2^{circuit.config.log_n}", *(f"{seconds:.3g} s" for seconds in times))
    return [*cells, f"{report.key_bytes / 1e6:.0f} MB", f"{error:.1e}"]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks mnist", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="all of them unless given")
    parser.add_argument("--batch", type=int, action="append", help="1 and, for the MLP, 100 unless given")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--guard", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    images, labels = load_digits()
    table = Table(*COLUMNS, box=None, caption="The error is a share of the largest logit.")
    for name in options.model or MODELS:
        model = train(name, images[HELD_OUT:], labels[HELD_OUT:])
        for batch in options.batch or ([1, 100] if name == "mlp" else [1]):
            table.add_row(*measure(name, model, images, batch, options.guard))
    Console().print(table)
