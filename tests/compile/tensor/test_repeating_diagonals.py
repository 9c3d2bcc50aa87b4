"""Rewrites that keep a layer's diagonals short, and merges that would not."""

import pytest
import torch
import torch.nn.functional as F

import ringloom as rl
import ringloom.compile as fc
from ringloom.compile.tensor import unfold_convolutions
from ringloom.compile.tensor.emitter import material_of
from ringloom.compile.tensor.maps.blocks import Convolution, Dense
from ringloom.compile.tensor.unfold_convolutions import UnfoldConvolutionsPass
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.pipeline import Pipeline
from tests.circuit import running
from tests.compile.tensor.clear import assert_close, operations, prepare


def layers(compilation):
    maps = (material_of(op, compilation.material_bindings) for op in operations(compilation, LinearOp))
    return [each for each in maps if each.weighted]


def convolved(kernel, **options):
    torch.manual_seed(0)
    weight, before, after = torch.randn(6, 4, *kernel).double(), torch.rand(4, 1, 1) + 1, torch.rand(6, 1, 1) + 1
    return lambda x: F.conv2d(x * x * before, weight, **options) * after


@pytest.mark.parametrize(
    ("kernel", "options", "is_unfolded"),
    [
        ((3, 3), {"padding": 1}, True),
        ((1, 5), {"padding": (0, 2)}, True),
        ((3, 2), {"padding": (2, 0), "dilation": (2, 1)}, True),
        ((3, 3), {"padding": 1, "stride": 2}, False),
        ((3, 3), {}, False),
    ],
)
def test_an_unfolded_convolution_is_the_same_map(kernel, options, is_unfolded, monkeypatch):
    monkeypatch.setattr(unfold_convolutions, "_LEAST_RESULT", 0)
    function, x = convolved(kernel, **options), torch.rand(2, 4, 8, 16, dtype=torch.float64)
    compilation = Pipeline((UnfoldConvolutionsPass(0),)).run(prepare(function, x, ranges=(0, 1)))
    assert_close(compilation, function, x)
    ((block,),) = (each.weighted for each in layers(compilation))
    assert isinstance(block, Dense if is_unfolded else Convolution)


def test_an_unfolded_convolution_is_right_under_encryption(monkeypatch):
    monkeypatch.setattr(unfold_convolutions, "_LEAST_RESULT", 0)
    function, x = convolved((3, 3), padding=1), torch.rand(1, 4, 8, 8, dtype=torch.float64)
    pipeline = fc.default_circuit_pipeline().after("fold-scales", UnfoldConvolutionsPass(0))
    circuit = rl.build(function, x, ranges=(0, 1), security=None, pipeline=pipeline)
    assert (running.run(circuit, x) - function(x)).abs().max() <= circuit.report().allowed[0]


def test_one_token_of_many_is_picked_before_a_large_layer():
    weight, x = torch.randn(128, 128, dtype=torch.float64), torch.rand(32, 128, dtype=torch.float64)
    compilation = prepare(function := lambda x: (x * x.roll(1, 0))[5] @ weight + (x * x).sum(), x, ranges=(0, 1))
    assert_close(compilation, function, x)
    assert [each.input_shape for each in layers(compilation)] == [(128,)]


def test_the_client_gathers_patches_that_the_model_flattens(monkeypatch):
    monkeypatch.setattr("ringloom.compile.tensor.scaling.merging._LARGE", 100)
    weight, x = torch.randn(8, 3, 3, 3, dtype=torch.float64), torch.rand(1, 3, 21, 21, dtype=torch.float64)

    def function(x):
        return F.conv2d(x, weight, stride=3).flatten(2).transpose(1, 2) ** 2

    circuit = rl.build(function, x, ranges=(0, 1), security=None)
    assert circuit.interface.inputs[0].layout.gather
    assert (running.run(circuit, x) - function(x)).abs().max() <= circuit.report().allowed[0]
