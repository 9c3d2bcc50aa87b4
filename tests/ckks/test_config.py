import copy
import math
import pickle

import numpy as np
import pytest
import sympy

import ringloom as rl
from ringloom.ckks.parameters.released.digits import MARGIN_BITS

# The published table, written out again so that a slip in the source shows.
TABLE = {
    128: {12: 106, 13: 214, 14: 430, 15: 868, 16: 1747, 17: 3523},
    192: {13: 147, 14: 297, 15: 597, 16: 1199},
    256: {13: 114, 14: 230, 15: 462, 16: 929},
}


def deepest(log_n, security, scale_bits):
    for depth in range(TABLE[security][log_n] // scale_bits, -1, -1):
        try:
            return rl.CkksConfig(log_n, depth, scale_bits, security)
        except rl.SecurityError:
            continue
    raise AssertionError("Not even depth 0 fits.")


@pytest.mark.parametrize(("security", "log_n"), [(level, n) for level, row in TABLE.items() for n in row])
def test_the_deepest_configuration_stays_within_the_table_and_uses_it(security, log_n):
    config = deepest(log_n, security, 32)
    moduli = config.primes + config.special_primes
    assert math.prod(moduli).bit_length() == config.modulus_bits <= TABLE[security][log_n]
    assert math.prod(config.primes).bit_length() > TABLE[security][log_n] - 42 - 32 - 1
    assert len(set(moduli)) == len(moduli)
    assert all(sympy.isprime(q) and q % (2 * config.n) == 1 and q < 2**50 for q in moduli)


def test_a_configuration_over_the_table_is_refused_unless_security_is_waived():
    with pytest.raises(rl.SecurityError, match=r"allows 430 in all.*larger log_n"):
        rl.CkksConfig(14, 9)
    with pytest.raises(rl.SecurityError, match="too small"):
        rl.CkksConfig(8, 1)
    assert rl.CkksConfig(14, 9, security=None).modulus_bits > 430


@pytest.mark.parametrize("scale_bits", [20, 33, 40, 49, 50, 51, 64, 100])
def test_scales_follow_from_the_groups_and_stay_near_their_size(scale_bits):
    config = rl.CkksConfig(7, 30, scale_bits, None)
    for depth in range(30):
        assert config.modulus(depth) == config.modulus(depth + 1) * config.group(depth)
        assert config.scale_at(depth + 1) == pytest.approx(config.scale_at(depth) ** 2 / config.group(depth), rel=1e-15)
        assert abs(math.log2(config.scale_at(depth + 1)) - scale_bits) < 0.1
    assert math.log2(config.modulus(30)) == pytest.approx(scale_bits + 10, abs=0.01)


def test_levels_of_their_own_width_keep_the_scale():
    config = rl.CkksConfig(8, 3, 40, None, level_bits=[25, 40, 60], first_bits=70)
    assert [round(math.log2(config.group(depth))) for depth in range(3)] == [25, 40, 60]
    assert round(math.log2(config.modulus(3))) == 70
    assert round(math.log2(config.plaintext_scale(0))) == 25
    assert config.scale_at(1) == config.scale


@pytest.mark.parametrize("arguments", [(14, 7), (15, 15), (16, 24)])
def test_special_primes_exceed_each_digit_at_every_depth(arguments):
    config = rl.CkksConfig(*arguments)
    for depth in config.depths:
        basis, modulus, digits, factor = config.switching(depth)
        special = config.ring.product(range(basis.start, modulus.start))
        assert [row for digit in digits for row in digit] == list(modulus)
        assert all(math.log2(special / config.ring.product(digit)) > MARGIN_BITS - 0.01 for digit in digits)
        assert (factor * math.prod(config.special_primes) - special) % config.modulus(depth) == 0
    assert len(config.switching(config.max_depth).basis) == 3


@pytest.mark.parametrize("digits", [1, 2, 3, 5])
def test_the_number_of_digits_can_be_chosen(digits):
    assert len(rl.CkksConfig(8, 9, security=None, digits=digits).switching(0).digits) == digits


def test_a_tight_ring_splits_its_first_modulus_to_fit():
    config = rl.CkksConfig(np.int64(13), np.int64(3))
    assert [q.bit_length() for q in config.primes[:2]] == [25, 25]
    assert config.modulus_bits <= 214


def test_configurations_are_values():
    config = rl.CkksConfig(log_n=15, max_depth=15, scale_bits=40)
    assert config.slots == 16384
    assert {config} == {rl.CkksConfig(15, 15), copy.deepcopy(config), pickle.loads(pickle.dumps(config))}
    assert config != rl.CkksConfig(15, 14)
    assert eval(repr(config), {"CkksConfig": rl.CkksConfig}) == config
    with pytest.raises(AttributeError):
        config.max_depth = 3


@pytest.mark.parametrize(
    "wrong",
    [
        {"log_n": 18},
        {"log_n": 8.0},
        {"max_depth": -1},
        {"max_depth": None},
        {"max_depth": True},
        {"scale_bits": 19},
        {"scale_bits": 101},
        {"security": 100},
        {"security": [128]},
        {"digits": 0},
        {"level_bits": (40,)},
        {"level_bits": (40, "40")},
        {"first_bits": 50, "precision_bits": 16},
        {"log_n": 17, "scale_bits": 20, "max_depth": 12},
    ],
)
def test_wrong_parameters_are_named(wrong):
    with pytest.raises(rl.InputError):
        rl.CkksConfig(**{"log_n": 8, "max_depth": 2, "security": None, **wrong})


@pytest.mark.parametrize(("precision", "levels"), [(16, 12), (24, 8)])
def test_bootstrapping_parameters_keep_to_both_rows_of_the_table(precision, levels):
    config = rl.CkksConfig.for_bootstrapping(precision_bits=precision)
    assert (config.log_n, config.max_depth, config.scale_bits) == (16, levels, 40)
    assert config.modulus_bits <= 1747
    basis, modulus, _, _ = config.switching(config.depths[-1])
    assert len(basis) - len(modulus) <= 2
    assert config.ring.product(basis).bit_length() <= 342


@pytest.mark.parametrize("arguments", [(14, 16, 128), (16, 16, 192), (16, 16, 256), (15, 24, 128)])
def test_bootstrapping_is_refused_where_the_table_does_not_cover_it(arguments):
    with pytest.raises(rl.SecurityError):
        rl.CkksConfig.for_bootstrapping(*arguments)
