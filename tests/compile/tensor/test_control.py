"""Loops, branches, feedback and gradients: their capture, and ranges through them, checked in the clear."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan
from torch.func import grad, grad_and_value
from xdsl.dialects import scf

import ringloom as rl
from ringloom.compile.tensor import records
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import facts_of
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import PolynomialOp
from tests.compile.tensor.clear import assert_close, operations, prepare, run


def contract(rounds):
    return lambda x: rl.repeat(rounds, lambda x: 0.5 * x * x + 0.25, x)


def test_repeat_runs_in_plain_pytorch():
    assert rl.repeat(3, lambda state: (state[1], state[0] + state[1]), (torch.tensor(0), torch.tensor(1))) == (2, 3)
    assert contract(0)(torch.tensor(5.0)) == 5
    with pytest.raises(rl.InputError, match="fixed count"):
        contract(-1)(torch.ones(1))


def test_a_long_loop_is_no_larger_than_a_short_one():
    x = torch.rand(5)
    short, long = (prepare(contract(rounds), x, ranges=(0, 1)) for rounds in (10, 1000))
    assert len(operations(long, scf.ForOp)) == 1
    assert len(list(long.program.walk())) <= len(list(short.program.walk()))
    assert run(long, x)[0] == pytest.approx(1 - 0.5**0.5)


def test_a_loop_folds_its_constant_factor_into_the_carried_value():
    (loop,) = operations(prepare(contract(10), torch.rand(5), ranges=(0, 1)), scf.ForOp)
    assert sum(isinstance(op, semantic.Multiply) for op in loop.walk()) == 1


def test_ranges_and_sensitivities_cover_every_round():
    compilation = prepare(lambda x: rl.repeat(100, lambda total: total + x, x), torch.rand(3), ranges=(0, 1))
    (result,) = records.read(compilation, Signature).results
    assert 101 <= result.magnitude <= 140
    (loop,) = operations(compilation, scf.ForOp)
    # Noise enters the carried value in each of 100 rounds, and the result only once.
    assert facts_of(loop.body.block.args[1]).sensitivity == pytest.approx(10 * facts_of(loop.results[0]).sensitivity)


def test_a_loop_at_rest_still_gathers_noise_unless_it_contracts():
    def gathered(factor):
        def function(x, y):
            return rl.repeat(400, lambda total: total * factor + y, x)

        inputs = torch.ones(3), torch.full((3,), 1 - factor)
        (loop,) = operations(prepare(function, inputs, calibration=[inputs]), scf.ForOp)
        return facts_of(loop.body.block.args[1]).sensitivity / facts_of(loop.results[0]).sensitivity

    assert gathered(1.0) == pytest.approx(20)
    assert gathered(0.6) == pytest.approx(0.75)


def test_a_diverging_loop_asks_for_calibration():
    def function(x):
        return rl.repeat(200, lambda y: 2.5 * y * (1 - y), x)

    with pytest.raises(rl.PlanningError, match="pass calibration"):
        prepare(function, torch.rand(3), ranges=(0.1, 0.9))
    assert_close(
        prepare(function, torch.rand(3), calibration=torch.rand(30) * 0.8 + 0.1), function, torch.full((3,), 0.3)
    )


def nested(x):
    def outer(state):
        inner = rl.repeat(3, lambda y: torch.tanh(y + state["rate"] * x), state["y"])
        return {"rate": state["rate"] * 0.5, "y": inner * 0.9}

    return rl.repeat(4, outer, {"y": torch.zeros(3), "rate": torch.tensor(1.0)})["y"]


def counted(x):
    return torch.while_loop(lambda i, y: i < 6, lambda i, y: (i + 1, y * x + i), (torch.tensor(0), x))[1]


def scanned(x):
    return scan(lambda total, row: (0.5 * total + row, total * row), torch.zeros(2), x)


@pytest.mark.parametrize(
    ("function", "shape", "loops"), [(nested, (3,), 3), (counted, (3,), 1), (scanned, (11, 2), 1), (scanned, (3, 2), 0)]
)
def test_loops_match(function, shape, loops):
    x = torch.rand(shape)
    compilation = prepare(function, x, ranges=(0, 1))
    assert len(operations(compilation, scf.ForOp)) == loops
    assert_close(compilation, function, x)


def test_public_conditions_stay_branches_and_loops():
    def function(x, n):
        y = torch.cond(n > 2, lambda x: x * x, lambda x: torch.ones(3), (x,))
        return torch.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, 0.5 * y * x), (torch.tensor(0), y))[1]

    x = torch.rand(3)
    compilation = prepare(function, (x, torch.tensor(1)), ranges={0: (0, 1), 1: (0, 5)}, public=[1])
    assert len(operations(compilation, scf.IfOp)) == len(operations(compilation, scf.WhileOp)) == 1
    for n in (0, 2, 5):
        assert_close(compilation, function, x, torch.tensor(n))


def test_an_encrypted_condition_selects_and_a_constant_one_vanishes():
    flag = torch.tensor(False)

    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x * x, lambda x: -x, (x,))
        return torch.cond(flag, torch.sigmoid, lambda y: y + 1, (y,))

    compilation = prepare(function, torch.rand(3), ranges=(-1, 1))
    assert not operations(compilation, scf.IfOp)
    assert all(op.get("margin") for op in operations(compilation, PolynomialOp))
    assert "undecided within" in records.read(compilation, Signature).notes[0]
    for x in (torch.rand(3), -torch.rand(3)):
        assert_close(compilation, function, x)


def leaking(x):
    seen = []
    rl.repeat(3, lambda y: seen.append(y * 2) or y * y, x)
    return seen[-1]


def mutating(x):
    total = x * 0
    return rl.repeat(3, lambda y: total.add_(y) * y, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.while_loop(lambda y: y.sum() < 5, lambda y: (y * 2,), (x,))[0], "when to stop"),
        (lambda x: rl.repeat(2, lambda y: y[1:], x), r"shapes \[\(3,\)\] and returns \[\(2,\)\]"),
        (lambda x: rl.repeat(2, lambda state: state, (x, 1))[0], "only tensors"),
        (leaking, "through its state"),
        (mutating, "from outside in place"),
    ],
)
def test_loops_that_cannot_be_built(function, message):
    with pytest.raises(rl.CaptureError, match=message):
        prepare(function, torch.rand(3), ranges=(0, 1))


def test_feedback_is_covered_for_all_steps():
    def step(total, x):
        return total + torch.sigmoid(total / 8) * x

    x = torch.rand(4)
    compilation = prepare(step, (x, x), ranges=(0, 1), feedback={0: 0}, steps=19)
    signature = records.read(compilation, Signature)
    assert signature.results[0].unit == signature.arguments[0].unit
    got = expected = x = torch.ones(4)
    for _ in range(20):
        got, expected = run(compilation, got, x)[0], step(expected, x)
    assert expected.max() < signature.results[0].magnitude
    assert (got - expected).abs().max() < signature.results[0].allowed


LOSSES = {
    "squared": lambda w, x, y: F.mse_loss(x @ w, y),
    "logistic": lambda w, x, y: F.binary_cross_entropy_with_logits(x @ w, y),
    "logistic by hand": lambda w, x, y: F.binary_cross_entropy(torch.sigmoid(x @ w), y),
    "log sigmoid": lambda w, x, y: -F.logsigmoid((x @ w) * y).mean(),
    "soft labels": lambda w, x, y: F.cross_entropy(x @ w, y),
    "convolution": lambda w, x, y: F.conv2d(F.conv2d(x[None], w[None, None], padding=1).tanh(), w[None, None]).mean(),
    "activations": lambda w, x, y: ((F.gelu(F.silu(x @ w) + F.softplus(x[:, :2] @ w[:2])).tanh() - y) ** 2).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients(name):
    def draw():
        return torch.randn(3, 2) / 2, torch.randn(5, 3), torch.rand(5, 2)

    function, calibration = grad_and_value(LOSSES[name]), [draw() for _ in range(32)]
    assert_close(prepare(function, draw(), calibration=calibration), function, *calibration[0])


def test_the_gradient_of_a_logistic_loss_is_one_sigmoid():
    inputs = torch.rand(3), torch.rand(5, 3), torch.rand(5)
    compilation = prepare(grad(LOSSES["logistic"]), inputs, ranges=(0, 1))
    (decision,) = [decision for report in compilation.reports for decision in report.decisions]
    assert decision.subject.startswith("sigmoid at")


def test_cross_entropy_with_encrypted_class_labels():
    def draw():
        return torch.randn(3, 4) / 2, torch.randn(5, 3), torch.randint(4, (5,))

    function = grad_and_value(lambda w, x, y: F.cross_entropy(x @ w, y))
    calibration = [draw() for _ in range(32)]
    assert_close(prepare(function, draw(), calibration=calibration), function, *calibration[0])


def test_training_inside_a_loop():
    def train(x, y):
        return rl.repeat(5, lambda w: w - grad(LOSSES["logistic"])(w, x, y), torch.zeros(3))

    x, y = torch.randn(7, 3), torch.rand(7).round()
    compilation = prepare(train, (x, y), calibration=[(x, y)])
    assert len(operations(compilation, scf.ForOp)) == 1
    assert_close(compilation, train, x, y)


def test_an_exported_gradient_is_refused():
    class Step(torch.nn.Module):
        def forward(self, w):
            return w - grad(lambda w: (w * w).sum())(w)

    with pytest.raises(rl.CaptureError, match="pass the function itself"):
        prepare(torch.export.export(Step(), (torch.rand(3),)), torch.rand(3), ranges=(0, 1))
