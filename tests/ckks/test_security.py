"""What security rests on, read back from real keys and ciphertexts with Python integers and tested statistically."""

import math
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from scipy import stats

import ringloom as rl
from ringloom.ckks import KeyRequest
from ringloom.rns import Residues, Runner, sampling

CONFIG = rl.CkksConfig(log_n=10, max_depth=3, security=None, digits=2)
# Every test here is seeded, so a right sampler cannot fail by chance on another run.
LEAST_P = 1e-4


def assert_distributed(samples, support, weights):
    """Pearson's test, with the rarest values pooled. No sample may lie outside `support`."""
    samples, support, weights = np.ravel(samples).astype(np.int64), np.asarray(support), np.asarray(weights, float)
    assert support[0] <= samples.min() and samples.max() <= support[-1]
    seen, expected = np.bincount(samples - support[0], minlength=len(support)), weights / weights.sum() * len(samples)
    if (rare := expected < 10).any():
        seen, expected = (np.append(counts[~rare], counts[rare].sum()) for counts in (seen, expected))
    assert stats.chisquare(seen, expected).pvalue > LEAST_P


def assert_gaussian(samples, sigma=3.2):
    support = np.arange(-math.ceil(10 * sigma), math.ceil(10 * sigma) + 1)
    assert_distributed(samples, support, np.exp(-(support**2) / (2 * sigma**2)))


def assert_uniform(samples, q, bins=64):
    """In the leading digits and in the last ones."""
    assert samples.min() >= 0 and samples.max() < q
    assert_distributed(samples * float(bins) // q, range(bins), np.ones(bins))
    assert_distributed(samples % bins, range(bins), np.ones(bins))


def assert_independent(rows):
    """No two rows are correlated, and no row with itself at any lag."""
    rows = np.asarray(rows, float)
    rows = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    lags = np.fft.irfft(np.abs(np.fft.rfft(rows)) ** 2)[:, 1:]
    pairs = (rows @ rows.T)[np.triu_indices(len(rows), 1)]
    assert max(np.abs(lags).max(), np.abs(pairs).max(initial=0)) < 6 * math.sqrt(rows.shape[1])


def test_the_statistical_tests_catch_small_faults():
    generator = np.random.default_rng(0)
    for check in (
        lambda: assert_gaussian(sampling.gaussian(sampling.fresh_seed(), 2**22, 3.17)),
        lambda: assert_gaussian(np.rint(generator.normal(0, 3.2, 2**22))),
        lambda: assert_distributed(generator.integers(0, 256, 2**22) % 3, range(3), [1, 1, 1]),
        lambda: assert_independent([np.tile(generator.normal(size=512), 2)]),
    ):
        with pytest.raises(AssertionError):
            check()


@pytest.mark.parametrize("sigma", [3.2, 64.0])
def test_errors_follow_the_discrete_gaussian(sigma):
    samples = sampling.gaussian(sampling.fresh_seed(), 2**22, sigma)
    assert_gaussian(samples, sigma)
    assert_independent(samples[: 2**18].reshape(4, -1))


def test_secrets_are_uniformly_ternary():
    assert_distributed(sampling.ternary(sampling.fresh_seed(), 2**22), range(-1, 2), [1, 1, 1])
    secrets = [rl.SecretKey.generate(CONFIG).coefficients.numpy() for _ in range(32)]
    assert_distributed(secrets, range(-1, 2), [1, 1, 1])
    assert_independent(secrets)


def test_sparse_secrets_have_uniform_places_and_signs():
    secrets = np.array([sampling.sparse_ternary(sampling.fresh_seed(), 128, 32) for _ in range(1000)])
    assert (np.abs(secrets).sum(1) == 32).all()
    rows, places = secrets.nonzero()
    assert_distributed(2 * places + (secrets[rows, places] > 0), range(256), np.ones(256))


def test_uniform_words_are_unbiased_where_most_would_be_biased():
    """2^64 is 2.67 times this modulus, so without rejection the lower residues would be half again as frequent."""
    q, words = 3 * 2**61 + 1, np.empty(2**16, np.uint64)
    sampling.fill_uniform(words, sampling.fresh_seed(), q)
    assert_uniform(words % q, q)


def coefficients(config, data, basis):
    """[count, limbs, N] residues in the NTT domain as centred coefficients: small ones only if all limbs agree."""
    words = torch.from_numpy(np.asarray(data).astype(np.int64))
    return Runner(config.ring).to_floats(Residues(words, basis))


def exact(residues):
    return residues.data.numpy().astype(object)


def phase(config, basis, b, a, secret):
    """b + a·s, and the moduli as a column."""
    s = exact(Runner(config.ring).from_integers(np.asarray(secret, np.int64)[None], basis))
    return exact(b) + exact(a) * s, np.array(config.ring.moduli[basis.start : basis.stop], object)[:, None]


def digit_errors(config, key, source, target):
    """b + a·target - P·source on each digit's own limbs, and b + a·target on the others."""
    switching, runner, errors = config.switching(key.depth), Runner(config.ring), []
    basis = switching.basis
    message = math.prod(config.special_primes) * exact(runner.from_integers(np.asarray(source, np.int64)[None], basis))
    for b, seed, digit in zip(key.data, key.seeds, switching.digits, strict=True):
        total, moduli = phase(config, basis, b[None], runner.uniform(seed, basis), target)
        own = np.array([int(row in digit) for row in basis], object)[:, None]
        errors.append(coefficients(config, (total - own * message) % moduli, basis)[0])
    return errors


def substitute(polynomial, power):
    """polynomial(X^power) modulo X^N + 1."""
    n, result = len(polynomial), np.zeros_like(polynomial)
    places = np.arange(n) * power % (2 * n)
    result[places % n] = np.where(places < n, polynomial, -polynomial)
    return result


def test_every_key_digit_and_ciphertext_is_a_fresh_rlwe_sample():
    secret, n = rl.SecretKey.generate(CONFIG), CONFIG.n
    s, keys = (
        secret.coefficients.numpy().astype(np.int64),
        secret.evaluation_keys({1: 0, 5: 1, -3: 3}, conjugation=True),
    )
    square = np.append(np.convolve(s, s), 0)
    sources = {"relinearization": square[:n] - square[n:], "conjugation": substitute(s, -1)}
    sources |= {shift: substitute(s, pow(5, -shift, 2 * n)) for shift in keys.request.rotations}
    errors = [e for name, key in keys.switching.items() for e in digit_errors(CONFIG, key, sources[name], s)]

    public, batch = keys.public, secret.encrypt(torch.zeros(8, 1))
    samples = [(public.basis, public.data, Runner(CONFIG.ring).uniform(public.seed, public.basis))]
    samples += [(batch.residues.basis, x[:1], x[1:]) for x in (*batch.data, secret.encrypt([0.0]).data)]
    for basis, b, a in samples:
        total, moduli = phase(CONFIG, basis, b, a, s)
        errors.append(coefficients(CONFIG, total % moduli, basis)[0])
    assert_gaussian(errors)
    assert_independent(errors)

    seeds = [public.seed, *batch.seeds, *(seed for key in keys.switching.values() for seed in key.seeds)]
    assert len(set(seeds)) == len(seeds) and {len(seed) for seed in seeds} == {32}
    for seed in seeds:
        assert_independent([s, sampling.ternary(seed, n), sampling.gaussian(seed, n), *errors])


def test_what_is_published_looks_uniform_in_every_limb():
    secret = rl.SecretKey.generate(CONFIG)
    ones = torch.ones(8, CONFIG.slots)
    for x in (secret.encrypt(ones), secret.public_key().encrypt(ones)):
        for limb, q in enumerate(CONFIG.primes):
            assert_uniform(x.data[:, :, limb].numpy(), q)
        assert_independent(x.data.flatten(0, -2))


def test_public_key_encryption_draws_a_fresh_mask():
    """With a repeated or a missing mask, two encryptions would differ by small errors only."""
    public = rl.SecretKey.generate(CONFIG).public_key()
    first, second, third = *public.encrypt(torch.zeros(2, 1)).data, public.encrypt([0.0]).data
    moduli = torch.tensor(CONFIG.primes)[:, None]
    for difference in (first - second, first - third, first):
        share = coefficients(CONFIG, difference % moduli, CONFIG.basis(0)) / float(CONFIG.modulus(0))
        assert stats.kstest(share.ravel() + 0.5, "uniform").pvalue > LEAST_P


def test_the_sparse_secret_is_fresh_and_encrypts_at_the_last_depth_only():
    config = rl.CkksConfig.for_bootstrapping(log_n=10, security=None, max_depth=1)
    secret, top, last = rl.SecretKey.generate(config), config.depths[0], config.depths[-1]
    s, request, found = secret.coefficients.numpy(), KeyRequest.of({"to_sparse": last, "from_sparse": top}), []
    for keys in (secret.keys_for(request), secret.keys_for(request)):
        key, basis = keys.switching["from_sparse"], config.switching(top).basis
        total, moduli = phase(config, basis, key.data[:1], Runner(config.ring).uniform(key.seeds[0], basis), s)
        # The special limbs hold the error alone, and the first limb of Q holds it plus P times the sparse secret.
        first, total = len(config.special_primes) - basis.start, total % moduli
        row, q = range(basis[first], basis[first] + 1), config.primes[0]
        error = coefficients(config, total[:, :first], basis[:first]).astype(np.int64)
        scaled = total[:, first : first + 1] - exact(Runner(config.ring).from_integers(error, row))
        sparse = coefficients(config, scaled * pow(math.prod(config.special_primes), -1, q) % q, row)[0]
        assert np.abs(sparse).max() == 1 and np.count_nonzero(sparse) == 32
        assert_gaussian(
            digit_errors(config, keys.switching["to_sparse"], s, sparse) + digit_errors(config, key, sparse, s)
        )
        found.append(sparse)
    assert (found[0] != found[1]).any()
    with pytest.raises(rl.SecurityError, match="last depth"):
        secret.keys_for(KeyRequest.of({"to_sparse": last - 1}))


def test_a_small_key_encrypts_the_rotated_sparse_secret_under_the_dense_one():
    config = rl.CkksConfig.for_bootstrapping(log_n=10, security=None, max_depth=1)
    secret, top = rl.SecretKey.generate(config), config.depths[0]
    keys = secret.keys_for(KeyRequest.of({"from_sparse.0": top, "from_sparse.64": top}))
    basis, found = range(len(config.special_primes) - 2, len(config.ring.moduli)), []
    for key in keys.switching.values():
        uniform = Runner(config.ring).uniform(key.seeds[0], basis)
        total, moduli = phase(config, basis, key.data[:1], uniform, secret.coefficients.numpy())
        whole, special = coefficients(config, total % moduli, basis)[0], config.special_primes[-1]
        found.append((whole + special // 2) // special)
        assert_gaussian([(whole - found[-1] * special).astype(np.int64)])
    assert np.abs(found[0]).max() == 1 and np.count_nonzero(found[0]) == 32
    places = np.arange(config.n) * pow(5, -64, 2 * config.n) % (2 * config.n)
    assert (found[1][places % config.n] * np.where(places < config.n, 1, -1) == found[0]).all()


def test_no_library_seed_repeats_a_key(system_randomness):
    def key():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        return rl.SecretKey.generate(CONFIG)

    first, second = key(), key()
    assert first.key_id != second.key_id and not torch.equal(first.coefficients, second.coefficients)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_never_draw_the_same(system_randomness):
    secret, context = rl.SecretKey.generate(CONFIG), multiprocessing.get_context("fork")
    public, queue = secret.public_key(), context.Queue()

    def draw():
        x = secret.encrypt([0.0])
        drawn = rl.SecretKey.generate(CONFIG).coefficients, x.data[1], secret.decrypt(x), public.encrypt([0.0]).data
        return [tensor.numpy().tobytes() for tensor in drawn]

    before = draw()
    children = [context.Process(target=lambda: queue.put(draw()), daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    drawn = [*before, *queue.get(timeout=60), *queue.get(timeout=60), *draw()]
    assert len(set(drawn)) == 16
