"""Every operation, on every CPU target, against Python integers."""

import random
from functools import reduce

import numpy as np
import pytest
import torch

from ringloom.rns import Automorphism, Residues, Runner
from tests.rns import integers as z

RING = z.ring_of(5, 50, 47, 50, 44, 20, 30, 48, 49)
ALL = range(len(RING.moduli))


def forward(ev, x):
    return tuple(map(ev.ntt, x))


def inverse(ev, x):
    return tuple(map(ev.inverse_ntt, x))


def arithmetic(ev, x):
    a, b = x
    return ev.add(a, b), ev.subtract(a, b), ev.negate(a), ev.multiply(a, b), ev.multiply_integer(a, -(3**70)), b


def test_arithmetic(device):
    x = z.random_residues(RING, ALL, 2, batch=(20,))
    a, b = z.exact(x)[:, 0], z.exact(x)[:, 1]
    expected = np.stack([a + b, a - b, -a, a * b, a * -(3**70), b], axis=1) % z.moduli_of(RING, ALL)
    assert (z.exact(Runner(RING, device).run(arithmetic, x)) == expected).all()


def dot(ev, a, b):
    return (reduce(ev.add, map(ev.multiply, a, b)),)


@pytest.mark.parametrize("count", [1, 2, 4, 5, 12, 16, 17, 70])
@pytest.mark.parametrize("width", [1, 2, 8, 16, 32])
def test_sums_of_products_do_not_overflow(device, count, width):
    q = z.moduli_of(RING, ALL)
    a, b = (z.random_residues(RING, ALL, count, seed, batch=(2,)) for seed in (1, 2))
    a.data[0] = b.data[0] = torch.from_numpy((q - 1).astype(np.int64))
    b = Residues(b.data[..., :width], ALL)
    expected = (z.exact(a) * z.exact(b).repeat(RING.n // width, axis=-1)).sum(1, keepdims=True) % q
    assert (z.exact(Runner(RING, device).run(dot, a, b)) == expected).all()


def weigh(ev, x, factors):
    return (reduce(ev.add, map(ev.multiply_integer, x, factors)),)


def dot_of_transforms(ev, a, b):
    return dot(ev, forward(ev, a), b)


@pytest.mark.parametrize("count", [1, 5, 6, 16])
def test_the_largest_scalars_and_lazy_transforms_do_not_overflow(device, count):
    q, runner = z.moduli_of(RING, ALL), Runner(RING, device)
    a, b = (z.random_residues(RING, ALL, count, seed, batch=(50,)) for seed in (1, 2))
    a.data[0] = b.data[0] = torch.from_numpy((q - 1).astype(np.int64))
    half = RING.product(ALL) // 2  # (q - 1) / 2 modulo every prime
    for factors in ((half,) * count, (-half,) * count):
        expected = (z.exact(a) * factors[0]).sum(1, keepdims=True) % q
        assert (z.exact(runner.run(weigh, a, factors)) == expected).all()
    expected = (z.exact(runner.run(forward, a)) * z.exact(b)).sum(1, keepdims=True) % q
    assert (z.exact(runner.run(dot_of_transforms, a, b)) == expected).all()


def test_a_conversion_from_more_limbs_than_one_sum_takes(device):
    ring = z.ring_of(5, *[50] * 19, 48, 44, 20)
    narrow, wide = range(18), range(22)
    coefficients = centred(ring.product(narrow))
    result = Runner(ring, device).run(extend, z.as_residues(ring, narrow, coefficients), wide, True)
    assert (z.exact(result)[0] == z.transform(ring, wide, coefficients)).all()


@pytest.mark.parametrize("log_n", [4, 6, 7, 11, 17])
def test_transforms(device, log_n):
    ring = z.ring_of(log_n, 50, 48, 47, 44, 22)
    basis, runner = range(5), Runner(ring, device)
    x = z.random_residues(ring, basis, 2)
    x.data[1] = torch.tensor(ring.moduli)[:, None] - 1
    y = runner.run(forward, x)
    for part in range(2):
        for row, q in enumerate(ring.moduli):
            coefficients = x.data[part, row].tolist()
            for index in range(ring.n) if log_n < 8 else (0, ring.n // 3, ring.n - 1):
                assert y.data[part, row, index] == z.evaluate(coefficients, z.point(ring, q, index), q)
    assert torch.equal(runner.run(inverse, y).data, x.data)
    assert torch.equal(runner.run(forward, runner.run(inverse, x)).data, x.data)


def permute(ev, x, by):
    return (ev.automorphism(x[0], by),)


def test_every_automorphism(device):
    coefficients = [random.Random(k).randrange(1 << 60) for k in range(RING.n)]
    x, runner = z.as_residues(RING, range(2), coefficients), Runner(RING, device)
    for galois in range(1, 2 * RING.n, 2):
        image = [0] * RING.n
        for k, coefficient in enumerate(coefficients):
            wraps, position = divmod(k * galois, RING.n)
            image[position] = -coefficient if wraps % 2 else coefficient
        assert (z.exact(runner.run(permute, x, Automorphism(galois)))[0] == z.transform(RING, range(2), image)).all()


def extend(ev, x, basis, exact):
    return (ev.extend(x[0], basis, exact=exact),)


def divide(ev, x, basis):
    return (ev.divide(x[0], basis),)


def lift(ev, x, basis):
    return (ev.lift(x[0], basis),)


def centred(modulus, seed=0):
    rng, near_half = random.Random(seed), modulus // 2 - (modulus >> 40)
    return [0, 1, -1, near_half, -near_half, *(rng.randrange(-near_half, near_half) for _ in range(RING.n - 5))]


@pytest.mark.parametrize("narrow", [range(1), range(4, 5), range(2, 6), range(1, 7), range(5)])
def test_basis_conversion(device, narrow):
    runner, modulus = Runner(RING, device), RING.product(narrow)
    coefficients = centred(modulus)
    x = z.as_residues(RING, narrow, coefficients)
    assert (z.exact(runner.run(extend, x, ALL, True))[0] == z.transform(RING, ALL, coefficients)).all()

    weights = [(q, modulus // q) for q in RING.moduli[narrow.start : narrow.stop]]
    loose = [sum(((c * pow(w, -1, q) + q // 2) % q - q // 2) * w for q, w in weights) for c in coefficients]
    assert (z.exact(runner.run(extend, x, ALL, False))[0] == z.transform(RING, ALL, loose)).all()

    divisor = RING.product(ALL) // modulus
    lifted = [c * divisor for c in coefficients]
    assert (z.exact(runner.run(lift, x, ALL))[0] == z.transform(RING, ALL, lifted)).all()
    wide = z.as_residues(RING, ALL, [c + r for c, r in zip(lifted, reversed(centred(divisor, 1)), strict=True)])
    assert torch.equal(runner.run(divide, wide, narrow).data, x.data)


def test_integers_go_in_and_come_out(device):
    runner = Runner(RING, device)
    words = np.random.default_rng(0).integers(-(2**63), 2**63, (1, RING.n))
    words[0, :4] = -(2**63), 2**63 - 1, 0, -1
    floats = np.rint(words * 2.0 ** np.arange(-60, 4 * RING.n - 60, 4))
    for numbers in (words, floats):
        x = runner.from_integers(numbers, ALL)
        assert (z.exact(x)[0] == z.transform(RING, ALL, [int(c) for c in numbers[0]])).all()
        np.testing.assert_allclose(runner.to_floats(x), numbers.astype(float), rtol=1e-15)
    assert (
        runner.to_floats(runner.from_integers(words >> 20, ALL, ntt=False), ntt=False).tolist()
        == (words >> 20).tolist()
    )


@pytest.mark.parametrize("run", [2, 8, 32])
def test_a_polynomial_in_a_power_of_x_is_stored_narrow(device, run):
    coefficients = np.zeros(RING.n, np.int64)
    coefficients[::run] = np.arange(RING.n // run) - 3
    x = Runner(RING, device).from_integers(coefficients[None, ::run], ALL)
    assert (z.exact(x)[0].repeat(run, axis=-1) == z.transform(RING, ALL, coefficients.tolist())).all()


@pytest.mark.parametrize("bits", [30, 200])
def test_half_a_transform_is_the_first_half_of_the_words(device, bits):
    numbers = np.rint(np.random.default_rng(0).uniform(-1, 1, (2, RING.n)) * 2.0**bits)
    halves = z.exact(Runner(RING, device).first_halves(numbers, ALL[2:6]))
    for half, coefficients in zip(halves, numbers, strict=True):
        assert (half == z.transform(RING, ALL[2:6], list(map(int, coefficients)))[:, : RING.n // 2]).all()


def uses_of_weights(ev, x, weights, by):
    return dot(ev, x, weights)[0], ev.multiply(x[0], weights[1]), ev.automorphism(weights[0], by)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(("log_n", "run"), [(5, 1), (6, 2), (7, 4), (14, 1), (17, 4096)])
def test_compact_polynomials_read_as_whole_ones(device, log_n, run, mirrored):
    """The primes lie on both sides of 2^32, and the longest runs are as long as a tile."""
    ring, basis = z.ring_of(log_n, 32, 33, 28), range(3)
    runner, x, weights = Runner(ring, device), *(z.random_residues(ring, basis, 2, seed) for seed in (1, 2))
    stored = Residues(weights.data[..., : ring.n // run >> mirrored], basis)
    compact, whole = runner.compact(stored, mirrored), stored.data.cpu().numpy()
    assert sum(piece.data.nbytes for piece in compact.pieces) == whole.nbytes * 2 // 3
    whole = (np.concatenate([whole, whole[..., ::-1]], -1) if mirrored else whole).repeat(run, -1)
    places = np.arange(0, ring.n, 1 if log_n < 8 else 37)
    a, b = (each[..., places].astype(object) for each in (x.data.cpu().numpy(), whole))
    expected = np.stack([(a * b).sum(0), a[0] * b[1], whole[0][:, ring.n - 1 - places]]) % z.moduli_of(ring, basis)
    found = runner.run(uses_of_weights, x, compact, Automorphism(2 * ring.n - 1))
    assert (found.data.cpu().numpy()[..., places] == expected).all()


def random_program(seed):
    """Steps (operation, operand, operand) over a growing list of values that starts with three inputs."""
    rng = random.Random(seed)
    names = ["add", "subtract", "multiply", "multiply", "negate", "ntt", "inverse_ntt", "automorphism", "keep", "round"]
    return tuple((rng.choice(names), rng.randrange(max(0, k - 4), k), rng.randrange(k)) for k in range(3, 28))


def step(ev, a, b, name):
    if name == "automorphism":
        return (ev.automorphism(a[0], Automorphism(5)),)
    if name == "round":
        return (ev.extend(ev.divide(a[0], range(1, 3)), range(4)),)
    return (getattr(ev, name)(*a, *(b if name in ("add", "subtract", "multiply") else ())),)


def whole(ev, inputs, program):
    values = list(inputs)
    for name, i, j in program:
        values.append(step(ev, values[i], values[j], name))
    return values[-6:]


@pytest.mark.parametrize("seed", range(8))
def test_fusion_changes_no_bit(device, seed):
    ring = z.ring_of(13, 50, 44, 47, 30)  # longer than a tile
    runner, program = Runner(ring, device), random_program(seed)
    values = [z.random_residues(ring, range(4), seed=k) for k in range(2)] + [runner.constant(-7, range(4))]
    fused = runner.run(whole, values, program)
    for name, i, j in program:
        values.append(runner.run(step, values[i], values[j], name))
    assert all(torch.equal(a.data, b.data) for a, b in zip(fused, values[-6:], strict=True))
