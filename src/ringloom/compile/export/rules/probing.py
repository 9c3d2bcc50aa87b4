"""The rule for linear calls with no structure worth keeping: their response to each element alone is their matrix."""

import math
from typing import Any

import torch
from torch import Tensor

from ringloom.compile.export.rules.table import Call, Unsupported, Value, rule
from ringloom.compile.tensor.blocks import Sparse
from ringloom.compile.tensor.emitter import Traced
from ringloom.compile.tensor.linear_map import Factor
from ringloom.compile.tensor.maps import make_map

# The parameters in which these calls are linear, together.
_LINEAR = ("self", "input", "source", "src", "values", "grad_output", "grad_in")
_MOST_INPUTS, _MOST_WORK = 2**15, 2**30


@rule("col2im index_add scatter scatter_add conv3d conv_transpose3d grid_sampler unfold_backward avg_pool2d_backward")
def probe_linear(call: Call, *args: Any, **kwargs: Any) -> Value:
    named = call.named
    traced = {name: value for name, value in named.items() if isinstance(value, Traced)}
    if any(name not in _LINEAR or not value.encrypted for name, value in traced.items()) or named.get("reduce"):
        raise Unsupported(f"{call.name} needs encrypted data, and indices or weights that are known at build")
    zeros = {name: torch.zeros(value.shape, dtype=torch.float64) for name, value in traced.items()}
    constant = call.rerun(zeros)
    terms = []
    for name, x in traced.items():
        size = math.prod(x.shape)
        if size > _MOST_INPUTS or size * constant.numel() > _MOST_WORK:
            raise Unsupported(f"{call.name} is supported on up to {_MOST_INPUTS:,} values; apply it to smaller parts")
        rows: list[Tensor] = []
        values: list[Tensor] = []
        for element in zeros[name].view(-1):
            element += 1
            response = (call.rerun(zeros) - constant).flatten()
            element -= 1
            rows.append(response.nonzero().flatten())
            values.append(response[rows[-1]])
        columns = torch.arange(size).repeat_interleave(torch.tensor([len(each) for each in rows]))
        block = Sparse((constant.numel(), size), torch.cat(rows), columns, torch.cat(values))
        factor = Factor(tuple(range(x.ndim)), tuple(range(constant.dim())), block)
        terms.append(x.linear(make_map(x.shape, constant.shape, [factor])))
    return sum(terms[1:], terms[0]) + constant
