"""Seeded random functions of two tensors, made of the supported operations."""

import random

import torch
import torch.nn.functional as F

import ringloom as rl


def _dense(pick, x):
    weight, bias = torch.randn(pick.choice([1, 2, 3, 5]), x.shape[-1]) / x.shape[-1] ** 0.5, torch.randn(())
    return lambda x, other: F.linear(x, weight) + bias


def _convolution(pick, x):
    weight, stride = torch.randn(pick.choice([1, 2, 3]), x.shape[-2], 3) / 2, pick.choice([1, 2])
    return lambda x, other: F.conv1d(x, weight, stride=stride, padding=1)


def _scaling(pick, x):
    factor = torch.randn(pick.choice([(), x.shape[-1:], (x.shape[-2], 1)])) * pick.choice([0.01, 1, 1, 30])
    return lambda x, other: x * factor


def _rearrangement(pick, x):
    axis = pick.choice([-1, -2])
    return pick.choice(
        [
            lambda x, other: x.mT,
            lambda x, other: x.roll(1, axis),
            lambda x, other: x.flip(axis)[..., ::2],
            lambda x, other: F.pad(x, (1, 0), value=0.5),
            lambda x, other: x.reshape(x.shape[0], x.shape[2], x.shape[1]),
            lambda x, other: x.cumsum(axis),
            lambda x, other: x.mean(axis, keepdim=True),
            lambda x, other: x - x.mean(axis, keepdim=True),
            lambda x, other: torch.cat([x, other.mean() * x], axis),
        ]
    )


def _join(pick, x):
    combine = pick.choice([torch.add, torch.sub, torch.mul])

    def step(x, other):
        if other.shape == x.shape:
            return combine(x, other)
        return x @ other if x.shape[-1] == other.shape[-2] else combine(x, other.mean((1, 2), keepdim=True))

    return step


def _function(pick, x):
    size = x.abs().max().item() or 1.0
    function = pick.choice([torch.square, torch.neg, torch.tanh, torch.sigmoid, F.silu, F.gelu, F.relu, torch.exp])
    return lambda x, other: function(x * (2 / size))


def _loop(pick, x):
    size, rounds = x.abs().max().item() or 1.0, pick.choice([2, 3])
    return lambda x, other: rl.repeat(rounds, lambda y: y * x * (0.3 / size) + x.roll(1, -1), x)


_STEPS = [_dense, _convolution, _scaling, _rearrangement, _rearrangement, _join, _join, _function, _function, _loop]


def random_model(seed, length=6):
    """A function, and a function that draws inputs for it."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    shape, size = (pick.choice([1, 2]), pick.choice([1, 2, 3]), pick.choice([3, 7])), pick.choice([0.1, 1, 50])

    def draw():
        return size * (torch.rand(shape) * 2 - 1), torch.rand(shape)

    values, steps = list(draw()), []
    while len(steps) < length:
        first, second = len(values) - pick.choice([1, 1, 2]), pick.randrange(len(values))
        step = pick.choice(_STEPS)(pick, values[first])
        value = step(values[first], values[second])
        # PyTorch's own float32 result is no reference where nearly everything cancels.
        if value.abs().max() > 1e-4 * values[first].abs().max():
            steps.append((step, first, second))
            values.append(value)

    def function(*inputs):
        values = list(inputs)
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return values[-1], values[-2]

    return function, draw
