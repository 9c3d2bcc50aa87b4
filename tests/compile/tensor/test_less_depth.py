"""What the samples let softmax and normalisation do without."""

from functools import reduce

import pytest
import torch
import torch.nn.functional as F

from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.ops.one_hot import Indices
from ringloom.compile.tensor import records
from ringloom.compile.tensor.approximation import budget
from ringloom.compile.tensor.approximation.reference import Reference
from ringloom.compile.tensor.signature import Signature
from tests.compile.tensor.clear import depth, prepare, run


def prepared(function, x, tolerance=2e-2):
    """Calibrated on all the samples but the last, on which it has to be right."""
    compilation = prepare(function, x[0], calibration=list(x[:-1]), tolerance=tolerance)
    (result,) = records.read(compilation, Signature).results
    assert ((run(compilation, x[-1])[0] - function(x[-1])).abs() <= result.allowed).all()
    return compilation


def fits(compilation):
    return records.attached(compilation, Reference).fits


def test_what_all_keys_share_widens_no_range():
    torch.manual_seed(0)
    x, shared = torch.randn(41, 1, 4, 48, 16, dtype=torch.float64), 10 * torch.randn(4, 1, 16, dtype=torch.float64)
    plain, shifted = (
        prepared(lambda x, w=w: F.scaled_dot_product_attention(x, x.roll(1, 1) / 2 + w, x), x) for w in (0, shared)
    )
    assert len(fits(shifted)) == len(fits(plain)) == 2
    assert depth(shifted) <= depth(plain) + 1


def test_a_large_mean_is_taken_off_before_the_square():
    torch.manual_seed(0)
    x = torch.randn(41, 1, 6, 24, dtype=torch.float64)
    near, far = (prepared(lambda x: F.layer_norm(x, [24]), x + mean) for mean in (0, 1000))
    assert depth(near) - fits(near)[0].depth < depth(far) - fits(far)[0].depth


def test_a_token_that_always_stands_out_widens_no_range():
    torch.manual_seed(0)
    x = torch.randn(41, 1, 6, 64, dtype=torch.float64) * torch.tensor([30.0, 1, 1, 1, 1, 1])[:, None]
    (fit,) = fits(prepared(lambda x: F.layer_norm(x, [64]), x))
    assert fit.high < 40 * fit.low


def test_a_deep_network_keeps_its_tolerance_on_rare_inputs(monkeypatch):
    """The gain on all its errors has a long tail, and the calibration shows only the start of that."""
    monkeypatch.setattr(budget, "_SAMPLES", 16)
    torch.manual_seed(0)
    gains = (1 - torch.arange(64.0) / 64) ** -0.5
    x = torch.cat([torch.rand(64, 1, 1, 8), gains.reshape(-1, 1, 1, 1)], 3).double()[:, 0]

    def function(x):
        angles = [x[:, :8] * (5 + step) + step for step in range(8)]
        zero = sum(torch.sin(2 * a) - 2 * torch.sin(a) * torch.cos(a) for a in angles)
        return x[:, :8] + zero * x[:, 8:]

    compilation = prepare(function, x[0], calibration=list(x), tolerance=2e-2)
    (result,) = records.read(compilation, Signature).results
    rare = torch.cat([torch.rand(50, 1, 8), torch.full((50, 1, 1), 40.0)], 2).double()
    assert max(((run(compilation, row)[0] - function(row)).abs() / result.allowed).max() for row in rare) <= 1


def test_calibration_never_writes_out_a_long_one_hot_tensor():
    ids = torch.randint(1000, (4, 8))
    captured = capture_circuit(torch.nn.Embedding(1000, 16).eval(), ids[:1], calibration=ids)
    evaluator = Evaluator(captured.program, captured.material_bindings)
    hot = next(op for op in evaluator.block.ops if op.name.endswith("one_hot"))
    assert isinstance(evaluator.function_of(hot)(ids[:1, None].double()), Indices)


def test_one_large_channel_does_not_set_the_degree_for_all():
    torch.manual_seed(0)
    x, kernel = torch.randn(81, 1, 2, 6, 6, dtype=torch.float64), torch.randn(8, 2, 3, 3, dtype=torch.float64)
    gains = torch.tensor([30.0, *[1.0] * 7], dtype=torch.float64)[:, None, None]
    even, uneven = (prepared(lambda x, g=g: (F.conv2d(x, kernel) * g).relu() / g, x) for g in (1, gains))
    assert depth(uneven) <= depth(even) + 1


@pytest.mark.parametrize("kink", [torch.relu, torch.abs, lambda x: F.leaky_relu(x - 0.3, 0.1)])
def test_a_deep_program_takes_chains_for_long_series(kink):
    torch.manual_seed(0)
    x, weights = torch.randn(101, 16, dtype=torch.float64), torch.randn(4, 16, 16, dtype=torch.float64) / 4

    def layers(count):
        return lambda x: reduce(lambda x, w: kink(x @ w), weights[:count], x)

    shallow, deep = (fits(prepared(layers(count), x, 2e-3)) for count in (2, 4))
    assert max(len(fit.coefficients) for fit in shallow) > 256 >= max(len(fit.coefficients) for fit in deep)
    assert any(fit.breaks for fit in deep)
