"""Rules for calls that only move elements. Running such a call on the elements' numbers shows where each one goes."""

import math
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.frontends.model.pieces import numbered
from ringloom.compile.frontends.model.rules.elementwise import select
from ringloom.compile.frontends.model.rules.probing import probe_linear
from ringloom.compile.frontends.model.rules.products import contract
from ringloom.compile.frontends.model.rules.table import Call, Unsupported, Value, rule
from ringloom.compile.frontends.model.stacking import stacked
from ringloom.compile.tensor.emitter import Traced, is_secret
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.support.torch_private import pytree

# The parameters whose elements move. Any other tensor is an index, and has to be a constant.
_MOVED = ("self", "input", "tensors", "src", "source", "values", "weight", "grad_output", "grad", "a")
# The calls that may take indices from the inputs, each with whether a negative one counts from the end.
_LOOK_UPS = dict.fromkeys(("embedding", "index_select", "gather"), False)
_LOOK_UPS |= dict.fromkeys(("index", "_unsafe_index", "take", "take_along_dim"), True)
# The dtypes whose kernels compute in float32.
_SINGLE = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
# float32 holds every whole number below this.
_SINGLE_COUNT = 2**24


@rule(
    "view _unsafe_view reshape _reshape_alias flatten unflatten squeeze unsqueeze view_as reshape_as ravel", public=True
)
def _reshape(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    if any(isinstance(argument, torch.dtype) for argument in args):
        raise Unsupported("view as another dtype reads bits, which encrypted data does not have")
    return x.reshape(call.shape)


@rule("expand expand_as broadcast_to", public=True)
def _expand(call: Call, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x.expand(call.shape)


@rule("permute transpose t numpy_T mT movedim moveaxis swapaxes swapdims", public=True)
def _permute(call: Call, x: Traced, *args: Any) -> Value:
    marked = torch.empty([2 + axis for axis in range(x.ndim)], device="meta")
    return x.permute([size - 2 for size in call.op(marked, *args).shape])


@rule(
    """
    slice select narrow split split_with_sizes chunk unbind tensor_split unsafe_split unsafe_chunk
    index _unsafe_index index_select gather take take_along_dim embedding cat concat concatenate stack hstack vstack
    column_stack pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d roll flip
    fliplr flipud rot90 repeat tile repeat_interleave unfold im2col upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d pixel_shuffle
    pixel_unshuffle channel_shuffle diag diagonal diag_embed tril triu slice_scatter select_scatter diagonal_scatter
    index_put index_copy unsafe_split_with_sizes slice_backward select_backward
    """,
    public=True,
)
def _rearrange(call: Call, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    if call.name in _LOOK_UPS and any(isinstance(x, Traced) for x in call.tensors[1:]):
        return _look_up(call)
    if call.name == "index_put" and _assigns_under_mask(call):
        (mask,), x = named["indices"], named["self"]
        return select(mask.reshape((*mask.shape, *[1] * (x.ndim - mask.ndim))), named["values"].reshape(()), x)
    moved = {name: value for name, value in named.items() if name in _MOVED}
    if any(
        isinstance(leaf, Traced) for leaf in pytree.tree_leaves([v for name, v in named.items() if name not in moved])
    ):
        raise Unsupported(
            f"{call.name} needs indices that are known at build; select by multiplying with a one-hot tensor"
        )
    if named.get("accumulate"):
        return probe_linear(call)
    leaves, nesting = pytree.tree_flatten(moved)

    def run(tensors: list[Any]) -> list[Tensor]:
        results = call.changed(pytree.tree_unflatten([tensor.to(dtype) for tensor in tensors], nesting)).run()
        return [result.double() for result in pytree.tree_leaves(results)]

    # Which element is nearest in an interpolation depends on the dtype.
    single = all(fake.dtype in _SINGLE for fake in pytree.tree_leaves(call.result))
    dtype = torch.float32 if single and all(math.prod(x.shape) < _SINGLE_COUNT for x in leaves) else torch.float64
    if "tensors" in moved and (whole := stacked(leaves)) is not None:
        dtype = torch.float64
        return whole.gather(run(list(numbered(whole)))[0].long())
    zeros = [torch.zeros((), dtype=dtype).expand(leaf.shape) for leaf in leaves]
    blank = run(zeros)
    results: list[Any] = run(
        [zero if isinstance(leaf, Traced) else leaf for leaf, zero in zip(leaves, zeros, strict=True)]
    )
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Traced):
            numbers = numbered(leaf).double() + 1
            for index, found in enumerate(run([*zeros[:place], numbers, *zeros[place + 1 :]])):
                if (present := found != blank[index]).any():
                    results[index] = leaf.gather(torch.where(present, found - 1, -1).long()) + results[index]
    return results[0] if isinstance(call.result, Tensor) else results


def _look_up(call: Call) -> Value:
    """Sums, over the values that an index may take, its one-hot entry times the element that this value would pick."""
    named = call.named
    source, name = "weight" if "weight" in named else "self", "index" if "index" in named else "indices"
    table, dim, is_list = named[source], named.get("dim", 0), isinstance(named[name], list | tuple)
    if call.name == "take" or dim is None or not table.ndim:
        table, dim = table.reshape((math.prod(table.shape),)), 0
    indices, axis = list(named[name]) if is_list else [named[name]], dim % table.ndim
    # For each axis of the table whose index is known only at run time, the place of that among `indices`.
    varying: dict[int, int] = {}
    for at, index in enumerate(indices):
        if isinstance(index, Traced):
            varying[axis] = at
        axis += index.ndim if isinstance(index, Tensor) and index.dtype == torch.bool else 1

    def picked(numbers: Tensor, own: int | None = None) -> Tensor:
        """The call on `numbers`. The index along the axis `own` counts up, and the others that vary are 0."""
        given = list(indices)
        for axis, at in varying.items():
            given[at] = numbered(indices[at]) * (axis == own)
        shape = [numbers.shape[axis] if axis in varying else size for axis, size in enumerate(table.shape)]
        found = call.changed({source: numbers.expand(shape), name: given if is_list else given[0]})
        places = compact(found.run().double()).long()
        return places.reshape((1,) * (len(call.shape) - places.dim()) + places.shape)

    fixed = [axis for axis in range(table.ndim) if axis not in varying]
    rest = [1 if axis in varying else size for axis, size in enumerate(table.shape)]
    places = picked(torch.arange(math.prod(rest)).reshape(rest))
    # The entries that each element of the result chooses among, along the last axes.
    entries = (table if isinstance(table, Tensor) else numbered(table)).permute([*fixed, *varying])
    entries = entries.reshape(-1, *entries.shape[len(fixed) :])
    in_order = torch.equal(places.flatten(), torch.arange(len(entries)))
    entries = entries.reshape(places.shape + entries.shape[1:]) if in_order else entries[places]
    spans = [call.indices.span(indices[at], table.shape[axis], _LOOK_UPS[call.name]) for axis, at in varying.items()]
    for axis, span in enumerate(spans, places.dim()):
        if span != range(size := entries.shape[axis]):
            entries = entries.index_select(axis, torch.tensor(span) % size)
    result = entries if isinstance(table, Tensor) else table.gather(entries)
    for (axis, at), span in reversed(list(zip(varying.items(), spans, strict=True))):
        index = indices[at]
        counting = numbered(index).reshape([-1 if other == axis else 1 for other in range(table.ndim)])
        own = picked(counting, axis)
        # A table that reads the one-hot tensor as it is lets calibration pick its rows, and never write that out.
        while own.dim() > index.ndim and own.shape[-1] == 1:
            own = own[..., 0]
        index = index.reshape(own.shape) if torch.equal(own.flatten(), counting.flatten()) else index.gather(own)
        labels = list(range(result.ndim))
        hot = one_hot(index - span.start, len(span))
        result = contract(hot, [*labels[: own.dim()], labels[-1]], result, labels, labels[:-1])
    return result


def _assigns_under_mask(call: Call) -> bool:
    """Whether it is `x[mask] = number`, with a mask that is known only at run time."""
    named = call.named
    masks = len(named["indices"]) == 1 and isinstance(named["indices"][0], Traced) and call.dtypes[1] == torch.bool
    return masks and math.prod(named["values"].shape) == 1 and not named["accumulate"]


def one_hot(labels: Value, classes: int) -> Value:
    """Zeros with a one at each label, along a new last axis."""
    if is_secret(labels):
        return labels.one_hot(classes)
    labels, numbers = labels.reshape((*labels.shape, 1)), torch.arange(classes)
    if isinstance(labels, Tensor):
        return (labels == numbers).double()
    return labels.emitter.call("torch.eq", (*labels.shape[:-1], classes), labels, numbers).double()


@rule("one_hot", public=True)
def _one_hot(call: Call, labels: Traced, num_classes: int = -1) -> Value:
    return one_hot(labels, call.shape[-1])
