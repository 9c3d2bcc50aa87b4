"""What every library computes, and the checks that its results have to pass."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from benchmarks.timing import best_seconds

T = TypeVar("T")
Figures = dict[str, dict[str, float]]

FIRST_MODULUS_BITS = 50
SCALE_BITS = 40
SIZES = {"S": (14, 7), "M": (15, 15), "L": (16, 24)}
PARTS = {
    **{name: f"{name}: N = 2^{log_n}, depth {depth}" for name, (log_n, depth) in SIZES.items()},
    "bootstrap": "N = 2^16, 2^15 slots",
    "cnn": "The demo's CNN",
}
BOOTSTRAP_LOG_N = 16

MULTIPLY = "multiply + relinearize + rescale"
ROTATE = "rotate"
MULTIPLY_PLAINTEXT = "multiply by a plaintext + rescale"
ENCRYPT = "encode + encrypt"


def message(log_n: int) -> np.ndarray:
    """A value for every slot. They are exact in float32, the only type that the Lattigo binding takes."""
    return np.random.default_rng(log_n).uniform(-1, 1, 1 << (log_n - 1)).astype(np.float32).astype(np.float64)


def require(error: float, limit: float, what: str) -> None:
    if not error <= limit:
        raise SystemExit(f"{what} is wrong: its error is {error:.3g}, and the limit {limit:.3g}")


def time_operations(values: np.ndarray, decrypt: Callable[[T], object], actions: dict[str, Callable[[], T]]) -> Figures:
    """Times each action on an encryption of `values`. A product is a square, and a rotation moves one slot down."""
    expected = {MULTIPLY: values**2, ROTATE: np.roll(values, -1), MULTIPLY_PLAINTEXT: values**2, ENCRYPT: values}
    figures = {}
    for name, action in actions.items():
        figures[name] = {"seconds": best_seconds(action)}
        require(np.abs(np.asarray(decrypt(action())) - expected[name]).max(), 1e-3, name)
    return figures


def bootstrap_figure(seconds: float, values: np.ndarray, result: object, levels_left: int) -> dict[str, float]:
    error = np.abs(np.asarray(result) - values)
    require(error.max(), 2**-6, "The bootstrap")
    return {"seconds": seconds, "mean_bits": float(-np.log2(error.mean())), "levels_left": levels_left}


class Cnn(NamedTuple):
    """Conv2d(1, 4, 7, stride=3), square, Linear(256, 64), square, Linear(64, 10), with seeded weights."""

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    images: np.ndarray

    @staticmethod
    def seeded() -> "Cnn":
        random = np.random.default_rng(0)
        shapes = (4, 1, 7, 7), (64, 256), (10, 64)
        weights = tuple(random.normal(0, np.prod(shape[1:]) ** -0.5, shape) for shape in shapes)
        biases = tuple(random.normal(0, 0.1, shape[0]) for shape in shapes)
        return Cnn(weights, biases, random.uniform(0, 1, (100, 1, 28, 28)))

    def figure(self, seconds: float, logits: object, key_bytes: int, tolerance: float) -> Figures:
        """`logits` are those of the first image. The error is a share of the largest logit."""
        windows = np.lib.stride_tricks.sliding_window_view(self.images[:, 0], (7, 7), (1, 2))[:, ::3, ::3]
        x = np.einsum("byxij,cij->bcyx", windows, self.weights[0][:, 0]) + self.biases[0][:, None, None]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            x = x.reshape(len(x), -1) ** 2 @ weight.T + bias
        error = float(np.abs(np.ravel(logits) - x[0]).max() / np.abs(x).max())
        require(error, tolerance, "The CNN")
        return {"one image, on the server": {"seconds": seconds, "error": error, "MB_of_keys": key_bytes / 1e6}}
