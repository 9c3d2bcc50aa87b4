"""Reads `example`, `calibration` and `ranges` as samples of the inputs and the ranges that a client accepts."""

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ringloom.client.names import Names, label, merged, take_named
from ringloom.compile.frontends.model.calling import CallForm
from ringloom.compile.frontends.model.options import broadcast_bound, checked_position
from ringloom.compile.frontends.model.rules.masks import is_masking
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.ranges.margins import rounded, widen
from ringloom.compile.tensor.signature import Argument, Signature
from ringloom.errors import InputError, PlanningError
from ringloom.torch_private import pytree
from ringloom.trees import ordered_like

# An iterable without a length may be endless, so reading stops at this many samples or values (512 MB).
_CALIBRATION_SAMPLES = 10_000
_CALIBRATION_VALUES = 2**26
# Under ranges alone this many samples are drawn, or fewer if they pass this many values.
_DRAWN_SAMPLES = 256
_DRAWN_VALUES = 2**20
# A column this much smaller than the largest has a range of its own.
_COLUMN_RATIO = 16


def flatten_example(example: object, kwargs: object = None, order: Names = ()) -> tuple[list[Tensor], CallForm]:
    """Stand-ins with the inputs' shapes and dtypes, and how the function takes them. No value of them is kept.

    The named inputs keep their order, unless `order` has the same names in another.
    """
    leaves, nesting = pytree.tree_flatten(tuple(example) if isinstance(example, tuple | list) else (example,))
    if any(isinstance(leaf, Mapping) for leaf in leaves):
        raise InputError("example holds a mapping that is no dict; if it has keyword arguments, pass it as kwargs=")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) and key and key.isprintable() for key in kwargs):
        raise InputError("kwargs must be a mapping from the names of the function's arguments to tensors")
    settings = {name: value for name, value in kwargs.items() if isinstance(value, bool | int | float | str | None)}
    keywords, earlier = [name for name in kwargs if name not in settings], [name for name in order if name]
    form = CallForm(nesting, tuple(earlier if sorted(earlier) == sorted(keywords) else keywords), settings)
    if not form.names:
        raise InputError("example is empty; give a tensor, a tuple with one tensor for each argument, or kwargs=")
    titles = [f"kwargs[{name!r}]" if name else f"example {position}" for position, name in enumerate(form.names)]
    tensors = [*map(_as_tensor, [*leaves, *(kwargs[name] for name in form.keywords)], titles)]
    for title, tensor in zip(titles, tensors, strict=True):
        if tensor.numel() == 0:
            raise InputError(f"{title} has the shape {tuple(tensor.shape)}, with no elements")
    return [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in tensors], form


def _as_tensor(item: object, name: str) -> Tensor:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        item = torch.from_numpy(item.copy())
    if not isinstance(item, Tensor):
        raise InputError(
            f"{name} must be a tensor, not {type(item).__name__}; pass other arguments through a lambda, "
            'and ask a tokenizer for return_tensors="pt"'
        )
    if item.is_complex() or item.layout != torch.strided:
        raise InputError(f"{name} must be a dense tensor of real numbers")
    return item.detach()


def calibration_samples(
    calibration: object, examples: Sequence[Tensor], form: CallForm
) -> tuple[tuple[Tensor, ...], int, tuple[str, ...]]:
    """For each input a tensor of shape [samples, *example's shape]; their number as the user counts; and any note."""
    whole = _is_one_entry(calibration, form)
    items = [calibration] if whole else calibration
    endless = not isinstance(items.dataset if isinstance(items, DataLoader) else items, Sized)
    if isinstance(items, Dataset) and isinstance(items, Sized) and not isinstance(items, Iterable):
        items = map(items.__getitem__, range(len(items)))
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise InputError("calibration must be a tensor, a DataLoader, or an iterable of things like the example")
    rows: list[list[Tensor]] = [[] for _ in examples]
    size = sum(example.numel() for example in examples)
    wanted, values = max(2, min(_CALIBRATION_SAMPLES, _CALIBRATION_VALUES // size)) * size, 0
    given, notes = 0, []
    for number, item in enumerate(items):
        leaves = _entry(item, examples, form, f"calibration entry {number}")
        for position, (leaf, example) in enumerate(zip(leaves, examples, strict=True)):
            rows[position].append(
                _rows(leaf, example, f"calibration entry {number}, input {label(form.names, position)}")
            )
            values += leaf.numel() if isinstance(leaf, Tensor) else leaf.size
        by_rows = whole or isinstance(calibration, DataLoader)
        given += max(_count(leaf, example, by_rows) for leaf, example in zip(leaves, examples, strict=True))
        if values >= wanted and endless:
            notes.append(
                f"The calibration has no length, so only its first {given:,} inputs were read. A list is read whole."
            )
            break
    if not rows[0]:
        raise InputError("calibration is empty; give at least one typical input")
    samples = [_batches(torch.cat(parts), example) for parts, example in zip(rows, examples, strict=True)]
    count = max(len(tensor) for tensor in samples)
    if any(len(tensor) not in (1, count) for tensor in samples):
        raise InputError(
            f"calibration has {[len(tensor) for tensor in samples]} samples of the inputs; give as many of each"
        )
    return tuple(tensor.expand(count, *tensor.shape[1:]) for tensor in samples), given, tuple(notes)


def _is_one_entry(calibration: object, form: CallForm) -> bool:
    """Whether it has the rows of all samples together: in a tensor, a mapping, or a tensor for each input."""
    if not isinstance(calibration, tuple | list) or len(form.names) == 1 or len(calibration) < 2:
        return isinstance(calibration, Tensor | np.ndarray | Mapping)
    has_names = bool(form.keywords) and isinstance(calibration[-1], Mapping)
    tensors, count = (calibration[:-1], form.nesting.num_leaves) if has_names else (calibration, len(form.names))
    return len(tensors) == count and all(isinstance(item, Tensor | np.ndarray) for item in tensors)


def _entry(item: object, examples: Sequence[Tensor], form: CallForm, title: str) -> Sequence[Any]:
    """The tensors of one entry of the calibration, in the order of the inputs."""
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if form.keywords and parts and isinstance(parts[-1], Mapping):
        parts[-1] = {name: value for name, value in parts[-1].items() if name not in form.settings}
    ordered, named = take_named(form.names, parts, title)
    leaves = pytree.tree_leaves(ordered_like(ordered, form.positional(examples)))
    if named:
        return merged(form.names, range(len(examples)), leaves, named, title)
    leaves = leaves[:1] if len(examples) == 1 else leaves
    if len(leaves) != len(examples):
        raise InputError(f"{title} has {len(leaves)} tensors, and the example {len(examples)}")
    return leaves


def _count(leaf: Tensor, example: Tensor, by_rows: bool) -> int:
    """An entry like the example is one input, and so is one row. Any other holds as many as it is long."""
    is_one = leaf.ndim < max(example.ndim, 1) or (tuple(leaf.shape) == example.shape and not by_rows)
    return 1 if is_one else len(leaf)


def _rows(leaf: object, example: Tensor, name: str) -> Tensor:
    tensor, row = _as_tensor(leaf, name), example.shape[1:]
    extra = tensor.dim() - example.dim()
    if not (
        (extra == 1 and tensor.shape[1:] == example.shape)
        or (extra == 0 and tensor.shape[1:] == row)
        or (extra == -1 and tensor.shape == row)
    ):
        raise InputError(f"{name} has the shape {tuple(tensor.shape)}, and the example {tuple(example.shape)}")
    if tensor.numel() == 0:
        raise InputError(f"{name} is empty; give at least one typical input")
    if tensor.is_meta:
        raise InputError(f"{name} is a meta tensor, which has no values")
    # An additive mask has nothing but zeros beside its −∞.
    if not tensor.isfinite().all() and not ((tensor == 0) | (tensor == -math.inf)).all():
        indices = [tuple(index) for index in (~tensor.isfinite()).nonzero()[:10].tolist()]
        raise InputError(f"{name} has NaN or infinity at {indices[0]}", indices)
    return tensor.to("cpu", torch.float32 if tensor.dtype == torch.float32 else torch.float64).reshape(-1, *row)


def _batches(rows: Tensor, example: Tensor) -> Tensor:
    """Cuts rows into batches of the example's size. The last is filled up from the first rows."""
    size = len(example) if example.dim() else 1
    if missing := -len(rows) % size:
        rows = torch.cat([rows, rows[torch.arange(missing) % len(rows)]])
    return rows.reshape(-1, *example.shape)


def additive_masks(examples: Sequence[Tensor], samples: Sequence[Tensor]) -> dict[int, tuple[float, torch.dtype]]:
    """The inputs whose samples hold nothing but zeros and one very low number, each with that and its dtype."""
    lows = {at: x.min().item() for at, x in enumerate(samples) if examples[at].is_floating_point()}
    return {
        at: (low, examples[at].dtype)
        for at, low in lows.items()
        if is_masking(low) and ((samples[at] == 0) | (samples[at] == low)).all()
    }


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
        floats = argument.dtype.is_floating_point
        samples.append(low + unit * (high - low) if floats else (low + unit * (high + 1 - low)).floor())
    return tuple(samples)
