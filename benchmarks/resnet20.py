"""ResNet-20 on CIFAR-10: build time, simulated labels, time per encrypted image and peak memory."""

import argparse
import time

import torch

import ringloom as rl
from benchmarks.judging import timed_call
from benchmarks.machine import peak_bytes
from benchmarks.timing import interrupt_delay
from examples.resnet20 import TOLERANCE, add_options, build, load


def classify(circuit: rl.Circuit, images: torch.Tensor, clear: torch.Tensor, allowed: float, device: str) -> None:
    started = time.perf_counter()
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys, device)
    print(f"Keys and server in {time.perf_counter() - started:.0f} s", flush=True)
    for number, image in enumerate(images.split(1)):
        result, took = timed_call(server, client.encrypt(image))
        error = (client.decrypt(result) - clear[number]).abs().max()
        print(f"Image {number}: {took}, error {error:.3f}", flush=True)
        if not error <= allowed:
            raise SystemExit(f"The error is over the tolerance of {allowed:.3f}")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks resnet20", description=__doc__)
    add_options(parser)
    parser.add_argument("--simulate", type=int, default=50, help="how many images to simulate")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--guard", action=argparse.BooleanOptionalAction, default=True)
    parser.set_defaults(count=3)
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    model, images, _ = load(options)
    clear = model(images)
    allowed = TOLERANCE * clear[len(images) // 2 :].abs().max()

    started = time.perf_counter()
    circuit = build(model, images, options.guard)
    report = circuit.report()
    print(
        f"Built in {time.perf_counter() - started:.0f} s: {report.bootstraps} bootstraps, "
        f"{report.rotations} rotations, {report.key_bytes / 1e9:.1f} GB of keys",
        flush=True,
    )
    if options.simulate:
        simulated = torch.cat([circuit.simulate(x, invalid="nan") for x in images[: options.simulate].split(1)])
        same = (simulated.argmax(1) == clear[: len(simulated)].argmax(1)).sum()
        error = (simulated - clear[: len(simulated)]).abs().max()
        print(f"Simulated: PyTorch's label on {same} of {len(simulated)}, largest error {error:.3f}", flush=True)
    if options.count:
        with interrupt_delay():
            classify(circuit, images[: options.count], clear, allowed, options.device)
    print(f"Peak memory: {peak_bytes() / 1e9:.1f} GB")
