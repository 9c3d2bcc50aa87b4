"""Arguments keep their primes for good, and primes from a file are held to all that the file claims."""

import math
import pickle
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import pytest
import sympy
import torch

import ringloom as rl
from ringloom.ckks import KeyRequest
from ringloom.ckks.parameters.chain import Chain, Level
from ringloom.ckks.parameters.config import with_chain
from ringloom.ckks.parameters.security import SPARSE_KEY_BITS
from ringloom.ckks.saved import read_request
from ringloom.rns import primes_below
from ringloom.storage import Fields
from tests.ckks.golden_chains import calls, outcome
from tests.storage.mutation import with_fields
from tests.storage.specimens import retuned

TOY = rl.CkksConfig(6, 3, security=None, digits=2)
REFRESH = rl.CkksConfig.for_bootstrapping(6, security=None, max_depth=2)


def test_arguments_give_the_chains_of_the_first_release_and_those_can_be_read():
    golden = Path(__file__).with_name("golden_chains.txt").read_text().splitlines()
    for (make, arguments), expected in zip(calls(), golden, strict=True):
        assert outcome(make, arguments) == expected, arguments
        if not expected.endswith("Error"):
            config = make(**arguments)
            assert with_chain(config.chain, **asdict(config)) == config
            if config.bootstrap_levels and config.security:
                assert sparse_key_bits(config) <= SPARSE_KEY_BITS


def reread(config, change):
    """Through a real file, with a right checksum."""
    data = rl.SecretKey.generate(config).to_bytes()
    return rl.from_bytes(with_fields(data, lambda fields: change(fields["config"]))).config


def primes(bits, count, config):
    return list(islice(primes_below(2**bits, config.log_n, config.chain.moduli), count))


def first_special(value):
    return lambda config: config["chain"]["special_primes"].__setitem__(0, value)


def chain(**members):
    return lambda config: config["chain"].update(members)


def level(index, **members):
    return lambda config: config["chain"]["levels"][index].update(members)


def first_prime(start, step):
    return next(q for q in range(start, 2**62, step) if sympy.isprime(q))


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (TOY, first_special(7681 * 12289), "not a prime"),
        # A Carmichael number, which passes Fermat's test.
        (TOY, first_special(math.prod(k * 64 * 16 + 1 for k in (6, 12, 18))), "not a prime"),
        (TOY, first_special(first_prime(2**44 + 65, 128)), "1 modulo 2N = 128"),
        (TOY, first_special(first_prime(2**50 + 1, 128)), "13 to 50 bits"),
        (TOY, first_special(257), "13 to 50 bits"),
        (TOY, first_special(-TOY.special_primes[0]), "should be an integer"),
        (TOY, first_special(float(TOY.special_primes[0])), "should be an integer"),
        (TOY, first_special(TOY.primes[1]), "distinct"),
        (TOY, chain(special_primes=primes(44, 2048, TOY)), "at most 2048 primes"),
        (TOY, chain(special_primes=[]), "from one to all of the special primes"),
        (TOY, chain(special_primes=primes(20, len(TOY.special_primes), TOY)), "too small for the widest digit"),
        (TOY, chain(levels=[]), "needs 4 levels"),
        (TOY, chain(digits=[]), "divide the 4 primes"),
        (TOY, chain(digits=[2, 1]), "divide the 4 primes"),
        (TOY, chain(digits=[4, 0]), "divide the 4 primes"),
        (TOY, chain(digits=[2, 1, 1]), "cannot have 3 digits"),
        (TOY, chain(digits=[4]), "too small for the widest digit"),
        (TOY, level(1, primes=[]), "each with a prime"),
        (TOY, level(1, primes=primes(39, 1, TOY)), "depth 2 does not follow"),
        (TOY, level(3, primes=primes(40, 1, TOY)), "about 50 bits, not 40"),
        (TOY, level(0, specials=1), "no more than the one above"),
        (TOY, level(3, specials=0), "from one to all"),
        (TOY, level(0, specials=9), "from one to all"),
        (TOY, level(2, scale=2.0**40), "does not follow"),
        (TOY, level(0, scale=0), "scale at depth 0"),
        (TOY, level(0, scale=float("nan")), "should be a number"),
        (TOY, lambda config: config.update(max_depth=4), "needs 5 levels"),
        (TOY, lambda config: config.update(precision_bits=16), "needs 18 levels"),
        (TOY, lambda config: config.update(log_n=12), "1 modulo 2N = 8192"),
        (TOY, lambda config: config.pop("chain"), "should be an object"),
        (TOY, lambda config: config.update(chain="0" * 16), "other primes"),
        (TOY, lambda config: config.update(ring="real"), "field 'config.ring'.*upgrade"),
        (REFRESH, level(0, primes=primes(30, 1, REFRESH)), "depth -11 should have about 40 bits"),
        (REFRESH, lambda config: config.update(precision_bits=4), "should have about"),
    ],
)
def test_an_invalid_chain_is_refused(config, change, message):
    assert reread(config, lambda config: None) == config
    with pytest.raises(rl.FormatError, match=message):
        reread(config, change)


def test_a_file_cannot_claim_a_level_that_its_primes_miss():
    config = rl.CkksConfig(13, 2)
    assert 147 < config.modulus_bits <= 214
    with pytest.raises(rl.SecurityError, match="allows 147"):
        reread(config, lambda config: config.update(security=192))
    with pytest.raises(rl.SecurityError, match="allows 214"):
        reread(rl.CkksConfig(13, 4, security=None), lambda config: config.update(security=128))


def test_the_bound_counts_every_prime_to_the_bit():
    """Even one that no key switch uses: the arguments and Q stay those of a secure configuration."""
    config = rl.CkksConfig(14, 2)
    filler = primes(40, (430 - config.modulus_bits) // 40 - 1, config)
    left = 430 - math.prod((*config.chain.moduli, *filler)).bit_length()

    def padded(bits):
        last = primes(left // 2, 10, config)[-1], primes(bits - left // 2, 11, config)[-1]
        return reread(config, chain(special_primes=[*filler, *last, *config.special_primes]))

    assert padded(left).modulus_bits == 430
    with pytest.raises(rl.SecurityError, match=r"431 bits in all.*allows 430"):
        padded(left + 1)


def test_a_file_cannot_widen_the_key_under_the_sparse_secret():
    config = rl.CkksConfig.for_bootstrapping(max_depth=4)

    def use_all_special_primes(config):
        for level in config["chain"]["levels"]:
            level["specials"] = len(config["chain"]["special_primes"])

    with pytest.raises(rl.SecurityError, match="sparse secret over 342 bits"):
        reread(config, use_all_special_primes)


def sparse_key_bits(config):
    return config.ring.product(config.switching(config.depths[-1]).basis).bit_length()


def test_a_wide_key_under_the_sparse_secret_opens_and_is_not_made():
    def use_more_special_primes(config):
        for level in config["chain"]["levels"]:
            level["specials"] = max(level["specials"], 4)

    wide = reread(rl.CkksConfig.for_bootstrapping(max_depth=4), use_more_special_primes)
    assert 162 < sparse_key_bits(wide) <= 342
    request = KeyRequest.of({"to_sparse": wide.depths[-1]})
    assert read_request(Fields([["to_sparse", wide.depths[-1]]], "keys"), wide) == request
    with pytest.raises(rl.SecurityError, match=f"{sparse_key_bits(wide)} bits.*no key is made for more than 162"):
        rl.SecretKey.generate(wide).keys_for(request)


def test_parameters_with_their_own_primes_are_told_apart():
    own = retuned(TOY)
    assert own != TOY and repr(own) != repr(TOY) and len({own, TOY, pickle.loads(pickle.dumps(own))}) == 2
    assert reread(own, lambda config: None).chain == own.chain
    with pytest.raises(rl.KeyMismatchError):
        rl.CkksEngine(TOY, keys=rl.SecretKey.generate(own).evaluation_keys())


def test_the_narrowest_primes_compute_beside_the_widest():
    narrow, wide = (tuple(islice(primes_below(2**bits, 4), 8)) for bits in (13, 50))
    levels = (Level(narrow[:3], 2.0**40, 5), Level((wide[0], narrow[3]), 2.0**40, 5))
    own = Chain((narrow[4], *wide[1:4], narrow[5]), levels, (3, 2))
    config = with_chain(own, log_n=4, max_depth=1, security=None, level_bits=(39,), first_bits=63)
    secret, x = rl.SecretKey.generate(config), torch.linspace(-1, 1, 8, dtype=torch.float64)
    keys = secret.evaluation_keys()
    engine, hidden = rl.CkksEngine(config, keys=keys), secret.public_key().encrypt(x)
    square = engine.rescale(engine.relinearize(engine.multiply(hidden, hidden)))
    assert torch.allclose(secret.decrypt(square), x * x, atol=1e-8)
