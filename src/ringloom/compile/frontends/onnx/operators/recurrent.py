"""The recurrent operators, unrolled over the sequence."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import OPERATORS, Operator, chosen, fixed, tensor

# Each activation, with the parameters that it takes from the node's lists.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


class _Direction(NamedTuple):
    """What a cell needs of one direction: the recurrent weights and biases, the activations and any peepholes."""

    weights: Tensor
    bias: Tensor
    activations: Sequence[Operator]
    clipped: Operator
    peepholes: Tensor | None


def _activations(names: Sequence[str], **parameters: Iterator[float]) -> Iterator[Operator]:
    spellings = {name.lower(): name for name in _ACTIVATIONS}
    for name in names:
        name = spellings.get(name.lower(), name)
        own = {key: next(parameters[key], None) for key in chosen(_ACTIVATIONS, name, "activation")}
        yield functools.partial(OPERATORS[name], **{key: value for key, value in own.items() if value is not None})


def _recurrence(cell: Callable[..., Sequence[Tensor]], states: int, usual: list[str]) -> Operator:
    """`cell` takes the input's part of the gates, a `_Direction`, and the states. `usual` are its activations."""

    def apply(
        x: Any,
        w: Any,
        r: Any,
        b: Any = None,
        lengths: Any = None,
        *others: Any,
        activation_alpha: Any = (),
        activation_beta: Any = (),
        activations: Any = None,
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        layout: int = 0,
        **options: Any,
    ) -> Any:
        x, w, r, b = map(tensor, (x, w, r, b))
        optional = [tensor(others[at]) if at < len(others) else None for at in range(states + 1)]
        starts, peepholes = optional[:-1], optional[-1]
        if layout:  # the batch comes first
            x = x.transpose(0, 1)
            starts = [None if start is None else start.transpose(0, 1) for start in starts]
        names = activations or usual * len(w)
        functions = list(_activations(names, alpha=iter(activation_alpha), beta=iter(activation_beta)))
        is_within = np.arange(len(x))[:, None, None] < np.reshape(
            len(x) if lengths is None else fixed(lengths), (-1, 1)
        )
        runs = []
        for side in range(len(w)):
            input_bias, state_bias = (w.new_zeros(2 * w.shape[1]) if b is None else b[side]).chunk(2)
            own = _Direction(
                weights=r[side],
                bias=state_bias,
                activations=functions[side * len(usual) :][: len(usual)],
                clipped=lambda gate: gate if clip is None else gate.clamp(-clip, clip),
                peepholes=None if peepholes is None else peepholes[side],
            )
            state = [x.new_zeros(x.shape[1], r.shape[-1]) if start is None else start[side] for start in starts]
            order = -1 if side or direction == "reverse" else 1
            hidden = []
            for gates, within in list(zip(F.linear(x, w[side], input_bias).unbind(), is_within, strict=True))[::order]:
                # Beyond its length, a sequence keeps its state and gives zeros.
                new = cell(gates, own, *state, **options)
                state = [OPERATORS["Where"](within, *pair) for pair in zip(new, state, strict=True)]
                hidden.append(OPERATORS["Where"](within, state[0], x.new_zeros(())))
            runs.append((torch.stack(hidden[::order]), *state))
        # The directions are the second axis of the whole sequence, and the first of each last state.
        y, *last = (torch.stack(each, 0 if at else 1) for at, each in enumerate(zip(*runs, strict=True)))
        return (y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)) if layout else (y, *last)

    return apply


def _rnn(gates: Tensor, own: _Direction, h: Tensor) -> Sequence[Tensor]:
    return [own.activations[0](own.clipped(gates + F.linear(h, own.weights, own.bias)))]


def _lstm(gates: Tensor, own: _Direction, h: Tensor, c: Tensor, input_forget: int = 0) -> Sequence[Tensor]:
    squash, candidate, output = own.activations

    def gate(total: Tensor, at: int, cell: Tensor) -> Tensor:
        return squash(own.clipped(total if own.peepholes is None else total + own.peepholes.chunk(3)[at] * cell))

    i, o, f, g = (gates + F.linear(h, own.weights, own.bias)).chunk(4, -1)
    admitted = gate(i, 0, c)
    c = (1 - admitted if input_forget else gate(f, 2, c)) * c + admitted * candidate(own.clipped(g))
    return gate(o, 1, c) * output(c), c


def _gru(gates: Tensor, own: _Direction, h: Tensor, linear_before_reset: int = 0) -> Sequence[Tensor]:
    squash, candidate = own.activations
    given, recurrent = gates.chunk(3, -1), F.linear(h, own.weights, own.bias).chunk(3, -1)
    update, reset = (squash(own.clipped(given[at] + recurrent[at])) for at in (0, 1))
    if linear_before_reset:
        kept = reset * recurrent[2]
    else:
        kept = F.linear(reset * h, own.weights.chunk(3)[2], own.bias.chunk(3)[2])
    return [torch.lerp(candidate(own.clipped(given[2] + kept)), h, update)]


OPERATORS["RNN"] = _recurrence(_rnn, 1, ["Tanh"])
OPERATORS["GRU"] = _recurrence(_gru, 1, ["Sigmoid", "Tanh"])
OPERATORS["LSTM"] = _recurrence(_lstm, 2, ["Sigmoid", "Tanh", "Tanh"])
