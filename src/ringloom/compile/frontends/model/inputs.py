"""Reads `example` and `calibration` as the shapes and the samples of the inputs, and as the form of a call."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ringloom.client.names import Names, label, merged, take_named
from ringloom.compile.frontends.model.rules.masks import is_masking
from ringloom.support.errors import InputError
from ringloom.support.torch_private import pytree
from ringloom.support.trees import ordered_like

# An iterable without a length may be endless, so reading stops at this many samples or values (512 MB).
_CALIBRATION_SAMPLES = 10_000
_CALIBRATION_VALUES = 2**26


@dataclass(frozen=True, eq=False)
class CallForm:
    """How a function takes its flat list of input tensors: nested in positional arguments first, and then by keyword.

    `nesting` is that of the positional arguments. `settings` are the keyword arguments that are no tensors.
    """

    nesting: pytree.TreeSpec
    keywords: tuple[str, ...] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    masks: Mapping[int, tuple[float, torch.dtype]] = field(default_factory=dict)
    """The Boolean inputs that the function takes as 0 for true and a very low number for false."""

    @property
    def names(self) -> tuple[str | None, ...]:
        """The name of each input, or None for a positional one."""
        return (*[None] * self.nesting.num_leaves, *self.keywords)

    def positional(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        return tuple(pytree.tree_unflatten(inputs[: self.nesting.num_leaves], self.nesting))

    def named(self, inputs: Sequence[Tensor]) -> dict[str, object]:
        return {**dict(zip(self.keywords, inputs[self.nesting.num_leaves :], strict=True)), **self.settings}

    def call(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        inputs = list(inputs)
        for at, (low, dtype) in self.masks.items():
            inputs[at] = torch.zeros(inputs[at].shape, dtype=dtype).masked_fill(~inputs[at], low)
        return function(*self.positional(inputs), **self.named(inputs))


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
    keywords = [name for name in kwargs if name not in settings]
    earlier = [name for name in order if name]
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
    wanted = max(2, min(_CALIBRATION_SAMPLES, _CALIBRATION_VALUES // size)) * size
    values = given = 0
    notes = []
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
    samples = [_batches(parts, example) for parts, example in zip(rows, examples, strict=True)]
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
    """The number of inputs that the user would count in an entry: 1 for a row or an example, and else its length."""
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
    if tensor.dtype == example.dtype == torch.bool:
        return tensor.cpu().reshape(-1, *row)
    # An additive mask has nothing but zeros beside its −∞.
    if not tensor.isfinite().all() and not ((tensor == 0) | (tensor == -math.inf)).all():
        indices = [tuple(index) for index in (~tensor.isfinite()).nonzero()[:10].tolist()]
        raise InputError(f"{name} has NaN or infinity at {indices[0]}", indices)
    return tensor.to("cpu", torch.float32 if tensor.dtype == torch.float32 else torch.float64).reshape(-1, *row)


def _batches(parts: list[Tensor], example: Tensor) -> Tensor:
    """Cuts rows into batches of the example's size. The last is filled up from the first rows."""
    size = len(example) if example.dim() else 1
    if missing := -sum(map(len, parts)) % size:
        first = torch.cat([part[:missing] for part in parts[:missing]])
        parts = [*parts, first[torch.arange(missing) % len(first)]]
    return torch.cat(parts).reshape(-1, *example.shape)


def additive_masks(examples: Sequence[Tensor], samples: Sequence[Tensor]) -> dict[int, tuple[float, torch.dtype]]:
    """The inputs whose samples hold nothing but zeros and one very low number, each with that and its dtype."""
    lows = {at: x.min().item() for at, x in enumerate(samples) if examples[at].is_floating_point()}
    return {
        at: (low, examples[at].dtype)
        for at, low in lows.items()
        if is_masking(low) and ((samples[at] == 0) | (samples[at] == low)).all()
    }
