"""Bounds on each element of a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = 1e100


class Interval(NamedTuple):
    """Bounds that broadcast against a value."""

    low: Tensor
    high: Tensor

    def hull(self, other: "Interval") -> "Interval":
        return Interval(torch.minimum(self.low, other.low), torch.maximum(self.high, other.high))

    def contains(self, other: "Interval") -> bool:
        return bool(((self.low <= other.low) & (other.high <= self.high)).all())

    @property
    def extent(self) -> tuple[float, float]:
        return self.low.min().item(), self.high.max().item()

    @property
    def peaks(self) -> Tensor:
        return torch.maximum(-self.low, self.high)


def between(low: float, high: float) -> Interval:
    return Interval(*torch.tensor([low, high], dtype=torch.float64))


ANYTHING = between(-UNBOUNDED, UNBOUNDED)
