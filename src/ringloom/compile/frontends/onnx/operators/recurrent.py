"""The recurrent operators, unrolled over the sequence."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import OPERATORS, Operator, tensor
from ringloom.errors import CaptureError


def _recurrence(cell: Callable[..., Sequence[Tensor]], states: int) -> Operator:
    """`cell` takes the input's share of the gates, the recurrent weights and biases, and the states."""

    def apply(
        x: Any,
        w: Any,
        r: Any,
        b: Any = None,
        lengths: Any = None,
        *initial: Any,
        hidden_size: int,
        direction: str = "forward",
        layout: int = 0,
        **options: Any,
    ) -> Any:
        if lengths is not None or len(initial) > states:
            raise CaptureError("it has sequence lengths or peepholes")
        x, w, r, b = map(tensor, (x, w, r, b))
        starts = [*map(tensor, initial), *[None] * (states - len(initial))]
        if layout:  # the batch comes first
            x = x.transpose(0, 1)
            starts = [None if start is None else start.transpose(0, 1) for start in starts]
        runs = []
        for side in range(len(w)):
            input_bias, state_bias = (w.new_zeros(2 * w.shape[1]) if b is None else b[side]).chunk(2)
            state: Sequence[Tensor] = [x.new_zeros(x.shape[1], hidden_size) if s is None else s[side] for s in starts]
            order = -1 if side or direction == "reverse" else 1
            hidden = []
            for gates in F.linear(x, w[side], input_bias).unbind()[::order]:
                state = cell(gates, r[side], state_bias, *state, **options)
                hidden.append(state[0])
            runs.append((torch.stack(hidden[::order]), *state))
        # The directions are the second axis of the whole sequence, and the first of each last state.
        y, *last = (torch.stack(each, 0 if at else 1) for at, each in enumerate(zip(*runs, strict=True)))
        return (y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)) if layout else (y, *last)

    return apply


def _lstm(gates: Tensor, r: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> Sequence[Tensor]:
    i, o, f, g = (gates + F.linear(h, r, bias)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(gates: Tensor, r: Tensor, bias: Tensor, h: Tensor, linear_before_reset: int = 0) -> Sequence[Tensor]:
    given, own = gates.chunk(3, -1), F.linear(h, r, bias).chunk(3, -1)
    update, reset = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
    recurrent = reset * own[2] if linear_before_reset else F.linear(reset * h, r.chunk(3)[2], bias.chunk(3)[2])
    return [torch.lerp((given[2] + recurrent).tanh(), h, update)]


OPERATORS["RNN"] = _recurrence(lambda gates, r, bias, h: [(gates + F.linear(h, r, bias)).tanh()], 1)
OPERATORS["GRU"] = _recurrence(_gru, 1)
OPERATORS["LSTM"] = _recurrence(_lstm, 2)
