"""Margins, accepted ranges and warnings keep overruns rare, and no fit leaves an input unwatched."""

import pytest
import torch
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch import nn

import ringloom as rl
from ringloom.compile.analysis.margins import widen


def decrypted(circuit, x):
    client = circuit.new_client()
    return client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x)), invalid="nan")


def assert_right_or_flagged(circuit, function, x):
    results = decrypted(circuit, x)
    assert not ((results - function(x)).abs() > 3 * circuit.report().allowed[0]).any()
    return results.isnan().any(1)


def test_one_row_of_calibration_warns_and_real_rows_are_right_or_flagged():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)).eval().requires_grad_(False)
    row, digits = torch.rand(1, 64) * 16, torch.tensor(datasets.load_digits().data[:60]).float()
    with pytest.warns(UserWarning, match=r"only 1 input.*100 or more"):
        circuit = rl.build(model, row, calibration=row, tolerance=1e-2, security=None)
    assert any("100 or more" in note for note in circuit.report().notes)
    assert_right_or_flagged(circuit, model, digits)


def test_an_outlier_of_the_breast_cancer_table_costs_no_other_row():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    train, test, labels, _ = train_test_split(x, y, test_size=0.3, random_state=14)
    fitted = LogisticRegression().fit((train - train.mean(0)) / train.std(0), labels)
    train, test, weights, bias = map(torch.tensor, (train, test, fitted.coef_.T, fitted.intercept_))

    def model(rows):
        return torch.sigmoid((rows - train.mean(0)) / train.std(0) @ weights + bias)

    flagged = assert_right_or_flagged(rl.build(model, test, calibration=train, security=None), model, test)
    assert set(flagged.nonzero().flatten().tolist()) <= {136}


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("weight", [0.05, 0.0])
def test_a_column_has_its_own_range_only_where_the_model_needs_it(rows, weight):
    generator = torch.Generator().manual_seed(0)
    table = torch.rand(200, 3, generator=generator) * torch.tensor([60, 900, 9000]) + torch.tensor([18, 20, 1000])
    # Most people are at the least or the greatest age, so the samples alone say little of that column's size.
    table[:120, 0] = 18

    def model(x):
        return torch.sigmoid(x @ torch.tensor([[weight], [1e-3], [-3e-4]]))

    circuit, x = rl.build(model, table[:rows], calibration=table, security=None), table[:4].clone()
    x[2, 0] = 130
    assert not assert_right_or_flagged(circuit, model, x).any()
    x[2, 0] = 5100
    if weight:
        with pytest.raises(rl.InputError, match=r"5100 at index \(2, 0\), in column 0,"):
            circuit.new_client().encrypt(x)
    else:
        assert not assert_right_or_flagged(circuit, model, x).any()


@pytest.mark.parametrize(
    ("function", "centre", "unusual"),
    [(torch.relu, 9, -4), (torch.relu, -9, 4), (torch.tanh, 30, 0), (lambda x: x.clamp(0, 6) + (x > 0), -3, 9)],
    ids=["line", "zero", "saturated", "corner"],
)
def test_a_fit_that_cannot_explode_is_watched_too(function, centre, unusual):
    x = centre + 8 ** (centre == -3) * (torch.rand(100, 1, generator=torch.Generator().manual_seed(0)) - 0.5)
    circuit = rl.build(function, x[:1], calibration=x, ranges=(-50, 50), tolerance=1e-2, security=None)
    flagged = assert_right_or_flagged(circuit, function, torch.tensor([[centre + 0.1], [unusual]]))
    assert flagged.tolist() == [False, True]


def test_margins_follow_the_tails():
    normal = torch.randn(100, 1024, generator=torch.Generator().manual_seed(0))
    for samples, share in ((normal, 2e-5), (normal.exp(), 2e-4)):
        beyond = [(samples > widen(each, each)[1]).double().mean() for each in samples]
        assert sum(beyond) / len(beyond) <= share


def errors_of(circuit, function, x):
    """Of each row in simulation, as a share of the allowed error. It is NaN for a flagged row."""
    return ((circuit.simulate(x, invalid="nan") - function(x)).abs() / circuit.report().allowed[0]).reshape(len(x), -1)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 + 5 * x[:, 2]) * x[:, 0].sigmoid(),
        lambda x: (0.1 * x[:, 1].tanh() + x[:, 2]) * x[:, 0].relu() + x[:, 1],
        lambda x: (x[:, 1:] * x[:, :2].tanh()) @ torch.tensor([1.0, 30.0]),
    ],
    ids=["factor", "beside a function", "one column of a factor"],
)
def test_an_input_that_rests_in_the_calibration_may_be_a_gain(function, rows):
    samples, x = torch.randn(2, 2000, 3, generator=torch.Generator().manual_seed(0)).clamp(-3, 3)
    circuit = rl.build(function, samples[:rows], calibration=samples[:500] * torch.tensor([1, 1, 0]), security=None)
    errors = errors_of(circuit, function, x * torch.tensor([1, 1, 0.3]))
    assert not (errors > 1).any() and errors.isnan().sum() < 100
    assert not ((decrypted(circuit, x[:40]) - function(x[:40])).abs() > circuit.report().allowed[0]).any()


@pytest.mark.parametrize(
    ("width", "options"),
    [pytest.param(2, {"tolerance": 1e-2}, marks=pytest.mark.slow), (4, {}), (4, {"ranges": (-3, 3)})],
    ids=["2", "4", "ranges"],
)
def test_a_short_vector_is_normalised_or_flagged(width, options):
    function, generator = torch.nn.functional.normalize, torch.Generator().manual_seed(0)
    samples, x = torch.randn(2, 2000, width, generator=generator).clamp(-3, 3)
    given = options if "ranges" in options else {"calibration": samples[:500], **options}
    circuit = rl.build(function, x[:1], security=None, **given)
    errors = errors_of(circuit, function, x * torch.logspace(-5, 0, 2000)[:, None])
    assert not (errors > 1).any() and errors[0].isnan().all() and not errors[-20:].isnan().any()
