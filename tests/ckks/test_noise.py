"""Noise against its formulas, against the clear evaluator's, and against SEAL's."""

import math
from itertools import pairwise

import numpy as np
import pytest

import ringloom as rl
from ringloom.ckks import noise
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.keys.flooding import _BASE_SIGMA, _weights
from tests.ckks.rigs import make_rig, product, rms

CONFIG = rl.CkksConfig(11, 6, security=None)


def test_fresh_noise_has_the_promised_variance():
    rig = make_rig(CONFIG)
    values = rig.values(16)
    secret, public = (rms(rig.error(key.encrypt(values), values)) for key in (rig.secret, rig.secret.public_key()))
    assert secret * CONFIG.scale == pytest.approx(math.sqrt(1024 * (3.2**2 + 1 / 6)), rel=0.03)
    assert public * CONFIG.scale == pytest.approx(noise.rounding(CONFIG), rel=0.05)


DIAGONALS = dict(enumerate(np.random.default_rng(1).uniform(-1, 1, (12, 1024))))
PROGRAMS = {
    "rotate": lambda e, x: e.rotate(x, 1),
    "rotate deep": lambda e, x: e.rotate(e.drop_to(x, 6), 1),
    "square": lambda e, x: product(e, x, x),
    "rescale first": lambda e, x: e.relinearize(e.rescale(e.multiply(x, x))),
    "coarse plaintext": lambda e, x: e.multiply_plaintext(x, DIAGONALS[0], scale=2.0**20),
    "transform": lambda e, x: e.linear_transform(x, DIAGONALS),
    "coarse transform": lambda e, x: e.linear_transform(e.multiply_plaintext(x, 1, scale=2.0**20), DIAGONALS),
    "polynomial": lambda e, x: e.polynomial(x, 1 / np.arange(1, 17) ** 2),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_clear_evaluator_has_the_noise_of_the_real_one(program):
    rig = make_rig(CONFIG, rotations=range(12))
    values = rig.values(4)
    exact, noisy = (
        program(e, e.encrypt(values)).slots for e in (ClearEvaluator(CONFIG, noisy=False), ClearEvaluator(CONFIG))
    )
    assert rms(rig.error(program(rig.engine, rig.secret.encrypt(values)), exact)) == pytest.approx(
        rms(noisy - exact), rel=0.25
    )


def seal_errors(log_n, depth, values):
    api = pytest.importorskip("tenseal.sealapi")
    parameters = api.EncryptionParameters(api.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(1 << log_n)
    parameters.set_coeff_modulus(api.CoeffModulus.Create(1 << log_n, [50, *[40] * depth, 50]))
    context = api.SEALContext(parameters, True, api.SEC_LEVEL_TYPE.TC128)
    generator, relinearization, galois = api.KeyGenerator(context), api.RelinKeys(), api.GaloisKeys()
    generator.create_relin_keys(relinearization)
    generator.create_galois_keys([3], galois)
    encoder, evaluator, secret = api.CKKSEncoder(context), api.Evaluator(context), generator.secret_key()

    def error(x, expected):
        plaintext = api.Plaintext()
        api.Decryptor(context, secret).decrypt(x, plaintext)
        return rms(np.array(encoder.decode_double(plaintext)) - expected)

    plaintext, x, square, rotated = api.Plaintext(), *(api.Ciphertext(context) for _ in range(3))
    encoder.encode(values.tolist(), 2.0**40, plaintext)
    api.Encryptor(context, secret).encrypt_symmetric(plaintext, x)
    evaluator.multiply(x, x, square)
    evaluator.relinearize_inplace(square, relinearization)
    evaluator.rescale_to_next_inplace(square)
    evaluator.rotate_vector(x, 1, galois, rotated)
    return error(x, values), error(square, values**2), error(rotated, np.roll(values, -1))


@pytest.mark.parametrize(("log_n", "depth"), [(13, 2), (14, 7), pytest.param(15, 15, marks=pytest.mark.slow)])
def test_noise_is_within_a_bit_of_seals(log_n, depth):
    rig = make_rig(rl.CkksConfig(log_n, depth), rotations=[-1])
    values = rig.values()
    x = rig.secret.encrypt(values)
    results = (x, values), (product(rig.engine, x, x), values**2), (rig.engine.rotate(x, -1), np.roll(values, -1))
    for result, theirs in zip(results, seal_errors(log_n, depth, values), strict=True):
        assert rms(rig.error(*result)) < 2 * theirs


@pytest.mark.parametrize("bits", [40, 100])
def test_flooding_adds_fresh_noise_of_the_width_asked_for(bits):
    rig = make_rig(rl.CkksConfig(11, 1, bits, None))
    values = rig.values(4)
    x = rig.secret.encrypt(values)
    first, second = (rig.secret.decrypt(x, flooding=1e-3).numpy() - values for _ in range(2))
    assert 0.97e-3 < rms(first) < 1.5e-3
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.06


def test_flooding_is_never_narrower_than_asked_and_leaves_no_gaps():
    for sigma in np.geomspace(100, 2.0**90, 500):
        weights = list(_weights(sigma))
        assert sigma * (1 - 1e-12) <= _BASE_SIGMA * math.hypot(*weights) < (1.03 if sigma > 1e4 else 1.5) * sigma
        assert weights[0] == 1 and all(b <= 8 * a for a, b in pairwise(weights))
