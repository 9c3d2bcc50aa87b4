"""Ordinary PyTorch and ordinary data that are easy to get slightly wrong."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import ringloom as rl
from ringloom.compile.analysis import sensitivity
from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.tensor import records
from ringloom.compile.tensor.signature import Signature
from tests.circuit.matching import assert_matches_torch
from tests.compile.tensor.clear import assert_close, prepare

X = torch.linspace(-2, 2, 6, dtype=torch.float64).reshape(2, 3)
KEPT = torch.tensor([True, False, True])
MEANS = torch.tensor([140.0, 141.0, 142.0], dtype=torch.float64)


def views_changed_in_place(x):
    y = x * 1
    row, part = y[0], y[:, :2]
    y.t_()[0] += 1
    y.unsqueeze_(0).mul_(3)
    return y, row, part


def assignment_under_a_mask(x):
    y, rows = x.clone(), x.clone()
    y[x < 0] = 7
    rows[x[:, 0] > 0] = -1
    return y, rows


def nested_state_in_another_order(x):
    def body(state):
        return ({"b": state[0]["b"] + state[0]["a"], "a": state[0]["a"] / 2},)

    (state,) = rl.repeat(3, body, ({"a": x, "b": x * x},))
    return state["a"], state["b"]


def autograd(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x.tanh() * x).sum(), x)[0]


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", KEPT.clone())
        self.register_buffer("doubles", torch.tensor(True))

    def forward(self, x):
        return x[:, self.kept] * (2 if self.doubles else 1)


def grad_of(loss):
    return torch.func.grad(lambda x: loss(x).sum())


FUNCTIONS = {
    "views changed in place": views_changed_in_place,
    "assignment under a mask": assignment_under_a_mask,
    "nested state": nested_state_in_another_order,
    "autograd": autograd,
    "buffers as mask and flag": Buffers(),
    "constant masks": lambda x: (x[:, KEPT], x[0][KEPT]),
    "a large bias is no mask": lambda x: ((x[:, :1] + 141) * MEANS - MEANS**2 / 2).softmax(-1),
    "masks": lambda x: ((x + ~KEPT * -1e4).softmax(-1), x.masked_fill(~KEPT, -1e9).softmax(-1)),
    "softplus with a threshold": lambda x: (F.softplus(x, 2, 1), grad_of(lambda x: F.softplus(x, 2, 1))(x)),
    "reductions in a decomposition": lambda x: x.cumprod(1),
    "extremes": lambda x: (*x.aminmax(dim=0), *x.aminmax()),
    "atanh and hypot": lambda x: ((x / 3).atanh(), x[0].hypot(x[1])),
    "ties": lambda x: ((x >= 2) * 1.0, (x <= -2) * 1.0, (x > 2) * 1.0, (x - 2).sign()),
    "a legacy reduction": grad_of(lambda x: F.binary_cross_entropy_with_logits(x, x.detach() * 0, size_average=False)),
}


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_captured_program_is_the_function(name):
    function = FUNCTIONS[name]
    compilation = capture_circuit(function, X, ranges=(-2, 2))
    results = Evaluator(compilation.program, compilation.material_bindings).run([X[None]])
    expected = function(X.clone())
    for result, wanted in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        torch.testing.assert_close(result[0], wanted.double())


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x):
        return self.total.add_(x) * 2


class Assigner(Counter):
    def forward(self, x):
        self.total = self.total + x
        return self.total


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Counter(), "remembers nothing"),
        (Assigner(), "remembers nothing"),
        (lambda x, model=Assigner(): model(x), "remembers nothing"),  # noqa: B008
        (lambda x: x.sum(dtype=torch.int64), "rounds"),
        (lambda x: x.cumsum(0, dtype=torch.int64), "rounds"),
        (lambda x: torch.mul(x, x, out=torch.empty_like(x)), "out="),
        (lambda x: (x * torch.ones(3, requires_grad=True)).sum().backward(), r"torch\.func\.grad"),
        (lambda x: x * torch.ones(2)[torch.arange(3)], "fails on the model's constants"),
        (lambda x: x if x.sum() > 0 else -x, r"torch\.where"),
    ],
)
def test_refusals_are_one_message(function, message, capfd):
    with pytest.raises(rl.CaptureError, match=message):
        capture_circuit(function, X, ranges=(-2, 2))
    assert capfd.readouterr().err == ""


def test_a_softmax_refuses_what_would_defeat_its_mask():
    with pytest.raises(rl.PlanningError, match=r"departs is aten\.softmax"):
        prepare(lambda x: (x * 1e4 + ~KEPT * -1e4).softmax(-1), X, ranges=(-2, 2))
    with pytest.raises(rl.PlanningError, match="too wide"):
        prepare(lambda x: (x * 1e7).softmax(-1), X, ranges=(-2, 2))
    # Masks that are drawn at random hide a whole row.
    with pytest.raises(rl.PlanningError, match=r"departs is aten\.softmax"):
        prepare(lambda x, mask: x.masked_fill(mask, -1e9).softmax(-1), (X, KEPT), ranges=(0, 1), public=[1])


def test_a_module_in_a_closure_keeps_nothing_from_the_trace():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    model = Remembering(3, 2).double()
    capture_circuit(lambda x: model(x), X, ranges=(-2, 2))
    assert not hasattr(model, "last")


@pytest.mark.parametrize("as_module", [False, True])
def test_buffers_that_functional_call_swaps_are_no_state(as_module):
    class Swapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3).double().eval()

        def forward(self, x):
            return torch.func.functional_call(self.norm, {"running_mean": self.norm.running_mean + 1}, x)

    model = Swapping()
    assert_close(prepare(model if as_module else lambda x: model(x), X, ranges=(-2, 2)), model, X)
    assert not model.norm.running_mean.any()


def test_ties_fall_on_the_side_that_torch_puts_them():
    def function(x):
        return (x > 0).float(), (x >= 0.1).float(), torch.where(x <= 2, x, -x)

    assert_matches_torch(function, torch.tensor([0.0, 0.1, 2.0, 3.0]), ranges=(0, 3), tolerance=1e-2)


def test_a_wide_gap_is_stated():
    (note,) = records.read(prepare(lambda x: (x + x.flip(0) > 2000).float(), X, ranges=(0, 2000)), Signature).notes
    # The three comparisons of a row share the gap that two would have, which is 1e-3 of their range.
    assert "undecided within 0.649 of" in note


def test_a_constant_column_has_a_deviation_of_zero():
    tables = torch.randn(16, 20, 3) * KEPT + 5
    assert_close(prepare(lambda x: x.std(0), tables[0], calibration=tables), lambda x: x.std(0), tables[0])


def test_a_pole_next_to_an_input_is_not_left_out():
    x = torch.tensor([0.0, 1.0, 3e4])
    assert_close(prepare(torch.log1p, x, ranges=(0, 3e4), tolerance=1e-2), torch.log1p, x)


def test_ranges_cover_a_sum_of_public_values():
    def function(x, weights):
        return (x * weights.sum() / 20).tanh()

    inputs = torch.ones(4), torch.ones(100)
    assert_close(prepare(function, inputs, ranges=(-1, 1), public=[1]), function, *inputs)


def test_large_samples_do_not_hide_how_much_a_function_matters(monkeypatch):
    def function(weight, x):
        return weight * x.rsqrt()

    monkeypatch.setattr(sensitivity, "_WORK", 1)
    samples = [(torch.tensor([weight]), torch.tensor([x])) for weight, x in ((0.01, 1.0), (1.0, 4.0), (1.0, 9.0))]
    compilation = prepare(function, samples[0], calibration=samples)
    for x in torch.linspace(1, 9, 17):
        assert_close(compilation, function, torch.ones(1), x[None])


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_change_the_plan(mode):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), X.float()
    with mode():
        errors = rl.build(model, x, ranges=(-2, 2), security=None).report().errors
    assert errors == rl.build(model, x, ranges=(-2, 2), security=None).report().errors


def test_calibration_pairs_dicts_by_key_and_reads_a_dataset():
    def highs(function, example, calibration):
        arguments = records.read(capture_circuit(function, example, calibration=calibration), Signature).arguments
        return [argument.high.max() < 10 for argument in arguments]

    for calibration in ([OrderedDict(b=X * 100, a=X)], {"b": X * 100, "a": X}):
        assert highs(lambda d: d["a"] + d["b"], {"a": X, "b": X}, calibration) == [True, False]
    assert highs(torch.neg, X.to("meta"), TensorDataset(X, torch.tensor([100, 200]))) == [True]


def test_nested_inputs_and_odd_arrays():
    circuit = rl.build(lambda pair, z: pair[0] * pair[1] - z, ((X, X), X), ranges=(-2, 2), security=None)
    assert torch.allclose(circuit.simulate((X, X.numpy().astype(">f8")), X), X * X - X, atol=1e-2)
    with pytest.raises(rl.InputError, match="by position"):
        circuit.simulate({"a": X, "b": X}, X)
    with pytest.raises(rl.InputError, match="masked"):
        circuit.simulate(X, X, np.ma.masked_less(X.numpy(), 0))


def test_training_on_after_build_changes_no_circuit():
    model = nn.Linear(3, 2).double()
    circuit, expected = rl.build(model, X, ranges=(-2, 2), security=None), model(X).detach()
    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    for _ in range(2):
        model(X).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        assert torch.allclose(client.decrypt(server(client.encrypt(X))), expected, atol=1e-3)
