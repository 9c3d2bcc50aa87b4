"""One replay of a recipe gives its values, its noise, its price and its keys."""

import numpy as np
import pytest

from ringloom.ckks import CkksConfig
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.evaluators.variance import Tracked, Variance, VarianceEvaluator
from ringloom.ckks.layout import Layout
from ringloom.ckks.state import fresh
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.replay import Replay
from ringloom.ir.dialects import logical

CONFIG = CkksConfig(10, 6, security=None)
MATRIX = BlockMatrix(1, 1, np.array([[0, 0, 0, 0, 0], [0, 0, 0, 2, 1]]), np.linspace(0, 1, 16).reshape(2, 8))


def recipe_of(lower):
    recipe = Recipe(Layout((), (), ()), inputs=[[Part()]])
    recipe.outputs = [lower(recipe, recipe.inputs[0][0])]
    return recipe


def summed(r, x):
    return r.subtract(r.multiply(r.multiply(x, x), 3), r.negate(r.multiply(x, 0.5)))


def shared(r, x):
    square = r.multiply(x, x)
    return r.add(r.add(square, r.multiply(x, 0.5)), r.rotate(square, -1))


def mixed(r, x):
    (y,) = r.transform([r.polynomial(r.rotate(x, 3), [0, 0.5, 0.25])], MATRIX)
    return r.add(r.add(y, x), 1)


@pytest.mark.parametrize(
    ("lower", "function"),
    [
        (summed, lambda x: 3 * x * x + x / 2),
        (shared, lambda x: x * x + x / 2 + np.roll(x * x, -1)),
        (mixed, lambda x: MATRIX.apply(np.roll(x / 2 + x * x / 2 - 0.25, 3)[None])[0] + x + 1),
    ],
)
def test_a_replay_computes_the_recipe(lower, function):
    x, clear, recipe = np.linspace(-1, 1, CONFIG.slots), ClearEvaluator(CONFIG, noisy=False), recipe_of(lower)
    (y,) = Replay(clear).alone(recipe, clear.encrypt(x, depth=1))
    assert y.state == fresh(CONFIG, 1 + recipe.levels)
    np.testing.assert_allclose(y.slots, function(x), atol=1e-9)


@pytest.mark.parametrize(("lower", "roundings"), [(summed, 1), (shared, 3)])
def test_products_that_serve_one_sum_are_rescaled_together(lower, roundings):
    (y,) = Replay(VarianceEvaluator(CONFIG)).alone(recipe_of(lower), Tracked(fresh(CONFIG)))
    assert y.variance.roundings == roundings


@pytest.mark.parametrize("lower", [summed, shared, mixed])
def test_one_tally_prices_a_recipe_at_any_depth_and_under_any_configuration(lower):
    recipe = recipe_of(lower)
    for config, depth in ((CONFIG, 0), (CONFIG, CONFIG.max_depth - recipe.levels), (CkksConfig(10, 4, 30, None), 1)):
        costs, counter = Costs(config, {}), CostCounter(config)
        Replay(counter).alone(recipe, fresh(config, depth))
        assert costs.operation(logical.Add.create(), recipe, depth) == pytest.approx(counter.seconds)
        assert costs.planned_keys(recipe, depth) == counter.keys
        size, seconds = costs.diagonals(recipe, depth)
        assert size == counter.encoded_bytes
        assert (size > 0) == (seconds > 0) == (lower is mixed)


@pytest.mark.parametrize("is_even", [False, True])
def test_a_long_series_is_priced_as_it_runs(is_even):
    series = np.random.default_rng(0).normal(size=63) * (1 - is_even * (np.arange(63) % 2))
    recipe, counter = recipe_of(lambda r, x: r.polynomial(x, series)), CostCounter(CONFIG)
    counter.polynomial(fresh(CONFIG), series)
    assert Costs(CONFIG, {}).operation(logical.Add.create(), recipe, 0) == pytest.approx(counter.seconds)


def test_the_noise_of_a_factor_grows_by_the_size_of_the_other():
    recipe = Recipe(Layout((), (), ()), inputs=[[Part()], [Part()]])
    recipe.outputs = [recipe.multiply(recipe.rotate(recipe.inputs[0][0], 1), recipe.inputs[1][0])]
    large, small = (Tracked(fresh(CONFIG), Variance(magnitude=size)) for size in (100.0, 0.5))
    (y,) = Replay(VarianceEvaluator(CONFIG)).alone(recipe, large, small)
    assert y.variance.switches == 0.5**2
