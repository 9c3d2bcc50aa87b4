import pytest
import torch

import ringloom as rl
from tests.circuit.matching import assert_matches_torch
from tests.circuit.running import run


def apart(*shape, seed=0):
    """Values in [-1, 1] of which no two are close."""
    count = torch.Size(shape).numel()
    return torch.linspace(-1, 1, count)[torch.randperm(count, generator=torch.Generator().manual_seed(seed))].view(
        shape
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.argmax(1),
        lambda x: x.argmin(),
        lambda x: tuple(x.topk(2, 1)),
        pytest.param(lambda x: tuple(x.sort(1, descending=True)), marks=pytest.mark.slow),
        pytest.param(lambda x: x.argsort(0), marks=pytest.mark.slow),
        lambda x: tuple(x.median(1)),
        pytest.param(lambda x: tuple(x.max(1)), marks=pytest.mark.slow),
        lambda x: x.quantile(torch.tensor([0.25, 0.6]), 1),
        lambda x: x.histc(4, -1, 1),
        lambda x: torch.bucketize(x, torch.tensor([-0.5, 0.05, 0.7])),
        lambda x: x.sort(1).values[:, 1:-1].mean(1),
        lambda x: (x.argmax(1) == 2).float(),
    ],
)
def test_order_matches_torch(function):
    assert_matches_torch(function, apart(2, 5), ranges=(-1, 1), tolerance=1e-2)


def test_tied_values_still_give_valid_indices():
    x = torch.tensor([[0.5, 0.9, 0.9001, -1.0, 0.9], [0.0] * 5])
    circuit = rl.build(lambda x: (x.argmax(1), *x.sort(1)), x, ranges=(-1, 1), tolerance=1e-2, security=None)
    best, values, order = run(circuit, x)
    assert best[0] in (1, 2, 4) and best[1] in range(5)
    assert order.sort(1).values.tolist() == [list(range(5))] * 2
    assert torch.allclose(values, x.sort(1).values, atol=1e-2)
    assert torch.allclose(x.gather(1, order), values, atol=2e-2)


@pytest.mark.slow
def test_the_best_few_of_many():
    x = apart(300) * 0.5
    x[[7, 299, 120]] = torch.tensor([0.95, 0.8, 0.65])
    assert_matches_torch(lambda x: tuple(x.topk(3)), x, ranges=(-1, 1), tolerance=1e-2)


def test_an_input_is_compared_with_a_constant_exactly():
    edge = torch.tensor(50000.0)
    x = torch.stack([edge + 100, edge, edge.nextafter(edge + 1), edge.nextafter(edge - 1), edge * 0, edge * 20])
    assert_matches_torch(lambda x: (x > 50000, x >= 50000, x < 50000, (x > 50000) * x), x, ranges=(0, 1e6))


def test_ties_that_the_calibration_lacks_keep_the_tolerance():
    samples = torch.stack([apart(10, seed=seed) for seed in range(32)]) * 4 + 5
    circuit = rl.build(lambda x: x.topk(3).values, samples[0], calibration=samples, tolerance=1e-2, security=None)
    for tied in range(2, 11):
        x = torch.where(torch.arange(10) < tied, 8.9, samples[0].clamp_max(7))
        assert (circuit.simulate(x) - x.topk(3).values).abs().max() <= 1e-2 * 9


def test_a_value_in_a_place_keeps_the_range_of_the_values():
    assert_matches_torch(lambda x: 1 / (x.median(1).values + 2), apart(2, 5), ranges=(-1, 1), tolerance=1e-2)
