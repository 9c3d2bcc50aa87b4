import math

import numpy as np
import pytest

import ringloom as rl
from ringloom.ckks import KeyRequest
from ringloom.ckks.bootstrap import fourier, noise
from ringloom.ckks.bootstrap.variant import request, usual_variant
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.state import fresh
from ringloom.compile.planning.chains import Shape
from tests.ckks.rigs import Rig, make_rig, product, rms

CONFIG = rl.CkksConfig.for_bootstrapping(8, 16, None, max_depth=2)


@pytest.fixture
def rig():
    return make_rig(CONFIG, bootstrap=True)


def mean_bits(error):
    return -math.log2(np.abs(error.real).mean())


def inputs(rig):
    return np.stack([rig.values(), np.ones(rig.config.slots), np.sign(rig.values())])


def planned(config, program):
    """A rig with exactly the keys that the counter finds for `program`, and that counter."""
    counter, secret = CostCounter(config), rl.SecretKey.generate(config)
    program(counter)
    return Rig(config, secret, rl.CkksEngine(config, secret.keys_for(counter.keys)), np.random.default_rng(0)), counter


def test_the_error_has_no_mean_even_where_the_cosine_is_much_of_it():
    """A sum over many slots would add a mean up. Without the shift of t, it is 1.7e-7 here."""
    rig = make_rig(Shape(12, 2, 50, 50).config(None), bootstrap=True)
    zeros = rig.secret.encrypt(np.zeros((8, rig.config.slots)))
    result = rig.engine.evaluator.bootstrap(zeros, real=True, ratio=10, doublings=3)
    errors = rig.secret.decrypt(result).numpy()
    assert errors.std() < 2e-6
    assert abs(errors.mean()) < 0.04 * errors.std()


def test_the_stages_multiply_to_the_embedding_of_bit_reversed_coefficients():
    def dense(matrix):
        columns = np.zeros((32, 32), complex)
        for _, giant, _, baby, number in matrix.terms:
            columns += np.roll(np.resize(matrix.diagonal(number), 32)[:, None] * np.roll(np.eye(32), baby, 0), giant, 0)
        return columns

    stages = [
        [dense(fourier.stage(part, 32, 32, inverse, False)) for part in (range(2), range(2, 5))]
        for inverse in (False, True)
    ]
    exponents = np.outer([pow(5, j, 128) for j in range(32)], [int(f"{k:05b}"[::-1], 2) for k in range(32)])
    embedding = np.exp(2j * np.pi * exponents / 128) / math.sqrt(32)
    np.testing.assert_allclose(stages[0][1] @ stages[0][0], embedding, atol=1e-12)
    np.testing.assert_allclose(stages[1][0] @ stages[1][1] @ embedding, np.eye(32), atol=1e-12)


@pytest.mark.parametrize(("log_n", "precision"), [(4, 12), (7, 6), (9, 16), (8, 20), (8, 24), (7, 26)])
def test_precision_on_uniform_constant_and_sign_inputs(log_n, precision):
    rig = make_rig(rl.CkksConfig.for_bootstrapping(log_n, precision, None, max_depth=1), bootstrap=True)
    values = inputs(rig)
    result = rig.engine.bootstrap(rig.secret.encrypt(values, depth=1))
    assert result.state == fresh(rig.config)
    assert min(map(mean_bits, rig.error(result, values))) >= precision


def test_every_level_can_be_spent_again(rig):
    values = rig.values()
    x = rig.secret.encrypt(values)
    for _ in range(2):
        while x.levels_left:
            x, values = product(rig.engine, x, x), values**2
        with pytest.raises(rl.StateError, match="bootstrap"):
            product(rig.engine, x, x)
        x = rig.engine.bootstrap(x)
    rig.check(x, values, 1e-3)


def test_imaginary_parts_are_kept_unless_known_or_said_to_be_absent(rig):
    values, engine = rig.values(complex=True), rig.engine
    x = rig.secret.encrypt(values.real)
    for made_complex, expected in (
        (rig.secret.encrypt(values), values),
        (engine.add_plaintext(x, 0.5j), values.real + 0.5j),
        (engine.rescale(engine.multiply_plaintext(x, engine.encode(1j))), 1j * values.real),
        (engine.linear_transform(x, {0: 1j}), 1j * values.real),
        (engine.polynomial(x, [0, 1j]), 1j * values.real),
    ):
        rig.check(engine.bootstrap(engine.from_ntt(made_complex)), expected, 2e-4)
    rig.check(engine.bootstrap(rig.secret.encrypt(values), real=True), values.real, 2e-4)


def test_two_real_ciphertexts_share_a_bootstrap(rig):
    a, b = rig.values(2)
    first, second = rig.engine.evaluator.bootstrap_pair(rig.secret.encrypt(a), rig.secret.encrypt(b, depth=2), depth=1)
    rig.check(first, a, 2e-4)
    rig.check(second, b, 2e-4)
    pair, one = CostCounter(CONFIG), CostCounter(CONFIG)
    pair.bootstrap_pair(fresh(CONFIG), fresh(CONFIG))
    one.bootstrap(fresh(CONFIG), real=True)
    assert (pair.bootstraps, pair.rotations) == (1, one.rotations)


@pytest.mark.parametrize(("bound", "depth"), [(1e-3, 2), (7, 2), (1e4, 2), (1e7, 2), (1e12, 1)])
def test_the_error_is_a_share_of_any_bound(rig, bound, depth):
    for values in (rig.values() * bound, rig.values()[:5] * bound):
        result = rig.engine.bootstrap(rig.secret.encrypt(values, depth=depth), bound, scale=1.1 * 2**40)
        assert result.scale == 1.1 * 2**40
        assert mean_bits(rig.error(result, np.pad(values, (0, 128 - len(values)))) / bound) >= 16


def test_an_unrescaled_product_can_be_bootstrapped(rig):
    values = rig.values()
    x = rig.secret.encrypt(values, depth=1)
    rig.check(rig.engine.bootstrap(rig.engine.relinearize(rig.engine.multiply(x, x))), values**2, 2e-4)


@pytest.mark.parametrize("length", [1, 8, 9, 33])
def test_short_vectors_come_back_with_their_zeros(rig, length):
    values = rig.values(complex=True)[:length]
    x = rig.engine.bootstrap(rig.secret.encrypt(values))
    rig.check(x, np.pad(values, (0, 128 - length)), 2e-4)
    rig.check(rig.engine.bootstrap(rig.engine.add_plaintext(x, 1), 2), np.pad(values, (0, 128 - length)) + 1, 4e-4)


def test_eight_values_and_real_values_cost_less():
    config, seconds = rl.CkksConfig.for_bootstrapping(), []
    for options in ({"real": True, "length": 8}, {"real": True}, {}):
        counter = CostCounter(config)
        counter.bootstrap(fresh(config), **options)
        seconds.append(counter.seconds)
    assert seconds[0] < 0.8 * seconds[1] < 0.75 * seconds[2]


@pytest.mark.parametrize("period", [1, 2, 8, 16, 64])
def test_values_that_repeat(rig, period):
    values = np.resize(rig.values(complex=True)[:period], 128)
    rig.check(rig.engine.bootstrap(rig.secret.encrypt(values), slots=period), values, 2e-4)


def test_restoring_fewer_levels_starts_lower():
    config, costs = rl.CkksConfig.for_bootstrapping(7, 16, None, scale_bits=44, max_depth=14), []
    for depth in (0, 5, 14):
        rig, counter = planned(config, lambda c, depth=depth: c.bootstrap(fresh(config), depth=depth, real=True))
        values = rig.values()
        result = rig.engine.bootstrap(rig.secret.encrypt(values, depth=14), depth=depth)
        assert result.state == fresh(config, depth)
        assert mean_bits(rig.error(result, values)) >= 16
        assert dict(counter.keys)["from_sparse.0"] == config.depths[0] + depth
        costs.append(counter.transforms)
    assert costs == sorted(costs, reverse=True)
    assert costs[2] < 0.6 * costs[0]


@pytest.mark.parametrize("precision", [16, 24])
def test_the_clear_evaluator_models_the_noise(precision):
    config = rl.CkksConfig.for_bootstrapping(10, precision, None, max_depth=1)
    rig, clear = make_rig(config, bootstrap=True), ClearEvaluator(config)
    for values in (rig.values(4) / 100, np.sign(rig.values(4))):
        real = rms(rig.error(rig.engine.bootstrap(rig.secret.encrypt(values)), values))
        assert 0.9 < rms(clear.bootstrap(clear.encrypt(values), real=True).slots - values) / real < 1.6


def test_a_hundred_in_a_row_lose_no_more_than_the_model_predicts(rig):
    values, variant, state = rig.values() / 4, usual_variant(CONFIG), fresh(CONFIG)
    x = rig.secret.encrypt(values)
    for _ in range(100):
        x = rig.engine.bootstrap(x)
    drift = 100 * noise.bias(variant) * values**3
    assert rms(rig.error(x, values)) <= 1.3 * math.hypot(
        rms(drift), 10 * noise.deviation(CONFIG, state, request(CONFIG, variant, state, 1.0, state))
    )


def test_the_sparse_secret_encrypts_only_at_the_last_depth(rig):
    key = rig.engine.keys.switching["to_sparse"]
    assert key.depth == CONFIG.depths[-1]
    assert key.data.shape[:2] in ((1, 2), (1, 3))
    with pytest.raises(rl.SecurityError):
        rig.secret.keys_for(KeyRequest.of({"to_sparse": 0}))
    with pytest.raises(rl.SecurityError):
        make_rig().secret.keys_for(KeyRequest.of({"to_sparse": 6}))


def test_what_a_bootstrap_refuses(rig):
    x = rig.secret.encrypt(rig.values(), depth=2)
    for options in ({"bound": 0}, {"bound": -1}, {"bound": math.nan}, {"bound": "1"}, {"slots": 3}, {"slots": 256}):
        with pytest.raises(rl.InputError):
            rig.engine.bootstrap(x, **options)
    for options in ({"depth": 3}, {"depth": -1}, {"bound": 1e20}):
        with pytest.raises(rl.StateError):
            rig.engine.bootstrap(x, **options)
    with pytest.raises(rl.MissingKeyError, match="bootstrap=True"):
        rl.CkksEngine(CONFIG, rig.secret.evaluation_keys()).bootstrap(x)
    with pytest.raises(rl.StateError, match="for_bootstrapping"):
        make_rig(bootstrap=True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [16, 24])
def test_full_size(precision):
    rig = make_rig(rl.CkksConfig.for_bootstrapping(precision_bits=precision), bootstrap=True)
    assert rig.engine.keys.request.saved_bytes(rig.config) < 4e9
    for values in inputs(rig):
        result = rig.engine.bootstrap(rig.secret.encrypt(values, depth=rig.config.max_depth))
        assert mean_bits(rig.error(result, values)) >= precision
