"""A Chebyshev series, element by element."""

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.ir import get_attribute


def coefficients_of(op: Operation, materials: Materials) -> Tensor:
    """The Chebyshev coefficients of a polynomial operation, packed or not."""
    listed = get_attribute(op, "coefficients")
    return material_of(op, materials) if listed is None else torch.tensor(listed, dtype=torch.float64)
