"""What a circuit takes and returns, and how exactly: a record of the program that each stage adds to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringloom.ckks.layout import Layout
from ringloom.client.choices import Choice
from ringloom.client.columns import Column
from ringloom.support.trees import Structure


@dataclass(frozen=True, eq=False)
class Argument:
    """One input. `low`, `high` and `unit` are float64 and broadcast against `shape`.

    The client accepts low <= x <= high, and the program takes x / unit. Units are powers of two. An encrypted
    input gets its `layout` from packing, and its `depth` with the levels. If it `is_mask`, the function
    takes zeros and very low numbers, and the program takes a Boolean that is true at the zeros.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    public: bool
    low: Tensor
    high: Tensor
    unit: Tensor
    layout: Layout | None = None
    depth: int = 0
    name: str | None = None
    is_mask: bool = False

    @property
    def is_binary(self) -> bool:
        return not self.dtype.is_floating_point and bool(self.ends[0].min() >= 0 and self.ends[1].max() <= 1)

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest accepted values that the dtype holds."""
        if self.dtype == torch.bool:
            return self.low.clamp(0, 1).ceil(), self.high.clamp(0, 1).floor()
        return (self.low, self.high) if self.dtype.is_floating_point else (self.low.ceil(), self.high.floor())

    def rounded(self, x: Tensor) -> Tensor:
        """The nearest values that the dtype holds. For float32 that makes too little difference."""
        if not self.dtype.is_floating_point:
            return x.round()
        return x.to(self.dtype).double() if self.dtype.itemsize < 4 else x


@dataclass(frozen=True, eq=False)
class Result:
    """One returned tensor: the program's result times `unit`, which is made of powers of two.

    All tensors are float64, in the user's units, and broadcast against `shape`. `allowed` is the largest error that
    the caller accepts, `approximation` the error that the polynomials make, `rounding` that of the function's
    own floats, and `magnitude` bounds the values. Only an earlier interface fixes `bound` and `flooding`.
    `choice` and `names` are those of an interface's `Output`.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    unit: Tensor
    allowed: Tensor
    approximation: Tensor
    magnitude: Tensor
    rounding: Tensor
    layout: Layout | None = None
    bound: float | None = None
    flooding: float = 0.0
    choice: Choice | None = None
    names: tuple[str, ...] = ()

    @property
    def is_whole(self) -> bool:
        """Whether the client rounds it: to integers, to Booleans, or to the marks of an index."""
        return self.choice is not None or not self.dtype.is_floating_point


@dataclass(frozen=True, eq=False)
class Signature:
    """The arguments and results of the entry function, in order.

    `rows` are the inputs whose first axis holds independent rows. `guard` is the layout of the evidence, which
    follows the results. `notes` are sentences for the report, and `doubts` those of them that say where in the
    ranges the error is not known.
    """

    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    structure: Structure
    rows: tuple[int, ...] = ()
    guard: Layout | None = None
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()

    @property
    def row_count(self) -> int:
        """The number of independent rows in one run."""
        return self.results[0].shape[0] if self.rows else 1

    @property
    def is_exact(self) -> bool:
        """Whether some result has to be exact, so that no input may take it past its allowed error."""
        return any(result.is_whole for result in self.results)

    @property
    def way_to_allow_more(self) -> str:
        """The end of a message that says that no plan is accurate enough."""
        if any(result.is_whole and result.dtype != torch.bool and not result.choice for result in self.results):
            return "An integer result has to be exact: return a float if a near value will do, or narrow the ranges."
        return "Allow more error with tolerance= or atol=."
