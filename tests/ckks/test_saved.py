import copy
import math
import pickle
import stat
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import ringloom as rl
from ringloom.ckks.saved import load_keys_lazily
from ringloom.storage import contents_of
from tests.storage.mutation import with_fields

CONFIG = rl.CkksConfig(log_n=6, max_depth=3, security=None)
VALUES = torch.linspace(-1, 1, CONFIG.slots, dtype=torch.float64)


@pytest.fixture
def secret():
    return rl.SecretKey.generate(CONFIG)


def again(value):
    data = value.to_bytes()
    assert len(data) == contents_of(value).size
    return rl.from_bytes(data)


def test_ciphertexts_in_every_state_come_back_bit_for_bit(secret):
    engine = rl.CkksEngine(CONFIG, keys=secret.evaluation_keys())
    x = secret.encrypt(VALUES)
    product = engine.multiply(x, x)
    batches = secret.encrypt(torch.rand(2, 3, 5), depth=2), secret.encrypt(torch.zeros(0, 5))
    derived = product, engine.relinearize(product), engine.from_ntt(x), engine.drop_to(x, 3), engine.negate(x)
    for value in (x, secret.public_key().encrypt(VALUES * 1j), *batches, *derived):
        loaded = again(value)
        assert torch.equal(loaded.data, value.data)
        assert (loaded.config, loaded.state, loaded.key_id) == (CONFIG, value.state, value.key_id)
        assert (loaded.content, loaded.seeds) == (value.content, value.seeds)


def test_a_seed_that_no_longer_gives_its_half_is_not_used(secret):
    x = secret.encrypt(VALUES)
    stale = replace(secret.encrypt(-VALUES), seeds=x.seeds)
    assert torch.equal(again(stale).data, stale.data)


def test_loaded_keys_compute(secret):
    keys = again(secret.evaluation_keys(rotations={1: 0, -4: 2}, conjugation=True))
    engine, x = rl.CkksEngine(keys.config, keys=keys), again(secret.public_key(1)).encrypt(VALUES, depth=1)
    y = engine.conjugate(engine.rotate(engine.rescale(engine.relinearize(engine.multiply(x, engine.rotate(x, 1)))), -4))
    assert torch.allclose(again(secret).decrypt(y), (VALUES * VALUES.roll(1)).roll(-4), atol=1e-6)
    with pytest.raises(rl.MissingKeyError, match="rotation by 2"):
        engine.rotate(x, 2)


def test_loaded_keys_bootstrap():
    config = rl.CkksConfig.for_bootstrapping(log_n=6, security=None, max_depth=1)
    secret = rl.SecretKey.generate(config)
    engine = rl.CkksEngine(config, keys=again(secret.evaluation_keys(bootstrap=True)))
    assert torch.allclose(secret.decrypt(engine.bootstrap(again(secret.encrypt(VALUES, depth=1)))), VALUES, atol=1e-3)


def test_lazy_keys_are_read_on_use_from_the_same_file(secret, tmp_path):
    secret.evaluation_keys(rotations=[1, 2]).save(path := tmp_path / "keys")
    engine, x = rl.CkksEngine(CONFIG, keys=load_keys_lazily(path)), secret.encrypt(VALUES)
    assert torch.allclose(secret.decrypt(engine.rotate(x, 1)), VALUES.roll(1), atol=1e-6)
    secret.evaluation_keys(rotations=[1, 2]).save(path)
    engine.rotate(x, 1)
    with pytest.raises(rl.FormatError, match="replaced"):
        engine.rotate(x, 2)


@pytest.mark.parametrize(("log_n", "depth", "bits"), [(14, 7, 40), (13, 4, 25), (14, 2, 80)])
def test_a_fresh_ciphertext_costs_one_packed_polynomial(log_n, depth, bits):
    config = rl.CkksConfig(log_n, depth, bits)
    ideal = config.n * math.log2(math.prod(config.primes)) / 8
    assert ideal < len(rl.SecretKey.generate(config).encrypt([1.0]).to_bytes()) <= 1.05 * ideal + 2000


def test_a_secret_file_is_private_and_nothing_replaces_it(secret, tmp_path):
    secret.save(path := tmp_path / "secret")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    other = rl.SecretKey.generate(CONFIG)
    for value in (other, secret.public_key(), secret.encrypt(VALUES)):
        with pytest.raises(rl.InputError, match=r"holds a secret key.*force"):
            value.save(path)
    assert rl.load(path).key_id == secret.key_id
    other.save(path, force=True)
    assert rl.load(path).key_id == other.key_id


def test_a_damaged_secret_file_is_still_protected(secret, tmp_path):
    (path := tmp_path / "secret").write_bytes(secret.to_bytes()[:-1])
    with pytest.raises(rl.InputError, match="holds a secret key"):
        secret.public_key().save(path)


def test_only_the_secret_refuses_to_be_copied(secret):
    for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        for value in (secret.public_key(), secret.evaluation_keys([1]), secret.encrypt(VALUES)):
            assert duplicate(value).to_bytes() == value.to_bytes()
        with pytest.raises(rl.SecurityError):
            duplicate(secret)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda fields: fields["config"].update(security=128), rl.SecurityError, "too small"),
        (lambda fields: fields["config"].update(scale_bits=45), rl.FormatError, "about 2.45"),
        (lambda fields: fields["config"].update(log_n=40), rl.FormatError, "log_n"),
        (lambda fields: fields.update(depth=4), rl.FormatError, "depth should be an integer from 0 to 3"),
        (lambda fields: fields.update(depth=1), rl.FormatError, "'data' should be U8 of shape"),
        (lambda fields: fields.update(batch=[2**20]), rl.FormatError, "'data' should be U8 of shape"),
        (lambda fields: fields.update(scale=float("nan")), rl.FormatError, "scale should be a number"),
        (lambda fields: fields.update(scale=1e200), rl.FormatError, "fits the modulus"),
    ],
)
def test_fields_are_checked_behind_a_right_checksum(secret, change, error, message):
    with pytest.raises(error, match=message):
        rl.from_bytes(with_fields(secret.encrypt(VALUES).to_bytes(), change))


LARGE_KEYS = """
import resource, sys, torch, ringloom as rl
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
if sys.argv[1] == "save":
    secret = rl.SecretKey.generate(rl.CkksConfig(16, 24))
    secret.save("secret")
    one = secret.evaluation_keys().request.saved_bytes(secret.config) - secret.public_key().data.nbytes * 5 // 8
    keys = secret.evaluation_keys(range(1, 3 * 10**9 // one + 3))
    before = peak()
    keys.save("keys")
    assert peak() - before < 100e6
else:
    secret = rl.load("secret")
    before = peak()
    keys = rl.load("keys")
    assert peak() - before < keys.request.memory_bytes(keys.config) + 100e6
    values, shift = torch.rand(secret.config.slots, dtype=torch.float64), max(keys.rotations)
    rotated = rl.CkksEngine(keys.config, keys=keys).rotate(secret.encrypt(values), shift)
    assert torch.allclose(secret.decrypt(rotated), values.roll(shift), atol=1e-4)
"""


@pytest.mark.slow
def test_three_gigabytes_of_keys_stream(tmp_path):
    try:
        for step in ("save", "load"):
            subprocess.run([sys.executable, "-c", LARGE_KEYS, step], cwd=tmp_path, check=True)
        assert (tmp_path / "keys").stat().st_size > 3e9
    finally:
        (tmp_path / "keys").unlink(missing_ok=True)
