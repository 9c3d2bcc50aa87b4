"""Spells an ATen call that has no rule in simpler calls, by torch's own decompositions."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ringloom.compile.frontends.model.rules.table import Call, Complex, widest
from ringloom.compile.tensor.emitter import Traced
from ringloom.support.torch_private import decomposition_table, pytree


def _lstm_cell(
    x: Tensor, state: list[Tensor], weight: Tensor, recurrent: Tensor, *biases: Tensor
) -> tuple[Tensor, Tensor]:
    gates = F.linear(x, weight, *biases[:1]) + F.linear(state[0], recurrent, *biases[1:])
    admit, forget, new, emit = gates.chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_cell(x: Tensor, state: Tensor, weight: Tensor, recurrent: Tensor, *biases: Tensor) -> Tensor:
    given, kept = F.linear(x, weight, *biases[:1]).chunk(3, -1), F.linear(state, recurrent, *biases[1:]).chunk(3, -1)
    new = (given[2] + (given[0] + kept[0]).sigmoid() * kept[2]).tanh()
    return new + (given[1] + kept[1]).sigmoid() * (state - new)


# Torch's own cells write each gate back into one tensor, which would put the gates in a row and triple the depth.
_CELLS: dict[str, Callable[..., object]] = {"lstm_cell": _lstm_cell, "gru_cell": _gru_cell}


def decompose(call: Call, encrypted: bool) -> GraphModule | None:
    """A graph of other calls that takes `call.tensors`, if torch knows one."""
    leaves, nesting = pytree.tree_flatten((call.args, call.kwargs))
    spelled = _CELLS.get(call.name) or decomposition_table.get(call.op, call.op)

    def function(*tensors: Tensor) -> object:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Tensor | Traced | Complex) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, nesting)
        return spelled(*args, **kwargs)

    # In float64 no backend offers a fused kernel, which would hide the steps.
    dtypes = map(widest, call.dtypes) if encrypted else call.dtypes
    examples = [torch.empty(tensor.shape, dtype=dtype) for tensor, dtype in zip(call.tensors, dtypes, strict=True)]
    try:
        with warnings.catch_warnings(action="ignore"):
            module = make_fx(function, tracing_mode="fake")(*examples)
    except Exception:
        return None
    return None if call.op in {node.target for node in module.graph.nodes} else module
