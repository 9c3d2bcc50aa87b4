"""An integer result is exact, or the build says why it cannot be."""

import pytest
import torch

import ringloom as rl
from tests.circuit.running import run


def integers(high, seed=0, shape=(64, 4)):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("function", "high"),
    [
        (lambda x: x.sum(1), 10**6),
        (lambda x: x.cumsum(1) - 7, 10**9),
        (lambda x: x * x, 10**6),
        (lambda x: x @ torch.tensor([[3], [-70], [11], [1000]]), 10**5),
        (lambda x: x.prod(1), 500),
        (lambda x: torch.maximum(x[:, 0], x[:, 1]), 256),
        (lambda x: torch.where(x[:, 0] + x[:, 1] > 40, x[:, 2] * 1000, x[:, 3]), 40),
    ],
    ids=["sum", "cumsum", "square", "matmul", "prod", "maximum", "where"],
)
@pytest.mark.parametrize("proven", [False, True], ids=["calibration", "ranges"])
def test_integer_results_are_exact_at_any_tolerance(function, high, proven):
    given = {"ranges": (0, high - 1)} if proven else {"calibration": integers(high, 1, (512, 4))}
    x = integers(high)
    x[0], x[1] = high - 1, 0
    circuit = rl.build(function, x, tolerance=0.1, security=None, **given)
    assert torch.equal(run(circuit, x), function(x))


def test_atol_does_not_loosen_an_integer():
    x = integers(10**6)
    assert torch.equal(run(rl.build(lambda x: x.sum(1), x, ranges=(0, 10**6), atol=50, security=None), x), x.sum(1))


def test_a_count_is_exact_where_all_its_terms_err_the_same_way():
    def count(x):
        return (x + x > 16).sum()

    circuit = rl.build(count, integers(16, shape=(50_000,)), ranges=(0, 15), security=None)
    for value in (0, 8, 9, 15):
        assert circuit.simulate(x := torch.full((50_000,), value)) == count(x)


def test_an_integer_that_cannot_be_exact_is_refused_and_a_float_is_not():
    x = integers(10**8)
    with pytest.raises(rl.PlanningError, match="has to be exact: return a float if a near value will do"):
        rl.build(lambda x: x * x, x, ranges=(0, 10**8), security=None)
    near = run(rl.build(lambda x: (x * x).double(), x, ranges=(0, 10**8), security=None), x)
    assert (near - x * x).abs().max() <= 1e-3 * 10**16


@pytest.mark.parametrize("function", [lambda x: x * x, lambda x: (x * x).double(), lambda x: x * x > 0])
@pytest.mark.parametrize("options", [{}, {"calibration": integers(1000)}], ids=["ranges", "small samples"])
def test_inputs_that_could_overflow_int64_are_refused(function, options):
    with pytest.raises(rl.PlanningError, match=r"mul may reach 9.61e\+18 .* overflow torch.int64"):
        rl.build(function, integers(1000), ranges=(0, 3_100_000_000), security=None, **options)


def test_whole_numbers_are_compared_with_a_fraction_exactly_and_need_no_guard():
    x = torch.arange(-4, 5)

    def function(x):
        return 2 * x > 2.001, 2 * x >= 1.999, 2 * x < -1.999, 2 * x <= -2.001

    circuit = rl.build(function, x, ranges=(-4, 4), security=None)
    assert circuit.guard is None and all(map(torch.equal, run(circuit, x), function(x)))
