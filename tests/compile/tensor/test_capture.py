"""What `build` accepts as a model and as options, and what it says about the rest."""

import copy
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ringloom as rl
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.tensor import records
from ringloom.compile.tensor.request import Calibration
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.ir.locations import source_of
from tests.compile.tensor.clear import assert_close, operations, prepare

OUTSIDE = torch.zeros(3)


def capture(function, example=None, **options):
    return capture_circuit(function, torch.rand(2, 3) if example is None else example, **options or {"ranges": (0, 1)})


def fault_of(function):
    with pytest.raises(rl.CaptureError) as caught:
        capture(function)
    return str(caught.value)


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_every_unsupported_operation_is_listed_with_its_line():
    def function(x):
        ordered = x.round() * 2
        found = torch.nonzero(ordered)
        return found.sum(), x.relu().mode(1).values

    rounding, nonzero, mode = fault_of(function).splitlines()[1:]
    assert line_of(function, 1) in rounding and "round after decrypt" in rounding
    assert line_of(function, 2) in nonzero and "nonzero" in nonzero
    assert line_of(function, 3) in mode and "mode is not supported" in mode


def test_a_python_if_names_its_line_and_the_alternative():
    def function(x):
        if x.sum() > 0:
            return x
        return -x

    message = fault_of(function)
    assert line_of(function, 1) in message and "torch.where" in message


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0.5], "index"),
        (lambda x: x * x.sum().item(), "keep the value in a tensor"),
        (lambda x: x + torch.randn(3), "random numbers"),
        (lambda x: x.long(), "convert after decrypt"),
        (lambda x: x.round(), "round after decrypt"),
        (lambda x: x * x == 0.5, "never be exact"),
        (lambda x: x + float("inf"), "infinite or NaN constant"),
        (lambda x: OUTSIDE.add_(1) * x, "changed in place"),
        (lambda x: x @ x, "fails on the example"),
        (lambda x: 3, "must return a tensor"),
        ("model.pt", "not str"),
    ],
)
def test_faults_name_their_cause(function, message):
    assert message in fault_of(function)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)])
@pytest.mark.parametrize("closed_over", [False, True])
def test_training_mode_is_named_and_the_model_untouched(layer, closed_over):
    model = nn.Sequential(nn.Linear(3, 3), layer)
    before = copy.deepcopy(model.state_dict())
    message = fault_of((lambda x: model(x)) if closed_over else model)
    assert "training mode" in message and f"1.{type(layer).__name__}" in message
    assert model.training and all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in before.items())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return {"scores": self.head(self.hidden(x).square()), "nothing": None}


@pytest.mark.parametrize("form", ["module", "closure", "exported"])
def test_layers_have_their_names_and_lines(form):
    model = Network()
    forms = {"module": model, "closure": lambda x: model(x)}
    compilation = capture(forms.get(form) or torch.export.export(model, (torch.rand(2, 3),)))
    sources = [str(source_of(op)) for op in operations(compilation, LinearOp)]
    assert sources == [f"{line_of(Network.forward, 1)} ({name})" for name in ("hidden", "head")]
    assert records.read(compilation, Signature).structure.keys == ("scores", "nothing")


def test_weights_are_copied():
    model = nn.Linear(3, 2).double()
    x, original = torch.rand(2, 3).double(), copy.deepcopy(model)
    compilation = prepare(model, x, ranges=(0, 1))
    model.weight.data.zero_()
    assert_close(compilation, original, x)


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.rand(3)
    assert_close(prepare(lambda a, b: a - 2 * b, (x, x), ranges=(0, 1)), lambda a, b: a - 2 * b, x, torch.rand(3))


ROWS = torch.arange(21.0).reshape(7, 3)


@pytest.mark.parametrize(
    ("calibration", "count"),
    [
        (ROWS, 4),
        (ROWS.numpy(), 4),
        (ROWS[:6].reshape(3, 2, 3), 3),
        (list(ROWS), 4),
        (DataLoader(TensorDataset(ROWS, torch.arange(7)), batch_size=3), 4),
        (itertools.repeat(ROWS[:2]), 10_000),
    ],
)
def test_forms_of_calibration(calibration, count):
    (samples,) = records.read(capture(F.relu, calibration=calibration), Calibration).typical.inputs
    assert samples.shape == (count, 2, 3)
    assert torch.equal(samples[0], ROWS[:2].double())


def test_calibrated_ranges_are_wider_rounded_and_by_column():
    table = torch.randn(200, 3) * torch.tensor([1e-3, 1.0, 1e3])
    (argument,) = records.read(prepare(lambda x: x * x, table[:2], calibration=table), Signature).arguments
    assert ((argument.low < table.amin(0)) & (table.amax(0) < argument.high)).all()
    assert (argument.high < 5 * table.amax(0)).all()
    assert (torch.frexp(argument.high).mantissa * 64 % 1 == 0).all()
    assert argument.unit[2] > 1e5 * argument.unit[0]


def test_a_pixel_that_calibration_leaves_dark_may_still_be_lit():
    images = torch.rand(200, 3) * torch.tensor([0.0, 0.0, 1.0])
    images[0, 1] = 0.01
    (argument,) = records.read(capture(F.relu, calibration=images), Signature).arguments
    assert (argument.high >= 1).all()


def test_allowed_errors():
    def function(x):
        return x * 100, ((x / 3).sin() - (x / 3).sin().mean()).sum(), x

    results = records.read(
        prepare(function, ROWS[:2], calibration=ROWS, tolerance=1e-2, atol={2: [1, 2, 3]}), Signature
    ).results
    assert [result.allowed.tolist() for result in results] == [20.0, 1e-2, [1, 2, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": None}, "calibration=typical_inputs or ranges"),
        ({"ranges": (1, 0)}, "low bound above"),
        ({"ranges": (0, float("inf"))}, "finite"),
        ({"ranges": (0, [1, 2])}, r"does not broadcast to \(2, 3\)"),
        ({"ranges": 5}, r"\(low, high\)"),
        ({"ranges": {1: (0, 1)}}, "positions run from 0 to 0"),
        ({"ranges": {}}, "no entry for input 0"),
        ({"calibration": []}, "empty"),
        ({"calibration": torch.rand(5, 4)}, r"\(5, 4\), and the example \(2, 3\)"),
        ({"calibration": ROWS.log()}, r"NaN or infinity at \(0, 0\)"),
        ({"calibration": "x.npy"}, "must be a tensor"),
        ({"tolerance": 0}, "positive"),
        ({"atol": 0.0}, "never exact"),
        ({"atol": {3: 1.0}}, "names the result 3"),
        ({"public": [0]}, "every input is public"),
        ({"steps": 3}, "only with it"),
        ({"feedback": {0: 0}}, "steps must say"),
        ({"feedback": {0: 0}, "steps": 2}, r"shape \(2,\) to input 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(rl.InputError, match=message):
        capture(lambda x: x.sum(1), **{"ranges": (0, 1)} | options)
