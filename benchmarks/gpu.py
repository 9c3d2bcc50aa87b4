"""The NTT, a product, a rotation and a bootstrap on a GPU, with the share of its memory bandwidth that each reaches."""

import argparse
from collections.abc import Callable

import torch

import ringloom as rl
from benchmarks.contenders import workloads
from benchmarks.roofline import work_of
from benchmarks.timing import best_seconds
from ringloom import compile as fc
from ringloom.kernels import open_device
from ringloom.support.errors import DeviceError

_CALLS = 20  # between two synchronisations, so that the host's launches overlap the GPU's work
_Case = tuple[Callable[[rl.CkksEngine, rl.Ciphertext], rl.Ciphertext], torch.Tensor]


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    def calls() -> None:
        for _ in range(_CALLS):
            action()
        torch.get_device_module(device).synchronize()

    return best_seconds(calls) / _CALLS


def bytes_per_second(device: torch.device) -> float:
    """Read and written by a copy far larger than any cache."""
    source = torch.randint(1 << 50, (1 << 26,), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device)


def operations(values: torch.Tensor) -> dict[str, _Case]:
    return {
        "inverse NTT of a ciphertext": (lambda engine, x: engine.from_ntt(x), values),
        "NTT of a ciphertext": (lambda engine, x: engine.to_ntt(x), values),
        workloads.MULTIPLY: (lambda engine, x: engine.rescale(engine.relinearize(engine.multiply(x, x))), values**2),
        workloads.ROTATE: (lambda engine, x: engine.rotate(x, -1), values.roll(-1)),
    }


def measure(engine: rl.CkksEngine, secret: rl.SecretKey, x: rl.Ciphertext, case: _Case) -> tuple[float, int]:
    """The seconds of a compiled call, and the bytes of its plans' inputs and outputs."""
    operation, expected = case
    compiled = fc.compile(lambda x: operation(engine, x))
    # The first call compiles, the second runs plan by plan and is recorded, and later ones replay a graph.
    moved = sum(work.interface_bytes for work in work_of(lambda: compiled(x)))
    seconds = _seconds(lambda: compiled(x), engine.device)
    torch.testing.assert_close(secret.decrypt(compiled(x)), expected, atol=1e-3, rtol=0)
    return seconds, moved


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(prog="gpu", description=__doc__).parse_args(arguments)
    try:
        device = open_device("cuda").torch_device
    except DeviceError as error:
        print(f"Skipped. {error}")
        return
    if device.type != "cuda":
        print("Skipped. The interpreter's times say nothing of a GPU: unset TRITON_INTERPRET.")
        return
    peak = bytes_per_second(device)
    print(f"{torch.cuda.get_device_name(device)}: {peak / 1e9:.0f} GB/s")

    def report(title: str, seconds: float, moved: int) -> None:
        print(f"{title:44}{seconds * 1e3:9.3f} ms{moved / seconds / peak:7.0%} of the bandwidth")

    for size, (log_n, depth) in workloads.SIZES.items():
        config = rl.CkksConfig(log_n=log_n, max_depth=depth, scale_bits=workloads.SCALE_BITS)
        secret, values = rl.SecretKey.generate(config), torch.from_numpy(workloads.message(log_n))
        engine = rl.CkksEngine(config, secret.evaluation_keys(rotations=[-1]), "cuda")
        coefficients = engine.from_ntt(secret.encrypt(values))
        for name, case in operations(values).items():
            x = coefficients if name.startswith("NTT") else engine.to_ntt(coefficients)
            report(f"{size} {name}", *measure(engine, secret, x, case))

    config = rl.CkksConfig.for_bootstrapping(log_n=workloads.BOOTSTRAP_LOG_N)
    secret, values = rl.SecretKey.generate(config), torch.from_numpy(workloads.message(config.log_n))
    engine = rl.CkksEngine(config, secret.evaluation_keys(bootstrap=True), "cuda")
    spent = engine.drop_to(secret.encrypt(values), config.max_depth)
    report("bootstrap", *measure(engine, secret, spent, (lambda engine, x: engine.bootstrap(x), values)))
