"""Classification by a contest for each pair of classes, as in LIBSVM. Pairs come in the order (0, 1), (0, 2), …"""

import itertools

import torch
from torch import Tensor

# `coupled` takes 2^_SQUARINGS steps towards its fixed point, by squaring the matrix of one step so often.
_SQUARINGS = 8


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
