import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.evaluators.cost import CostCounter
from tests.ckks.rigs import make_rig, product

CONFIGS = [
    rl.CkksConfig(4, 5, 40, None),
    rl.CkksConfig(5, 4, 24, None, digits=5),
    rl.CkksConfig(6, 5, 50, None, digits=1),
    rl.CkksConfig(5, 3, 100, None),
    rl.CkksConfig(7, 4, 61, None, digits=3),
]
SHIFTS = [1, -3, 4]


def random_step(random, slots, max_depth):
    """An operation on any evaluator, and the same in NumPy. Each keeps magnitudes within one."""
    weights, shift = random.uniform(-1, 1, slots), int(random.choice(SHIFTS))

    def halve(e, x):
        return e.rescale(e.multiply_plaintext(x, 0.5))

    def late(e, a, b):
        return e.relinearize(e.rescale(e.subtract(e.multiply(a, b), e.multiply(b, a))))

    steps = [
        (lambda e, a, b: halve(e, e.add(a, b)), lambda a, b: (a + b) / 2),
        (lambda e, a, b: halve(e, e.subtract(a, b)), lambda a, b: (a - b) / 2),
        (product, lambda a, b: a * b),
        (late, lambda a, b: 0 * a),
        (lambda e, a, b: e.negate(e.from_ntt(a)), lambda a, b: -a),
        (lambda e, a, b: e.from_ntt(e.rotate(a, shift)), lambda a, b: np.roll(a, shift, -1)),
        (lambda e, a, b: e.rotate_many(a, [0, *SHIFTS])[2], lambda a, b: np.roll(a, SHIFTS[1], -1)),
        (lambda e, a, b: e.conjugate(a), lambda a, b: a.conj()),
        (lambda e, a, b: e.rescale(e.multiply_plaintext(a, weights)), lambda a, b: a * weights),
        (lambda e, a, b: e.rescale(e.multiply_plaintext(a, e.encode(weights))), lambda a, b: a * weights),
        (lambda e, a, b: halve(e, e.add_plaintext(a, e.encode(weights, depth=1))), lambda a, b: (a + weights) / 2),
        (lambda e, a, b: halve(e, e.add_plaintext(a, 0.5j)), lambda a, b: (a + 0.5j) / 2),
        (lambda e, a, b: e.drop_to(a, max_depth - 1), lambda a, b: a),
    ]
    return steps[random.integers(len(steps))]


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_random_sequences_match_numpy_and_all_evaluators_agree_on_the_states(config):
    rig = make_rig(config, rotations=SHIFTS, conjugation=True)
    clear, counter = ClearEvaluator(config, noisy=False), CostCounter(config)
    inputs = [rig.values(complex=True) / 2, rig.values(2)]
    pool = [
        (v, key.encrypt(v), clear.encrypt(v))
        for v, key in zip(inputs, (rig.secret, rig.secret.public_key()), strict=True)
    ]
    for _ in range(120):
        a, b = (pool[index] for index in rig.random.integers(len(pool), size=2))
        operation, reference = random_step(rig.random, config.slots, config.max_depth)
        before = a[1].data.clone()
        expected, x, simulated = reference(a[0], b[0]), operation(rig.engine, a[1], b[1]), operation(clear, a[2], b[2])
        rig.check(x, expected, max(64 * config.n / config.scale, 1e-14))
        assert np.abs(simulated.slots - expected).max() < max(64 * config.n / config.scale, 1e-14)
        assert x.state == simulated.state == operation(counter, a[1].state, b[1].state)
        assert torch.equal(before, a[1].data)
        if x.levels_left:
            pool.append((expected, x, simulated))
    assert rig.engine.keys.covers(counter.keys)


@pytest.mark.parametrize("config", [rl.CkksConfig(11, 0, 20, first_bits=24), rl.CkksConfig(17, 1)], ids=str)
def test_the_smallest_and_the_largest_secure_ring(config):
    rig = make_rig(config, rotations=[1])
    values = rig.values()
    rig.check(rig.engine.rotate(rig.secret.encrypt(values), 1), np.roll(values, 1), 8 * config.n / config.scale)


def test_states_through_a_product():
    rig = make_rig()
    engine, x = rig.engine, rig.secret.encrypt([3.0])
    square = engine.multiply(x, x)
    result = engine.rescale(engine.relinearize(square))
    assert (x.depth, x.levels_left, x.scale, x.components, x.data.shape) == (0, 6, 2.0**40, 2, (2, 7, 64))
    assert (square.depth, square.scale, square.components) == (0, 2.0**80, 3)
    assert (result.depth, result.scale, result.components) == (1, 2.0**80 / rig.config.primes[-1], 2)
    assert rig.secret.decrypt(square)[0] == pytest.approx(9)


def test_a_shared_division_gives_the_same_bits_as_two():
    rig = make_rig()
    engine, x = rig.engine, rig.secret.encrypt(rig.values(3))
    read_first = engine.relinearize(engine.multiply(x, x))
    assert read_first.data.shape[-2] == 7
    assert torch.equal(engine.rescale(read_first).data, product(engine, x, x).data)
    assert torch.equal(engine.evaluator.multiply_rescale(x, x).data, product(engine, x, x).data)


def test_sums_of_unequal_scales():
    rig = make_rig()
    engine, values = rig.engine, rig.values()
    x = rig.secret.encrypt(values)
    square = engine.multiply(x, x)
    rig.check(engine.add(square, x), values**2 + values)
    rig.check(engine.add(square, engine.drop_to(x, 1)), values**2 + values)
    rig.check(engine.subtract(engine.drop_to(x, 3), square), values - values**2)
    rig.check(engine.add(x, rig.secret.encrypt(values, scale=3 * 2.0**40)), 2 * values)
    odd = rig.secret.encrypt(values, scale=1.37 * 2.0**40)
    rig.check(engine.add(odd, engine.drop_to(x, 1)), 2 * values)
    with pytest.raises(rl.StateError, match="no integer"):
        engine.add(x, odd)


def test_an_integer_factor_takes_no_level():
    rig = make_rig()
    x = rig.secret.encrypt([2.0], depth=6)
    result = rig.engine.multiply_plaintext(x, -7, scale=1)
    assert result.state == x.state
    assert rig.secret.decrypt(result)[0] == pytest.approx(-14)
    with pytest.raises(rl.InputError, match="whole"):
        rig.engine.multiply_plaintext(x, 0.5, scale=1)


def test_what_cannot_be_done_right_is_a_state_error():
    rig = make_rig(rotations=[1], conjugation=True)
    engine, x, last = rig.engine, rig.secret.encrypt([1.0]), rig.secret.encrypt([1.0], depth=6)
    square = engine.multiply(x, x)
    for wrong in (
        lambda: engine.multiply(square, x),
        lambda: engine.rotate(square, 1),
        lambda: engine.conjugate(square),
        lambda: engine.linear_transform(square, {0: 1.0}),
        lambda: engine.linear_transform(engine.relinearize(square), {0: 1.0}),
        lambda: engine.polynomial(square, [0, 1, 1]),
        lambda: engine.polynomial(engine.relinearize(square), [0, 1, 1, 1]),
        lambda: engine.rescale(x),
        lambda: engine.rescale(last),
        lambda: engine.multiply(last, x),
        lambda: engine.multiply_plaintext(last, 0.5),
        lambda: engine.linear_transform(last, {0: 1.0}),
        lambda: engine.polynomial(engine.drop_to(x, 5), [0, 1, 1]),
        lambda: engine.drop_to(last, 5),
        lambda: engine.drop_to(x, 7),
        lambda: engine.drop_to(x, 0, 1.5 * x.scale),
        lambda: engine.encode([1.0], scale=float("nan")),
        lambda: engine.bootstrap(x),
    ):
        with pytest.raises(rl.StateError):
            wrong()


def test_results_that_would_show_their_values_are_hidden_again():
    rig = make_rig()
    engine, x = rig.engine, rig.secret.encrypt(rig.values(2))
    for result, expected in (
        (engine.subtract(x, x), 0),
        (engine.add(x, engine.negate(x)), 0),
        (engine.subtract(engine.add_plaintext(x, 2.0), x), 2),
        (engine.multiply_plaintext(x, 0), 0),
        (
            engine.multiply_plaintext(x, [[1.0], [0.0]]),
            rig.secret.decrypt(x).numpy() * np.pad([[1], [0]], [(0, 0), (0, 31)]),
        ),
        (engine.linear_transform(x, {0: [0.0]}), 0),
        (engine.polynomial(x, [0.25]), 0.25),
    ):
        assert result.data[:, 1].count_nonzero() > 0.99 * result.data[:, 1].numel()
        rig.check(result, expected)
    assert not torch.equal(engine.subtract(x, x).data, engine.subtract(x, x).data)


def test_keys_reach_only_to_the_depth_of_their_use():
    rig = make_rig(rotations={1: 0, 2: 4, 34: 5})
    keys, values = rig.engine.keys, rig.values()
    assert keys.rotations == (1, 2)
    assert keys.switching[2].data.nbytes <= keys.switching[1].data.nbytes / 2
    for depth in (4, 5, 6):
        for shift, x in zip(
            [1, 2], rig.engine.rotate_many(rig.secret.encrypt(values, depth=depth), [1, 2]), strict=True
        ):
            rig.check(x, np.roll(values, shift))
    with pytest.raises(rl.MissingKeyError, match="starts at depth 4"):
        rig.engine.rotate(rig.secret.encrypt(values, depth=3), 2)
    assert keys.request.saved_bytes(rig.config) <= len(keys.to_bytes()) < keys.request.saved_bytes(rig.config) + 3000


def test_missing_keys_are_named():
    rig = make_rig()
    x = rig.secret.encrypt([1.0])
    with pytest.raises(rl.MissingKeyError, match=r"rotations=\[-4\]"):
        rig.engine.rotate(x, -4)
    with pytest.raises(rl.MissingKeyError, match="conjugation=True"):
        rig.engine.conjugate(x)
    rig.check(rig.engine.rotate(x, 32), np.eye(32)[0])


def test_many_hoisted_rotations():
    rig = make_rig(rotations=range(32))
    values, shifts = rig.values(), [*range(-20, 20), 3]
    for shift, x in zip(shifts, rig.engine.rotate_many(rig.secret.encrypt(values), shifts), strict=True):
        rig.check(x, np.roll(values, shift))


def test_uniform_halves_drawn_on_use_give_the_same_bits():
    rig = make_rig(rotations=[1, 2])
    frugal = rl.CkksEngine(rig.config, rig.engine.keys, cache_bytes=0)
    for depth in (0, 5):
        x, diagonals = rig.secret.encrypt(rig.values(), depth=depth), {k: rig.values() for k in range(4)}
        assert torch.equal(product(frugal, x, x).data, product(rig.engine, x, x).data)
        assert torch.equal(frugal.linear_transform(x, diagonals).data, rig.engine.linear_transform(x, diagonals).data)
    assert frugal.evaluator.cache.nbytes == 0 < rig.engine.evaluator.cache.nbytes


def test_mix_ups_are_named():
    rig, other, deeper = make_rig(), make_rig(), make_rig(rl.CkksConfig(6, 7, security=None))
    x = rig.secret.encrypt([1.0])
    for wrong in (
        lambda: other.secret.decrypt(x),
        lambda: other.engine.negate(x),
        lambda: deeper.engine.negate(x),
        lambda: rl.CkksEngine(rig.config).add(x, other.secret.encrypt([1.0])),
        lambda: rig.engine.add_plaintext(x, deeper.engine.encode([1.0])),
        lambda: rl.CkksEngine(deeper.config, keys=rig.engine.keys),
    ):
        with pytest.raises(rl.KeyMismatchError):
            wrong()
    for wrong in (
        lambda: rig.engine.add(x, 1.0),
        lambda: rig.engine.add_plaintext(x, x),
        lambda: rig.engine.rotate(x, 1.5),
        lambda: rig.engine.add(rig.secret.encrypt(np.ones((2, 1))), rig.secret.encrypt(np.ones((3, 1)))),
        lambda: rl.CkksEngine(rig.config, keys=rig.secret),
        lambda: rig.secret.evaluation_keys(rotations=3),
        lambda: rig.secret.decrypt(rig.engine.encode([1.0])),
    ):
        with pytest.raises(rl.InputError):
            wrong()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_all_but_the_secret_can_be_copied(clone):
    rig = make_rig()
    values = rig.values()
    x = rig.secret.encrypt(values)
    pending = rig.engine.relinearize(rig.engine.multiply(x, x))
    rig.check(product(clone(rig.engine), clone(x), x), values**2)
    rig.check(rig.engine.rescale(clone(pending)), values**2)
    with pytest.raises(rl.SecurityError):
        clone(rig.secret)


def test_threads_share_an_engine():
    rig = make_rig(rotations=[1])
    values = rig.values()
    x = rig.secret.encrypt(values)
    pending = rig.engine.relinearize(rig.engine.multiply(x, x))
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: rig.engine.rescale(rig.engine.rotate(pending, 1)), range(16)):
            rig.check(result, np.roll(values**2, 1))


def test_numpy_integers_serve_as_depths_and_scales():
    rig, one = make_rig(), np.int64(1)
    values = rig.values()
    x = rig.secret.public_key(one).encrypt(values, depth=one)
    y = rig.engine.drop_to(rig.engine.multiply_plaintext(x, 3, scale=one), one + one)
    rig.check(rl.from_bytes(y.to_bytes()), 3 * values, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, x: e.multiply_plaintext(x, e.encode(2), scale=1), "encoded already"),
        (lambda e, x: e.add_plaintext(x, np.ma.masked_array([1, 2], [0, 1])), "masked entries"),
        (lambda e, x: e.rotate_many(x, torch.tensor(1)), "a list of shifts"),
        (lambda e, x: rl.CkksEngine(e.config, cache_bytes="1G"), "cache_bytes"),
        (lambda e, x: x.save(io.BytesIO()), "use to_bytes"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    rig = make_rig()
    with pytest.raises(rl.InputError, match=message):
        call(rig.engine, rig.secret.encrypt([1.0]))


def test_a_scale_that_would_leave_only_noise_is_refused():
    rig = make_rig()
    engine, x = rig.engine, rig.secret.encrypt(values := rig.values())
    for wrong in (
        lambda: engine.drop_to(x, 1, scale=1),
        lambda: engine.drop_to(x, 3, scale=32.0),
        lambda: engine.polynomial(x, [0, 1], scale=1),
        lambda: engine.linear_transform(x, {0: 1.0}, scale=1),
    ):
        with pytest.raises(rl.StateError, match="only noise"):
            wrong()
    rig.check(engine.drop_to(x, 1, scale=2.0**25), values, 1e-5)
