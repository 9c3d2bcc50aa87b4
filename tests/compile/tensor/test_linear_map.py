"""Linear maps against the dense matrices of the PyTorch calls that they stand for."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from ringloom.compile.tensor.maps.blocks import Convolution, Dense, Identity, Ones
from ringloom.compile.tensor.maps.compose import compose, scale_inputs, scale_outputs
from ringloom.compile.tensor.maps.constructors import (
    axis_map,
    broadcast_map,
    gather_map,
    make_map,
    permute_map,
    reshape_map,
)
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Stride

SHAPE = (2, 4, 3, 5)


def numbers(shape):
    return torch.arange(math.prod(shape)).reshape(shape)


def matrix(linear):
    rows, columns, values = linear.entries()
    assert len(values) <= linear.count
    result = torch.zeros(math.prod(linear.output_shape), math.prod(linear.input_shape), dtype=torch.float64)
    result[rows, columns] = values
    return result


def makers():
    """Functions from a shape of rank 4 to a map and the call that it stands for."""

    def gather(move):
        return lambda shape: (gather_map(shape, move(numbers(shape) + 1) - 1), move)

    def convolution(shape):
        groups = math.gcd(shape[1], 2)
        weight = torch.randn(2, shape[1] // groups, 2, 3, dtype=torch.float64)
        block = Convolution(weight, shape[2:], (1, 2), (2, 1), (2, 1), groups)
        factors = [Factor((0,), (0,), Identity(shape[0])), Factor((1, 2, 3), (1, 2, 3), block)]
        linear = make_map(shape, (shape[0], *block.output_shape), factors)
        return linear, lambda x: F.conv2d(x, weight, None, (1, 2), (2, 1), (2, 1), groups)

    def dense(shape):
        weight = torch.randn(3, shape[3], dtype=torch.float64)
        return axis_map(shape, {3: Dense(weight)}), lambda x: x @ weight.T

    return [
        convolution,
        dense,
        gather(lambda x: F.pad(x[:, :, ::2], (1, 0, 0, 0, 1, 1))),
        gather(lambda x: x.flip(0).tril()),
        gather(lambda x: x[:, -1:].roll(1)),
        lambda shape: (permute_map(shape, (3, 0, 2, 1)), lambda x: x.permute(3, 0, 2, 1)),
        lambda s: (reshape_map(s, (1, s[0] * s[1], 1, s[2] * s[3])), lambda x: x.reshape(1, s[0] * s[1], 1, -1)),
        lambda shape: (axis_map(shape, {2: Ones(3, shape[2])}), lambda x: x.sum(2, True).expand(-1, -1, 3, -1)),
    ]


@pytest.mark.parametrize(("inner", "outer"), list(itertools.product(makers(), repeat=2)))
def test_products_scalings_and_saving(inner, outer):
    first, apply_first = inner(SHAPE)
    second, apply_second = outer(first.output_shape)
    x = torch.randn(SHAPE, dtype=torch.float64)
    before, after = torch.randn(4, 1, 1).double(), torch.randn(second.output_shape[-1]).double()
    linear = scale_outputs(scale_inputs(compose(first, second), before), after)
    linear = LinearMap.from_tensors(linear.to_tensors())
    expected = apply_second(apply_first(x * before)) * after
    torch.testing.assert_close(linear.apply(x), expected)
    torch.testing.assert_close(matrix(linear) @ x.flatten(), expected.flatten())


@pytest.mark.parametrize("maker", makers())
@pytest.mark.parametrize("shape", [(), (5,), (4, 1, 1), (2, 1, 3, 1), SHAPE])
def test_the_image_of_a_tensor_that_broadcasts(maker, shape):
    linear, apply = maker(SHAPE)
    x = torch.randn(shape, dtype=torch.float64)
    torch.testing.assert_close(linear.apply_broadcast(x).expand(linear.output_shape), apply(x.expand(SHAPE)))


def test_a_gather_keeps_its_batch_axis_and_its_strides():
    source = F.pad(numbers((7, 2, 6, 6))[:, :, ::2, 1::3], (0, 0, 0, 0, 1, 1), value=-1)
    linear = gather_map((7, 2, 6, 6), source)
    assert [(factor.inputs, factor.outputs) for factor in linear.factors] == [((axis,), (axis,)) for axis in range(4)]
    assert isinstance(linear.factors[0].block, Identity)
    assert {Stride(2, 2, 2), Stride(3, 3, 3)} <= set(linear.strides)


def test_a_broadcast_of_a_million_rows_lists_nothing():
    linear = broadcast_map((30,), (10**6, 30))
    assert linear.count == 30 * 10**6
    assert sum(tensor.numel() for tensor in linear.to_tensors().values()) < 30
