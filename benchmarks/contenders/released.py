"""Workloads that use only what the last release offers, so that it and this tree can run the same code."""

import argparse
import inspect
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ringloom as rl
from benchmarks.contenders import own, workloads
from benchmarks.contenders.workloads import SCALE_BITS, SIZES, Figures
from benchmarks.machine import peak_bytes
from benchmarks.timing import best_seconds
from examples import resnet20

DATA = "RINGLOOM_BENCHMARK_DATA"


def operations(log_n: int, depth: int) -> Figures:
    values, decrypt, actions = own.operation_actions(log_n, depth)
    wanted = {name: actions[name] for name in (workloads.MULTIPLY, workloads.ROTATE)}
    return workloads.time_operations(values, decrypt, wanted)


def hoisting() -> Figures:
    config, values, shifts = rl.CkksConfig(*SIZES["L"], SCALE_BITS), workloads.message(16), range(1, 17)
    secret = rl.SecretKey.generate(config)
    engine, x = rl.CkksEngine(config, keys=secret.evaluation_keys(rotations=shifts)), secret.encrypt(values)
    error = np.abs(secret.decrypt(engine.rotate_many(x, shifts)[-1]).numpy() - np.roll(values, 16)).max()
    workloads.require(error, 1e-3, "A hoisted rotation")
    return {
        "16 hoisted rotations": {"seconds": best_seconds(lambda: engine.rotate_many(x, shifts))},
        "encoding, 4 limbs": {"seconds": best_seconds(lambda: engine.encode(values, depth=config.max_depth - 2))},
    }


def bootstrap() -> Figures:
    figure = own.timed_bootstrap(16)
    return {"real": {"seconds": figure["seconds"]}, "complex": {"seconds": figure["s_if_complex"]}}


def precise() -> Figures:
    """A bootstrap that leaves 11 levels of 50 bits, and 21 bits on average. Each tree takes its own best primes."""
    if "upper_bits" in inspect.signature(rl.CkksConfig).parameters:
        from ringloom.compile.planning.chains import Shape

        config = Shape(16, 13, 50, 51, own_levels=3).config(128)
        options = {"depth": 2, "ratio": 6.5, "correction": "cubic"}
    else:
        config, options = rl.CkksConfig.for_bootstrapping(precision_bits=19, scale_bits=50, max_depth=11), {}
    secret, values = rl.SecretKey.generate(config), np.random.default_rng(0).uniform(-1, 1, config.slots)
    keys = secret.evaluation_keys(bootstrap=True)
    action = partial(
        rl.CkksEngine(config, keys=keys).bootstrap, secret.encrypt(values, depth=config.max_depth), **options
    )
    result = action()
    error = np.abs(secret.decrypt(result).numpy() - values).mean()
    workloads.require(error, 2.0**-21, "A bootstrap")
    kept = {"mean_bits": -np.log2(error), "levels": result.levels_left}
    return {"real": {"seconds": best_seconds(action), **kept, "GB_of_keys": keys.request.saved_bytes(config) / 1e9}}


def _calls(circuit: rl.Circuit, x: torch.Tensor, expected: torch.Tensor, built: float) -> Figures:
    client, times = circuit.new_client(), []
    server, request = circuit.server(client.evaluation_keys), client.encrypt(x)
    for _ in range(4):
        started = time.perf_counter()
        result = server(request)
        times.append(time.perf_counter() - started)
    workloads.require((client.decrypt(result) - expected).abs().max(), circuit.report().allowed[0], "The result")
    warm = {"seconds": min(times[1:]), "GB": peak_bytes() / 1e9, "GB_of_keys": circuit.report().key_bytes / 1e9}
    return {"build": {"seconds": built}, "first call": {"seconds": times[0]}, "warm call": warm}


def batch() -> Figures:
    torch.manual_seed(0)
    first, second = (nn.Linear(*sizes).requires_grad_(False) for sizes in ((484, 128), (128, 10)))
    x, calibration = torch.rand(2, 10_000, 484)

    def model(x: torch.Tensor) -> torch.Tensor:
        return second(first(x) ** 2)

    started = time.perf_counter()
    circuit = rl.build(model, x, calibration=calibration)
    return _calls(circuit, x, model(x), time.perf_counter() - started)


def _resnet(activation: str, count: int = 1) -> Figures:
    data = Path(os.environ[DATA])
    paths = {"weights": data / f"resnet20_{activation}.safetensors", "images": data / "cifar10_test_100.csv"}
    model, images, _ = resnet20.load(argparse.Namespace(activation=activation, **paths))
    started = time.perf_counter()
    circuit = rl.build(model, images[:count], calibration=images[50:], tolerance=resnet20.TOLERANCE)
    return _calls(circuit, images[:count], model(images[:count]), time.perf_counter() - started)


def silu() -> Figures:
    return _resnet("silu")


def relu() -> Figures:
    return _resnet("relu")


def eight() -> Figures:
    return _resnet("silu", 8)
