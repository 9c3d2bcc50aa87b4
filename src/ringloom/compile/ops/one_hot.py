"""One-hot tensors in the clear. A large one is never written out, as all that follows it is a look-up."""

from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.ckks.digits import Digits
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.maps.blocks import Dense, Identity
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.ir import get_attribute
from ringloom.ir.dialects import logical, tensor
from ringloom.ir.rewriting import users

LONG_ONE_HOT = 256
"""A one-hot axis of up to this length is written out."""


class Indices(NamedTuple):
    """Stands for a one-hot tensor whose every entry has noise of this `deviation`. An index outside it is −1."""

    numbers: Tensor
    deviation: float = 0.0


def digits_of(op: Operation) -> Digits:
    return Digits(
        get_attribute(op, "radix"),
        get_attribute(op, "low", 0),
        (),
        get_attribute(op, "bits", 0),
        get_attribute(op, "units", ()),
    )


def table_of(linear: LinearMap) -> Dense | None:
    """The block of a map that multiplies the last axis by a matrix, and leaves all else as it is."""
    if not linear.factors:
        return None
    *others, (inputs, outputs, block) = sorted(linear.factors, key=lambda factor: factor.inputs)
    last = (len(linear.input_shape) - 1,)
    in_place = all(isinstance(each.block, Identity) and each.inputs == each.outputs for each in others)
    same_rank = linear.input_shape[:-1] == linear.output_shape[:-1]
    return block if isinstance(block, Dense) and in_place and same_rank and inputs == last >= outputs else None


def is_only_looked_up(value: SSAValue, materials: Materials) -> bool:
    """Whether a value is a long one-hot tensor that `Indices` can stand for."""
    return (
        isinstance(op := value.owner, tensor.OneHotOp | logical.OneHot)
        and digits_of(op).radix > LONG_ONE_HOT
        and all(
            isinstance(user, tensor.LinearOp | logical.Linear) and table_of(material_of(user, materials)) is not None
            for user in users(value)
        )
    )


def indices_of(digits: Digits, x: Tensor) -> Indices:
    numbers = x.detach().round().long() - digits.low
    return Indices(numbers.where((numbers >= 0) & (numbers < digits.radix), -1))


def written_out(digits: Digits, x: Tensor) -> Tensor:
    return torch.from_numpy(digits.encode(x.detach().numpy())).to(x.dtype)


def apply_map(linear: LinearMap, x: Tensor | Indices) -> Tensor:
    if isinstance(x, Tensor):
        return linear.apply(x)
    table, numbers = table_of(linear), x.numbers
    assert table is not None
    weights = (numbers >= 0).double() * (1.0 if table.column_scale is None else table.column_scale[numbers])
    rows = table.matrix.T[numbers].double() * (linear.gain * weights)[..., None]
    return rows if table.row_scale is None else rows * table.row_scale
