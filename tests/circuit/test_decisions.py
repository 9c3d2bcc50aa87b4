"""A decision is right, or within its gap, or flagged: never a blend, and never wrong because of an outlier."""

import numpy as np
import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import ringloom as rl
from benchmarks.decisions import CASES, DATA, judge
from tests.circuit.matching import assert_matches_torch
from tests.circuit.running import run


def incomes(rows, columns=3, seed=0):
    return (7 + 1.5 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))).exp()


def gaussian(rows, columns=3, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def close_pairs(dtype):
    """Ties, neighbouring floats of both signs, both zeros, and pairs far apart."""
    a = torch.tensor([60, 30, 5, -3.25, 0.0, -0.0, 1e-3, -900], dtype=dtype)
    up, down = (a.nextafter(a.new_tensor(end)) for end in (1e4, -1e4))
    return a.repeat(4), torch.cat([a, up, down, -a.flip(0)])


def encrypted(circuit, *inputs):
    client = circuit.new_client()
    return client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(*inputs)), invalid="nan")


def test_two_columns_are_compared_exactly_whatever_the_outliers():
    x = torch.cat([torch.tensor([[60.0, 10, 0], [30, 1, 0], [5, 1, 0], [1, 5, 0], [7, 7, 0]]), incomes(59, seed=1)])
    circuit = rl.build(lambda x: x[:, 0] > x[:, 1], x[:16], calibration=incomes(512), security=None)
    assert torch.equal(run(circuit, x), x[:, 0] > x[:, 1]) and run(circuit, x)[:3].all()
    assert circuit.guard is None and not any("undecided" in note for note in circuit.report().notes)


@pytest.mark.parametrize(
    ("first", "second", "public"),
    [
        (torch.float32, torch.float32, ()),
        pytest.param(torch.float64, torch.float32, (), marks=pytest.mark.slow),
        pytest.param(torch.float16, torch.float16, (), marks=pytest.mark.slow),
        (torch.float32, torch.float32, (1,)),
        (torch.float64, torch.float64, (0,)),
    ],
    ids=str,
)
def test_two_inputs_are_compared_exactly(first, second, public):
    a, b = close_pairs(first)
    circuit = assert_matches_torch(
        lambda a, b: (a > b, a == b), a, b.to(second), ranges=(-1e3, 1e3), public=public, tolerance=0.5
    )
    assert circuit.interface.row_inputs == (0, 1)


def test_inputs_that_broadcast_are_compared_exactly():
    x, limit = torch.tensor([[1.0, 1.0000001, -2.0], [0.0, 3.0, 3.0]]), torch.tensor(1.0)

    def function(x, limit):
        return x[:, :, None] <= x[:, None, :], torch.where(x > limit, x, limit), x.sign()

    assert_matches_torch(function, x, limit, ranges=(-4, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a > torch.nn.functional.pad(a, (1, 0), value=1.0)[:-1],
        lambda a, b: torch.stack([a, b], 1) > torch.stack([b, a], 1),
        lambda a, b: torch.cat([a, b, torch.ones(1)]) <= 1.0000001,
    ],
    ids=["pad", "stack", "cat"],
)
def test_inputs_that_are_pieced_together_are_compared_exactly(function):
    a, b = torch.tensor([[1.0000001, 1.0000002, 1.0000002], [1.0, 1.0000002, 1.0000004]])
    assert assert_matches_torch(function, a, b, ranges=(0, 100)).guard is None


def test_inputs_are_compared_in_the_floats_that_pytorch_takes():
    a = torch.tensor([0.1, 0.2])
    assert_matches_torch(torch.gt, a, torch.tensor(0.1, dtype=torch.float64), ranges=(0, 1))
    assert_matches_torch(torch.gt, a, torch.tensor([0.1, 0.2], dtype=torch.float64), ranges=(0, 1), public=[1])
    assert_matches_torch(torch.gt, torch.tensor([2**24 + 1, 7]), torch.tensor([2.0**24, 6.9]), ranges=(0, 2**25))


def test_an_index_is_compared_with_a_float_exactly():
    table, a = torch.nn.Embedding(500, 2).requires_grad_(False), torch.tensor([10, 200, 300, 400])
    b = a - torch.tensor([0.001, 0.05, 0, -0.001])
    assert_matches_torch(lambda a, b: (a > b, table(a)), a, b, ranges={0: (0, 499), 1: (-1, 500)})


@pytest.mark.parametrize(
    "function", [lambda x: x.median(1).values, lambda x: (x > 0).sum(1) >= 2], ids=["median", "count"]
)
def test_a_count_at_the_end_of_its_interval_leaves_room_for_the_blur(function):
    x = gaussian(64, seed=1)
    assert not encrypted(rl.build(function, x, calibration=gaussian(512), security=None), x).isnan().any()


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: x.argmax(1), lambda x: x.topk(3).indices], ids=["argmax", "topk"])
@pytest.mark.parametrize(
    "options", [{"calibration": gaussian(128, 300)}, {"ranges": (-5, 5)}], ids=["samples", "ranges"]
)
def test_a_tournament_builds_and_is_right(function, options):
    x = gaussian(8, 300, seed=1)
    assert torch.equal(rl.build(function, x[:1], security=None, **options).simulate(x), function(x))


def test_wide_integers_are_compared_exactly():
    a, b = torch.tensor([[2**40, 2**40 + 1, -7, 3], [2**40, 2**40, -6, 2]])
    assert_matches_torch(lambda a, b: (a > b, a != b, b < 2.5), a, b, ranges=(-(2**41), 2**41))
    with pytest.raises(rl.PlanningError, match=r"beyond 2\^53"):
        rl.build(torch.gt, (a, b), ranges=(0, 2**60), security=None)


def test_inputs_are_compared_in_a_wide_unsigned_type():
    x = torch.randint(0, 256, (64, 2), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    x[::2, 0] = x[::2, 1]
    circuit = rl.build(
        lambda x: x[:, 0].to(torch.uint16) == x[:, 1].to(torch.uint16), x, ranges=(0, 255), security=None
    )
    assert torch.equal(run(circuit, x), x[:, 0] == x[:, 1])


def test_a_large_input_is_compared_exactly_under_ranges():
    x = torch.linspace(0.4999, 0.5001, 2100)
    circuit = rl.build(lambda x: (x > 0.5).sum(), x, ranges=(0, 1), security=None)
    assert circuit.simulate(x) == (x > 0.5).sum()


def test_an_interface_without_digits_gets_a_guarded_comparison():
    x, options = gaussian(4, 2), {"calibration": gaussian(256, 2), "security": None}
    first = rl.build(lambda x: x[:, 0] - x[:, 1] > 0, x, **options)
    second = rl.build(lambda x: x[:, 0] > x[:, 1], x, interface=first.interface, **options)
    assert second.guard is not None and torch.equal(run(second, x), x[:, 0] > x[:, 1])


def test_the_gap_follows_the_median_distance_and_not_the_largest():
    x = torch.tensor([[60.0, 10], [30, 1], [5, 1], [1, 5], [7, 7], [1e5, 0], [0, 1e5], [1000, 997]])
    circuit = rl.build(lambda x: x[:, 0] - x[:, 1] > 0, x, calibration=incomes(512, 2), security=None)
    assert torch.equal(run(circuit, x), x[:, 0] > x[:, 1])


def test_a_small_column_has_a_gap_of_its_own():
    scale, calibration = torch.tensor([1.0, 1.0, 0.1]), gaussian(512)
    circuit = rl.build(lambda x: x * scale > 0, calibration[:1], calibration=calibration, guard=False, security=None)
    x = 1e-3 * calibration.abs().median(0).values[None]
    assert circuit.simulate(x).all()


@pytest.mark.parametrize("options", [{"calibration": gaussian(512, 2)}, {"ranges": (-1, 1)}], ids=["samples", "ranges"])
def test_a_near_tie_gives_one_side_or_a_flag_for_its_own_row(options):
    def function(x):
        return torch.where(x[:, 0] + 0.5 > x[:, 1] + 0.5, 1000.0, 0.0)

    # From a tie, through the whole gap, to well beyond it.
    x = torch.stack([torch.linspace(0, 1, 256) ** 2 * 4e-3, torch.zeros(256)], 1)
    circuit = rl.build(function, x[:64], security=None, **options)
    for y in (encrypted(circuit, x), circuit.simulate(x, invalid="nan")):
        flagged = y.isnan()
        assert torch.minimum(y.abs(), (y - 1000).abs())[~flagged].max() <= 1
        assert flagged.any() and y[0].abs() <= 1 and (y[x[:, 0] > 2e-3] > 999).all()
        # The flagged rows are neighbours in the middle of the gap, and take no others with them.
        first, last = flagged.nonzero().flatten()[[0, -1]]
        assert flagged[first : last + 1].all() and x[last, 0] < 2 * x[first, 0]
    with pytest.raises(rl.DecryptionError):
        circuit.simulate(x)
    assert any("within its gap" in overrun for overrun in circuit.check(x).overruns)


def test_an_exact_tie_is_right_and_not_flagged():
    x = torch.tensor([[0.25, 0.25], [0.5, 0.25], [0.0, 0.0], [-1, 1]])

    def function(x):
        difference = x[:, 0] - x[:, 1]
        return difference.sign(), (difference > 0) | (difference < 0), difference >= 0

    assert_matches_torch(function, x, calibration=gaussian(256, 2))


def test_an_index_that_is_computed_with_is_never_a_blend():
    x = torch.stack([torch.linspace(0, 1, 128) ** 2 * 2e-3, torch.zeros(128), -torch.ones(128)], 1)
    circuit = rl.build(lambda x: x.flip(1).argmax(1) * 10, x[:32], calibration=gaussian(256), security=None)
    y = circuit.simulate(x, invalid="nan")
    assert set(y[~y.isnan()].tolist()) == {10, 20} and y.isnan().any()


def test_a_tree_behind_pca_gives_a_leaf_or_a_flag():
    table = gaussian(400).double().numpy()
    model = make_pipeline(PCA(2), DecisionTreeRegressor(max_depth=2)).fit(table, 100 * table.sum(1))
    circuit = rl.build(model, table[:64], calibration=table, security=None)
    tree, pca = model[1].tree_, model[0]
    near = np.zeros((256, 2))
    near[:, tree.feature[0]] = tree.threshold[0] + np.linspace(-2e-3, 2e-3, 256)
    y = circuit.simulate(pca.inverse_transform(near), invalid="nan").numpy()
    leaves = tree.value[tree.children_left < 0].ravel()
    assert np.abs(y[~np.isnan(y), None] - leaves).min(1).max() <= circuit.report().allowed[0]
    assert 0 < np.isnan(y).sum() < 32 and np.allclose(y[[0, -1]], model[1].predict(near[[0, -1]]), atol=0.5)


def test_many_comparisons_in_a_row_flag_few_rows():
    weights = gaussian(3, 200, seed=2)
    circuit = rl.build(lambda x: (x @ weights > 0).sum(1), gaussian(1), calibration=gaussian(256), security=None)
    x = gaussian(2000, seed=3)
    y = circuit.simulate(x, invalid="nan")
    assert y.isnan().sum() <= 4 and (y != (x @ weights > 0).sum(1)).sum() <= 8


def test_a_build_fails_if_most_samples_cannot_be_compared():
    # Each row has one pair so near that no gap by the median tells it apart.
    x = gaussian(256, 8).double()
    x[torch.arange(256), torch.arange(256) % 8] = 1e-7
    with pytest.raises(rl.PlanningError, match=r"cannot be compared .* 100% .* step at .*test_decisions.py"):
        rl.build(lambda x: (2 * x > 0).sum(1), x[:1], calibration=x, security=None)

    def refusing(x):
        if not torch.compiler.is_exporting():
            raise ValueError("not these")
        return x + 1

    with pytest.raises(rl.PlanningError, match=r"cannot be compared .* raises an error"):
        rl.build(refusing, x[:1], calibration=x, security=None)


@pytest.mark.slow
def test_isotonic_calibration_is_right_or_refused():
    table = gaussian(700).double().numpy()
    labels = table.sum(1) + gaussian(700, 1, seed=1).numpy()[:, 0] > 0
    model = CalibratedClassifierCV(LogisticRegression(), method="isotonic").fit(table[:200], labels[:200])
    try:
        circuit = rl.build(model.predict_proba, table[:1], calibration=table[:200], security=None)
    except (rl.PlanningError, rl.CaptureError):
        return
    assert np.nanmax(np.abs(circuit.simulate(table, invalid="nan").numpy() - model.predict_proba(table))) <= 1e-3


def test_a_boolean_result_can_be_checked():
    x = gaussian(4)
    check = rl.build(lambda x: x.sum(1) > 0, x, calibration=gaussian(256), security=None).check(x)
    assert check.ok and check.errors == (0.0,)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    "case", [name if name in ("computed >", "argmax") else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_fresh_rows_are_right_beyond_the_gap_and_seldom_flagged(case, data):
    counts = judge(case, data, rows=20_000, security=None)
    assert counts.wrong == 0 and counts.flagged <= 40
