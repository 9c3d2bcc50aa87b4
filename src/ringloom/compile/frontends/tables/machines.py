"""What kernel machines are made of: kernel functions, and a contest for each pair of classes, as in LIBSVM.

Pairs come in the order (0, 1), (0, 2), …
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.tables.algebra import Features, computed, constant
from ringloom.support.errors import CaptureError

# `coupled` takes 2^_SQUARINGS steps towards its fixed point, by squaring the matrix of one step so often.
_SQUARINGS = 8


def squared_distances(x: Tensor, vectors: Any) -> Tensor:
    """From each row to each vector. Both are centred first, so that large terms do not cancel."""
    own = constant(vectors)
    x, own = x - own.mean(0), own - own.mean(0)
    return x.square().sum(1, True) - F.linear(x, 2 * own) + own.square().sum(1)


def kernel(
    x: Tensor, vectors: Any, name: Any, gamma: float | None = None, degree: float = 3, coef0: float = 1
) -> Tensor:
    """The kernel of each row with each vector, under scikit-learn's name and with its defaults."""
    own, gamma = constant(vectors), 1 / x.shape[1] if gamma is None else gamma
    if name == "rbf":
        return (-gamma * squared_distances(x, vectors)).exp()
    if name == "laplacian":
        return (-gamma * (x[:, None] - own).abs().sum(2)).exp()
    if name == "cosine":
        return F.linear(F.normalize(x), F.normalize(own))
    if name == "linear":
        return F.linear(x, own)
    if name in ("poly", "polynomial"):
        return (F.linear(x, gamma * own) + coef0) ** degree
    if name == "sigmoid":
        return (F.linear(x, gamma * own) + coef0).tanh()
    raise CaptureError(f"its kernel is {name!r}. Use a linear, poly, rbf, laplacian, sigmoid or cosine one")


def pairs_of(count: int) -> list[tuple[int, int]]:
    return list(itertools.combinations(range(count), 2))


def _sides(count: int) -> tuple[Tensor, Tensor]:
    """The first and the second class of each pair, one-hot."""
    classes = torch.eye(count, dtype=torch.float64)
    firsts, seconds = zip(*pairs_of(count), strict=True)
    return classes[list(firsts)], classes[list(seconds)]


def pair_weights(coefficients: Tensor, vectors_per_class: Tensor) -> Tensor:
    """[pairs, vectors], from the coefficients that each support vector has against each of the other classes."""
    owners = torch.repeat_interleave(vectors_per_class)
    pairs = pairs_of(len(vectors_per_class))
    return torch.stack([coefficients[j - 1] * (owners == i) + coefficients[i] * (owners == j) for i, j in pairs])


def margins(decisions: Tensor, count: int) -> Tensor:
    """For each class, the sum of the decisions in its favour. A decision is positive for the first of its pair."""
    firsts, seconds = _sides(count)
    return decisions @ (firsts - seconds)


def votes(wins: Tensor, count: int) -> Tensor:
    """How many contests each class wins. `wins` is 1 where the first of a pair does, and else 0."""
    return margins(wins.double(), count) + torch.arange(count)


def coupled(wins: Tensor, count: int) -> Tensor:
    """The probabilities p of sum 1 that minimise Σ (r_ji·p_i − r_ij·p_j)² (Wu, Lin and Weng 2004).

    `wins` has r_ij, the probability that the first of a pair wins.
    """
    if count == 2:
        return torch.cat([wins, 1 - wins], 1)
    firsts, seconds = _sides(count)
    residuals = (1 - wins)[..., None] * firsts - wins[..., None] * seconds
    identity = torch.eye(count, dtype=torch.float64)
    step = identity - (identity - 1 / count) @ (residuals.mT @ residuals) * (1.5 / count)
    for _ in range(_SQUARINGS):
        step = step @ step
    return step.mean(-1)


def standings(wins: Features, decisions: Features, count: int) -> Features:
    """Each class's votes, and less than ±1/3 for its margin. Wins and decisions are for the first of each pair."""

    def scores(won: Tensor, decided: Tensor) -> Tensor:
        margin = margins(decided, count)
        return votes(won, count) + margin / (margin.abs() + 1) / 3

    return computed(scores, wins, decisions)
