"""Fits against known optima, the error budget, and the limits of both."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.polynomial.chebyshev import chebder, chebval
from torch import nn

import ringloom as rl
from ringloom.compile.tensor import chebyshev, records
from ringloom.compile.tensor.approximation.reference import Reference
from ringloom.compile.tensor.approximation.sign import step_stages
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import facts_of
from tests.compile.tensor.clear import assert_close, depth, prepare, run

BERNSTEIN = 0.2801694


def test_a_series_and_its_gradient_match_numpy_inside_and_outside():
    coefficients = torch.randn(200, dtype=torch.float64) / torch.arange(1, 201) ** 2
    x = torch.linspace(-1.0001, 1.0001, 3001, dtype=torch.float64).requires_grad_()
    y = chebyshev.Series(coefficients)(x)
    y.sum().backward()
    points, series = x.detach().numpy(), coefficients.numpy()
    np.testing.assert_allclose(y.detach().numpy(), chebval(points, series), atol=1e-7)
    np.testing.assert_allclose(x.grad.numpy(), chebval(points, chebder(series)), atol=1e-3)


def test_the_minimax_fit_of_abs_is_near_bernsteins_constant():
    values = chebyshev.nodes(8192).abs()
    series = chebyshev.minimax(values, torch.ones_like(values), 127)
    x = np.linspace(-1, 1, 20_001)
    assert BERNSTEIN <= 126 * np.abs(chebval(x, series.numpy()) - np.abs(x)).max() < 1.15 * BERNSTEIN


@pytest.mark.parametrize(("gap", "error"), [(0.2, 1e-2), (1e-3, 1e-4), (1e-6, 1e-7)])
def test_a_step_holds_with_the_worst_error_at_every_stage(gap, error):
    for sign in (-1, 1):
        x = np.geomspace(gap, 0.99, 50_000)
        for stage in step_stages(gap, error):
            assert np.abs(x).max() <= 1
            x = chebval(x + sign * stage.margin, stage.coefficients.numpy())
        assert np.abs(x - 1).max() <= error * 1.01


@pytest.mark.parametrize("function", [F.relu, torch.tanh, torch.sqrt])
@pytest.mark.parametrize("tolerance", [1e-2, 3e-4])
def test_the_tolerance_holds_on_the_whole_range(function, tolerance):
    low = 0 if function is torch.sqrt else -3
    x = torch.linspace(low, 3, 4001, dtype=torch.float64)
    assert_close(prepare(function, x, ranges=(low, 3), tolerance=tolerance), function, x)


def test_a_close_relu_goes_through_a_step_function():
    x = torch.linspace(-1, 1, 2001, dtype=torch.float64) ** 5
    compilation = prepare(F.relu, x, ranges=(-1, 1), tolerance=1e-5)
    assert_close(compilation, F.relu, x)
    assert records.attached(compilation, Reference).fits[0].breaks


def test_a_looser_tolerance_and_a_lighter_weight_take_fewer_levels():
    x = torch.rand(2, 5)
    loose, tight = (prepare(torch.tanh, x, ranges=(-4, 4), tolerance=tolerance) for tolerance in (1e-1, 1e-5))
    assert depth(loose) + 2 <= depth(tight)
    heavy, light = records.attached(
        prepare(lambda x: x[0].tanh() + 1e-3 * x[1].tanh(), x, ranges=(-4, 4)), Reference
    ).fits
    assert light.depth + 2 <= heavy.depth


def test_a_network_meets_its_tolerance_on_new_inputs():
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 16), nn.SiLU(), nn.Linear(16, 4))
    compilation = prepare(model, torch.rand(50, 20), calibration=torch.randn(500, 20), tolerance=1e-2)
    x, (result,) = torch.randn(50, 20), records.read(compilation, Signature).results
    error = (run(compilation, x)[0] - model(x)).abs().max()
    assert error <= result.approximation <= 16 * error


def test_a_margin_ends_where_the_function_explodes():
    def function(x):
        return (x**6).exp()

    x = torch.rand(24, 20) ** 8 * 1.3
    assert_close(prepare(function, x[0], calibration=x), function, x[0])


def test_sensitivity_is_the_norm_of_the_worst_row():
    weight = torch.tensor([[3.0, 4.0], [0.1, 0.1]])
    compilation = prepare(lambda x: weight @ x, torch.rand(2), ranges=(-1, 1), atol=0.01)
    (argument,) = records.read(compilation, Signature).arguments
    assert facts_of(compilation.program.function().args[0]).sensitivity == pytest.approx(500 * argument.unit)


def test_integers_compare_exactly():
    def function(x):
        return x > 2, x >= 2, x == 3

    x = torch.arange(6)
    compilation = prepare(function, x, ranges=(0, 5))
    assert_close(compilation, function, x)
    assert not records.read(compilation, Signature).notes


def test_the_reference_names_an_overrun_layer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
    nn.init.ones_(model[0].weight)
    reference = records.attached(prepare(model, torch.rand(1), calibration=torch.randn(100)), Reference)
    assert not any(row.overrun for row in reference.compare([torch.zeros(1)]))
    linear, tanh = reference.compare([torch.full((1,), 50.0)])
    assert (linear.layer, linear.error, linear.overrun) == ("0.Linear", 0, "")
    assert tanh.error > 1 and "outside the fitted" in tanh.overrun


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: 1 / x, {"ranges": (-1, 1)}, r"x\^-1 is infinite somewhere in \[-1, 1\]"),
        (torch.log, {"ranges": (0, 1)}, "log is infinite"),
        (lambda x: 1 / x, {"calibration": torch.tensor([-1.0, 2, 3])}, "spans in calibration"),
        (torch.sqrt, {"ranges": (-1, 1)}, "NaN or infinity on inputs from the ranges"),
        (torch.sqrt, {"ranges": (0, 1), "tolerance": 1e-6}, r"the best is about tolerance=0\.000[1-3]"),
    ],
)
def test_what_cannot_be_approximated(function, options, message):
    with pytest.raises(rl.PlanningError, match=message):
        prepare(function, torch.rand(3), **options)
