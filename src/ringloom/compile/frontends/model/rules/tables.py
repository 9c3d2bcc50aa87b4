"""Operators of our own, in which imported trees and encoders are written, and their rules."""

import torch
from torch import Tensor

from ringloom.compile.frontends.model.digit_comparison import Comparison
from ringloom.compile.frontends.model.rules.comparing import is_zero_count
from ringloom.compile.frontends.model.rules.table import Call, rule
from ringloom.compile.tensor.emitter import Traced
from ringloom.compile.tensor.maps.blocks import Sparse


@torch.library.custom_op("ringloom::exceeds_exactly", mutates_args=())
def exceeds_exactly(keys: Tensor, columns: Tensor, thresholds: Tensor, bits: int) -> Tensor:
    """Whether these columns of an input, rounded to floats of so many bits, exceed the thresholds."""
    return ((keys.float() if bits == 32 else keys)[:, columns] > thresholds).double()


@torch.library.custom_op("ringloom::sparse_linear", mutates_args=())
def sparse_linear(x: Tensor, rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Tensor:
    """Each row of x times a matrix of `size` rows, which is given by its entries."""
    return Sparse((size, x.shape[1]), rows, columns, values).apply(x.double())


@torch.library.custom_op("ringloom::is_none", mutates_args=())
def is_none(counts: Tensor, most: int) -> Tensor:
    """Whether whole numbers from 0 to `most` are 0."""
    return (counts < 0.5).double()


exceeds_exactly.register_fake(lambda keys, columns, *_: keys.new_empty(len(keys), len(columns), dtype=torch.float64))
sparse_linear.register_fake(lambda x, rows, columns, values, size: x.new_empty(len(x), size, dtype=torch.float64))
is_none.register_fake(lambda counts, _: torch.empty_like(counts, dtype=torch.float64))


@rule("exceeds_exactly")
def _exceeds_exactly(call: Call, keys: Traced, columns: Tensor, thresholds: Tensor, bits: int) -> Traced:
    pieces = call.indices.pieces(keys)
    assert pieces is not None
    ((position, own),) = pieces.places.items()
    picked = _sparse_linear(call, keys, torch.arange(len(columns)), columns, torch.ones(len(columns)), len(columns))
    # It stands for the result until `compare_exactly` knows all the comparisons of this input.
    result = (picked - thresholds).apply("step")
    places, bounds = torch.broadcast_tensors(own[:, columns], thresholds)
    call.emitter.comparisons[result.value] = Comparison(position, places, bounds, bits=bits)
    return result


@rule("sparse_linear")
def _sparse_linear(call: Call, x: Traced, rows: Tensor, columns: Tensor, values: Tensor, size: int) -> Traced:
    return x.along({1: Sparse((size, x.shape[1]), rows, columns, values.double())})


@rule("is_none")
def _is_none(call: Call, counts: Traced, most: int) -> Traced:
    return is_zero_count(counts, most)
