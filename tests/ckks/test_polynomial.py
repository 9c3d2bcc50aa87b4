import math

import numpy as np
import pytest
from numpy.polynomial import Chebyshev, Polynomial

import ringloom as rl
from ringloom.ckks.algorithms.polynomials import levels
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.state import fresh
from tests.ckks.rigs import make_rig

CONFIG = rl.CkksConfig(5, 8, 45, None)
KINDS = {"chebyshev": Chebyshev, "power": Polynomial}


@pytest.mark.parametrize("basis", KINDS)
def test_every_degree_and_pattern_takes_the_least_depth(basis):
    clear, random = ClearEvaluator(CONFIG, noisy=False), np.random.default_rng(0)
    values = random.uniform(-1, 1, 16)
    for degree in [*range(1, 70), 127, 128, 255]:
        for keep in (np.ones(degree + 1), np.arange(degree, -1, -1) % 2 == 0, random.random(degree + 1) < 0.2):
            coefficients = random.uniform(-1, 1, degree + 1) * keep
            coefficients[-1] = 0.5
            result = clear.polynomial(clear.encrypt(values), coefficients, basis=basis)
            np.testing.assert_allclose(result.slots, KINDS[basis](coefficients)(values), atol=1e-10)
            assert result.state == fresh(CONFIG, math.ceil(math.log2(degree + 1)))


@pytest.mark.parametrize("basis", KINDS)
@pytest.mark.parametrize("degree", [0, 1, 2, 3, 8, 15, 63, 127])
def test_it_matches_numpy_under_encryption(basis, degree):
    rig = make_rig(CONFIG)
    values, coefficients = rig.values(2), rig.random.uniform(-1, 1, degree + 1)
    x = rig.secret.encrypt(values, depth=1, scale=1.01 * 2**45)
    result = rig.engine.polynomial(x, [*coefficients, 0, 0], basis=basis, scale=1.5 * 2**44)
    rig.check(result, KINDS[basis](coefficients)(values))
    assert (result.depth, result.scale, result.components) == (1 + max(degree.bit_length(), 1), 1.5 * 2**44, 2)


@pytest.mark.parametrize(
    ("interval", "degree", "depth"), [((-8, 5), 7, 4), ((0, 1), 7, 3), ((3, 5), 7, 3), ((-8, 5), 1, 1)]
)
def test_an_interval_costs_a_level_only_where_it_must(interval, degree, depth):
    rig = make_rig(CONFIG)
    values, coefficients = rig.random.uniform(*interval, 16), rig.random.uniform(-1, 1, degree + 1)
    result = rig.engine.polynomial(rig.secret.encrypt(values), coefficients, interval=interval)
    rig.check(result, Chebyshev(coefficients, domain=interval)(values))
    assert result.depth == levels(coefficients, interval=interval) == depth


@pytest.mark.parametrize(("degree", "most"), [(7, 5), (15, 8), (31, 13), (63, 18), (127, 27)])
def test_products_grow_with_the_square_root_of_the_degree(degree, most):
    counter = CostCounter(CONFIG)
    counter.polynomial(fresh(CONFIG), np.arange(1.0, degree + 2))
    assert counter.multiplications <= most


@pytest.mark.parametrize("bits", [36, 54])
def test_a_scale_far_from_the_primes_is_refused_rather_than_lost(bits):
    rig = make_rig(CONFIG)
    with pytest.raises(rl.StateError, match="drift"):
        rig.engine.polynomial(rig.secret.encrypt([0.5], scale=2.0**bits), np.ones(32))


@pytest.mark.parametrize(
    "wrong",
    [
        {"coefficients": []},
        {"coefficients": [[1.0]]},
        {"coefficients": [1, np.inf]},
        {"basis": "legendre"},
        {"interval": (1, 1)},
        {"interval": 3},
    ],
)
def test_wrong_arguments_are_refused(wrong):
    rig = make_rig(CONFIG)
    with pytest.raises(rl.InputError):
        rig.engine.polynomial(rig.secret.encrypt([0.5]), **{"coefficients": [1, 2, 3], **wrong})
