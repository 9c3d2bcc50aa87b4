"""The range that a client accepts for each input: as `ranges` gives it, or from the samples."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ringloom.compile.analysis.margins import rounded, widen
from ringloom.compile.frontends.model.options import broadcast_bound, checked_position
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.signature import Argument, Signature
from ringloom.support.errors import InputError, PlanningError

# Under ranges alone this many samples are drawn, or fewer if they pass this many values.
_DRAWN_SAMPLES = 256
_DRAWN_VALUES = 2**20
# A column this much smaller than the largest has a range of its own.
_COLUMN_RATIO = 16


def accepted_ranges(
    ranges: object, examples: Sequence[Tensor], samples: Sequence[Tensor] | None, earlier: Signature | None
) -> list[tuple[Tensor, Tensor]]:
    """What a client accepts for each input: the given range, that of the earlier interface, or one from the samples."""
    given = given_ranges(ranges, examples)
    if earlier is not None:
        if (theirs := [a.shape for a in earlier.arguments]) != (ours := [tuple(e.shape) for e in examples]):
            raise PlanningError(
                f"the interface has inputs of shapes {theirs}, and the example {ours}; build without it"
            )
        return [(argument.low, argument.high) for argument in earlier.arguments]
    for position, example in enumerate(examples):
        if position not in given:
            if samples is None:
                raise InputError(f"ranges has no entry for input {position}; add one, or pass calibration")
            given[position] = _observed_range(samples[position], example.dtype)
    return [_within_dtype(given[position], example.dtype) for position, example in enumerate(examples)]


def given_ranges(ranges: object, examples: Sequence[Tensor]) -> dict[int, tuple[Tensor, Tensor]]:
    """The ranges that the caller gave, by position."""
    everywhere = {} if ranges is None else dict.fromkeys(range(len(examples)), ranges)
    given = {}
    for key, pair in (ranges if isinstance(ranges, Mapping) else everywhere).items():
        position = checked_position(key, len(examples), "ranges", "input")
        given[position] = _checked_range(pair, tuple(examples[position].shape), position)
    return given


def _within_dtype(bounds: tuple[Tensor, Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dtype.is_floating_point or dtype == torch.bool:
        return bounds
    low, high = (bound.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max) for bound in bounds)
    return low, high


def _checked_range(pair: object, shape: tuple[int, ...], position: int) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"ranges must be (low, high) or {{position: (low, high)}}, not {pair!r}")
    low, high = (broadcast_bound(bound, shape, f"the range of input {position}") for bound in pair)
    if (low > high).any():
        raise InputError(f"the range of input {position} has a low bound above its high bound")
    return low, high


def _observed_range(samples: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A widened and rounded range: one for the tensor, and one for each column of a table that is far smaller."""
    if dtype == torch.bool:
        return torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64)
    flat = samples.reshape(len(samples), -1)
    low, high = rounded(*torch.tensor(widen(flat.amin(1).double(), flat.amax(1).double()), dtype=torch.float64))
    if samples.dim() in (2, 3):
        table = samples.reshape(-1, samples.shape[-1])
        least, most = table.amin(0).double(), table.amax(0).double()
        # A column that mostly rests at one value, like a pixel at the border, says little about its size.
        lively = 2 * ((table != least) & (table != most)).sum(0) > len(table)
        small = (_COLUMN_RATIO * table.abs().amax(0) < flat.abs().max()) & (len(table) >= 16)
        flags = small & (least == 0) & (most == 1) & (2 * lively.sum() > len(lively))
        own_low, own_high = rounded(least - (most - least), most + (most - least))
        own = (small & lively) | flags
        low, high = torch.where(own, own_low, low), torch.where(own, own_high, high)
    return compact(low), compact(high)


def draw_samples(arguments: Sequence[Argument]) -> tuple[Tensor, ...]:
    """Seeded uniform samples from the ranges, in whole numbers for an input of integers."""
    generator = torch.Generator().manual_seed(0)
    count = min(_DRAWN_SAMPLES, max(2, _DRAWN_VALUES // sum(math.prod(argument.shape) for argument in arguments)))
    samples = []
    for argument in arguments:
        unit = torch.rand((count, *argument.shape), generator=generator, dtype=torch.float64)
        low, high = argument.ends
        if argument.dtype.is_floating_point:
            samples.append(argument.rounded(low + unit * (high - low)).clamp(low, high))
        else:
            samples.append((low + unit * (high + 1 - low)).floor())
    return tuple(samples)
