"""What a circuit takes and returns, and how exactly: plain data that the tensor passes leave in the workspace."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringloom.trees import Structure


@dataclass(frozen=True, eq=False)
class Argument:
    """One input. `low`, `high` and `unit` are float64 and broadcast against `shape`.

    The client accepts low <= x <= high, and the program takes x / unit. Units are powers of two.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    public: bool
    low: Tensor
    high: Tensor
    unit: Tensor

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest accepted values that the dtype holds."""
        if self.dtype == torch.bool:
            return self.low.clamp(0, 1).ceil(), self.high.clamp(0, 1).floor()
        return (self.low, self.high) if self.dtype.is_floating_point else (self.low.ceil(), self.high.floor())


@dataclass(frozen=True, eq=False)
class Result:
    """One returned tensor: the program's result times `unit`, which is made of powers of two.

    All tensors are float64, in the user's units, and broadcast against `shape`. `allowed` is the largest error that
    the caller accepts, `approximation` the error that the polynomials make, and `magnitude` bounds the values.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    unit: Tensor
    allowed: Tensor
    approximation: Tensor
    magnitude: Tensor


@dataclass(frozen=True, eq=False)
class Signature:
    """The arguments and results of the entry function, in order. `notes` are sentences for the report."""

    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    structure: Structure
    notes: tuple[str, ...] = ()
