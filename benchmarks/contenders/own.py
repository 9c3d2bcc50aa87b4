"""ringloom, through its public interface and at 128-bit security."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import ringloom as rl
from benchmarks.contenders import workloads
from benchmarks.contenders.workloads import BOOTSTRAP_LOG_N, SCALE_BITS, Cnn, Figures
from benchmarks.timing import best_seconds
from ringloom import compile as fc
from ringloom.storage import contents_of


def operation_actions(
    log_n: int, depth: int, compiled: bool = True
) -> tuple[np.ndarray, Callable[[rl.Ciphertext], torch.Tensor], dict[str, Callable[[], rl.Ciphertext]]]:
    """The arguments of `workloads.time_operations`. A product is one compiled function, or separate engine calls."""
    config, values = rl.CkksConfig(log_n=log_n, max_depth=depth, scale_bits=SCALE_BITS), workloads.message(log_n)
    secret, message = rl.SecretKey.generate(config), torch.from_numpy(values)
    engine = rl.CkksEngine(config, keys=secret.evaluation_keys(rotations=[-1]))
    x, encoded = secret.encrypt(message), engine.encode(message)

    def square(x: rl.Ciphertext) -> rl.Ciphertext:
        return engine.rescale(engine.relinearize(engine.multiply(x, x)))

    def weigh(x: rl.Ciphertext) -> rl.Ciphertext:
        return engine.rescale(engine.multiply_plaintext(x, encoded))

    multiply, multiply_plaintext = map(fc.compile, (square, weigh)) if compiled else (square, weigh)
    actions = {
        workloads.MULTIPLY: lambda: multiply(x),
        workloads.ROTATE: lambda: engine.rotate(x, -1),
        workloads.MULTIPLY_PLAINTEXT: lambda: multiply_plaintext(x),
        workloads.ENCRYPT: lambda: secret.encrypt(message),
    }
    return values, secret.decrypt, actions


def operations(log_n: int, depth: int) -> Figures:
    figures = workloads.time_operations(*operation_actions(log_n, depth))
    values, decrypt, actions = operation_actions(log_n, depth, compiled=False)
    products = {name: actions[name] for name in (workloads.MULTIPLY, workloads.MULTIPLY_PLAINTEXT)}
    for name, figure in workloads.time_operations(values, decrypt, products).items():
        figures[name]["eager_ms"] = figure["seconds"] * 1e3
    return figures


def bootstrap() -> Figures:
    return {"bootstrap": timed_bootstrap(precision_bits=16), "precise bootstrap": timed_bootstrap(precision_bits=24)}


def timed_bootstrap(precision_bits: int) -> dict[str, float]:
    config = rl.CkksConfig.for_bootstrapping(log_n=BOOTSTRAP_LOG_N, precision_bits=precision_bits)
    secret, values = rl.SecretKey.generate(config), workloads.message(BOOTSTRAP_LOG_N)
    keys = secret.evaluation_keys(bootstrap=True)
    engine = rl.CkksEngine(config, keys=keys)
    spent = engine.drop_to(secret.encrypt(torch.from_numpy(values)), config.max_depth)
    # The first call encodes the transforms, which the peers do in their set-up.
    fresh = engine.bootstrap(spent)
    seconds = best_seconds(lambda: engine.bootstrap(spent), runs=2)
    figure = workloads.bootstrap_figure(seconds, values, secret.decrypt(fresh), fresh.levels_left)
    # The engine sees that the values are real, and saves work that the peers do. This is the time without that saving.
    general = partial(engine.bootstrap, spent, real=False)
    result = secret.decrypt(general())
    in_full = workloads.bootstrap_figure(best_seconds(general, runs=2), values, result, fresh.levels_left)
    return {**figure, "s_if_complex": in_full["seconds"], "GB_of_keys": contents_of(keys).size / 1e9}


def cnn() -> Figures:
    model = Cnn.seeded()
    weights, biases = ([torch.from_numpy(array).float() for array in arrays] for arrays in model[:2])
    images = torch.from_numpy(model.images).float()

    def classify(x: torch.Tensor) -> torch.Tensor:
        x = functional.conv2d(x, weights[0], biases[0], stride=3).flatten(1)
        return functional.linear(functional.linear(x * x, weights[1], biases[1]) ** 2, weights[2], biases[2])

    circuit = rl.build(classify, images[:1], calibration=images)
    client = circuit.new_client()
    server, image = circuit.server(client.evaluation_keys), client.encrypt(images[:1])
    logits = client.decrypt(server(image)).numpy()
    return model.figure(best_seconds(lambda: server(image)), logits, contents_of(client.evaluation_keys).size, 1e-3)
