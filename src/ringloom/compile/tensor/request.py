"""What the caller of `build` asks for, checked once: the inputs to expect and the accuracy to reach."""

from dataclasses import dataclass

from torch import Tensor

from ringloom.compile.tensor.signature import Signature


@dataclass(frozen=True, eq=False)
class Request:
    """The workspace entry that the tensor passes work from. It holds calibration data, so it is never saved.

    `samples` has one float64 tensor for each input, with a leading axis of samples, in the user's units. They are the
    calibration inputs, or seeded draws from the ranges if `proven`. `atol` has an entry for each result.
    """

    samples: tuple[Tensor, ...]
    proven: bool
    tolerance: float
    atol: tuple[Tensor | None, ...]
    feedback: dict[int, int]
    steps: int
    earlier: Signature | None


@dataclass(frozen=True, eq=False)
class Samples:
    """A few of the request's inputs, those with the largest results first, on which to confirm a plan by simulation."""

    inputs: tuple[tuple[Tensor, ...], ...]
