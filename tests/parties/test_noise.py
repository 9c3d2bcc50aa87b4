"""Recovers the noise in real messages and shares, in Python's integers, and holds it to the stated deviations."""

import math
from functools import cache

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom.ckks import noise
from ringloom.ckks.encoding import to_coefficients
from ringloom.ckks.keys.generation import digit_seeds
from ringloom.ckks.operations import from_ntt
from ringloom.client.parties.messages import setting_of
from ringloom.client.parties.requests import requests_of
from ringloom.rns import Residues, Runner
from ringloom.support.trees import leaves
from tests.parties.groups import X, Y, form, function

N, SIGMA = 1 << 10, 3.2
CONFIG = rl.CkksConfig(10, 1, 66, None, first_bits=80, digits=2)


@cache
def circuit_for(parties):
    return rl.build(function, (X, Y), ranges=(-1, 1), security=None, config=CONFIG, parties=parties)


def integers(config, basis, data):
    """The centred coefficients of one polynomial, from its limbs in the NTT domain."""
    limbs = Runner(config.ring).run(from_ntt, Residues(np.asarray(data).reshape(1, len(basis), -1), basis)).data[0]
    primes = config.ring.moduli[basis.start : basis.stop]
    modulus = math.prod(primes)
    weights = [modulus // q * pow(modulus // q, -1, q) for q in primes]
    return centred(sum(np.asarray(limb).astype(object) * w for limb, w in zip(limbs, weights, strict=True)), modulus)


def centred(x, modulus):
    return (x + modulus // 2) % modulus - modulus // 2


def times(x, small):
    """The negacyclic product, as one product of long integers."""
    width = (max(map(abs, x)).bit_length() + 48) // 8 + 1
    half, n = 1 << 8 * width - 1, len(x)

    def packed(values):
        return int.from_bytes(b"".join((int(v) + half).to_bytes(width, "little") for v in values), "little")

    zero = packed([0] * n)
    data = ((packed(x) - zero) * (packed(small) - zero) + packed([0] * 2 * n)).to_bytes(2 * n * width, "little")
    full = np.array([int.from_bytes(data[i * width : (i + 1) * width], "little") - half for i in range(2 * n)], object)
    return full[:n] - full[n:]


def rotated(secret, shift):
    places = np.arange(len(secret)) * pow(5, -shift, 2 * len(secret)) % (2 * len(secret))
    result = np.zeros_like(secret)
    result[places % len(secret)] = np.where(places < len(secret), secret, -secret)
    return result


def secret_of(party, name="s"):
    return party._share._ternary(name).astype(object)


def deviation(x):
    return math.sqrt(np.mean(np.square(np.asarray(x, np.float64))))


def digits_of(config, depth):
    """The limbs, modulus and weight of each digit."""
    switching, ring = config.switching(depth), config.ring
    whole = ring.product(switching.basis)
    for digit in switching.digits:
        others = whole // ring.product(digit)
        yield switching.basis, whole, math.prod(config.special_primes) * others * pow(others, -1, ring.product(digit))


def errors_of(formed, index):
    """Every error in the two messages of one party."""
    interface, party = formed.group.interface, formed.parties[index]
    config, uniform = interface.config, setting_of(interface, party.group).uniform
    s, u, parts = secret_of(party), secret_of(party, "u"), formed.first[index].parts

    def common(name, digit, basis):
        return integers(config, basis, Runner(config.ring).uniform(digit_seeds(uniform, name, 9)[digit], basis).data)

    basis = formed.group.evaluation_keys.public.basis
    yield centred(
        integers(config, basis, parts["public"]) + times(common("public", 0, basis), s), config.ring.product(basis)
    )
    for name, depth in interface.keys:
        for digit, (basis, modulus, weight) in enumerate(digits_of(config, depth)):
            a = common(name, digit, basis)
            if name != "relinearization":
                own = integers(config, basis, parts[str(name)][digit])
                yield centred(own + times(a, s) - weight * rotated(s, name), modulus)
                continue
            h0, h1 = ([integers(config, basis, each.parts[h][digit]) for each in formed.first] for h in ("h0", "h1"))
            yield centred(h0[index] + times(a, u) - weight * s, modulus)
            yield centred(h1[index] - times(a, s), modulus)
            own = integers(config, basis, formed.second[index].parts["b"][digit])
            yield centred(own - times(sum(h0), s) - times(sum(h1), u - s), modulus)


def assert_independent(rows):
    correlations = np.corrcoef(np.array(rows, np.float64)) - np.eye(len(rows))
    assert np.abs(correlations).max() < 5 / math.sqrt(len(rows[0]))


def test_every_part_of_a_message_has_an_error_of_its_own():
    formed = form(circuit_for(3))
    errors = [error for index in range(3) for error in errors_of(formed, index)]
    polynomials = sum(len(part) for each in (*formed.first, *formed.second) for part in each.parts.values())
    assert len(errors) == polynomials > 20
    assert all(deviation(error) == pytest.approx(SIGMA, rel=0.1) for error in errors)
    assert deviation(errors) == pytest.approx(SIGMA, rel=0.02)
    secrets = [secret_of(party, name) for party in formed.parties for name in "su"]
    assert all(set(x) == {-1, 0, 1} and deviation(x) == pytest.approx(math.sqrt(2 / 3), rel=0.05) for x in secrets)
    assert_independent(errors + secrets)


def test_no_common_polynomial_serves_twice():
    keys = [form(circuit_for(n), name).group.evaluation_keys for n, name in ((2, "a"), (2, "b"), (3, "a"))]
    seeds = [seed for each in keys for key in each.switching.values() for seed in key.seeds]
    seeds += [each.public.seed for each in keys]
    assert len(set(seeds)) == len(seeds) > 9


@pytest.mark.parametrize("parties", [2, 8])
def test_joint_keys_and_encryptions_have_the_noise_that_the_planner_counts(parties):
    formed = form(circuit_for(parties))
    keys, config, s = formed.group.evaluation_keys, formed.group.interface.config, sum(map(secret_of, formed.parties))
    for name, key in keys.switching.items():
        is_square = name == "relinearization"
        for digit, (basis, modulus, weight) in enumerate(digits_of(config, key.depth)):
            second = key.second[digit] if is_square else Runner(config.ring).uniform(key.seeds[digit], basis).data
            error = integers(config, basis, key.data[digit]) + times(integers(config, basis, second), s)
            error = centred(error - weight * (times(s, s) if is_square else rotated(s, name)), modulus)
            stated = SIGMA * (parties * math.sqrt(4 * N / 3) if is_square else math.sqrt(parties))
            assert noise.key_coefficient(config, is_square) == pytest.approx(stated, rel=1e-3)
            assert deviation(error) == pytest.approx(stated, rel=0.12)
    zero = keys.public.encrypt([0.0])
    assert deviation(opened(zero, s)) * math.sqrt(N / 2) == pytest.approx(noise.rounding(config), rel=0.1)


def opened(x, secret):
    body, mask = (integers(x.config, x.residues.basis, part) for part in x.data)
    return centred(body + times(mask, secret), x.config.modulus(x.depth))


def flooding_of(party, tensor):
    """The share of its one ciphertext, less mask·secret and what the copies of an element have in common."""
    ((x,),), ((_, data),) = tensor.chunks, party.decryption_share(tensor).parts.values()
    (request,) = requests_of(party.interface, party.key_id, "", tensor)
    (common,) = party._share.common_noise(request.name, request.packed.layout, request.packed.flooding, 0.0)
    mask, share = (integers(x.config, x.residues.basis, part) for part in (x.data[1], data))
    encoded = to_coefficients(np.resize(common, N // 2), x.scale).astype(np.int64)
    return centred(share - times(mask, secret_of(party)) - encoded, x.config.modulus(x.depth))


def test_each_share_alone_drowns_the_noise_of_the_whole_ciphertext():
    formed, floods, spent = form(circuit_for(3)), [], 0.0
    s = sum(map(secret_of, formed.parties))
    # Inputs of zero leave nothing but the noise, which a float64 could not tell from any other result.
    for result in (formed.run(0 * X, 0 * Y), formed.run()):
        for tensor, spec in zip(result.values(), formed.group.interface.outputs, strict=True):
            ((x,),) = tensor.chunks
            stated = spec.flooding * x.scale / math.sqrt(N / 2)
            floods += [flooding_of(party, tensor) for party in formed.parties]
            for flood in floods[-3:]:
                assert 0.92 < deviation(flood) / stated < 1.1
                assert np.mean(np.abs(flood) < stated) == pytest.approx(0.68, abs=0.06)
                assert len({int(value) % 16 for value in flood}) == 16
            if len(floods) <= 6:
                assert 0 < deviation(opened(x, s)) * math.sqrt(N / 2) / x.scale < spec.noise
                spent += N * (deviation(opened(x, s)) / stated) ** 2
    assert 12 * 2**10 * 2**30 * spent < 1 / 2
    assert_independent(floods)


@pytest.mark.parametrize("honest", range(3))
def test_all_shares_but_one_give_uniform_noise(honest):
    formed = form(circuit_for(3))
    result = formed.run()["products"]
    ((x,),), shares = result.chunks, formed.shares(result)
    config, basis, modulus = x.config, x.residues.basis, x.config.modulus(x.depth)
    parts = [integers(config, basis, data) for share in shares for _, data in share.parts.values()]
    whole = centred(integers(config, basis, x.data[0]) + sum(parts), modulus)
    assert deviation(whole) < x.scale
    others = sum(secret_of(party) for party in formed.parties if party.index != honest)
    for rest in (centred(whole - parts[honest], modulus), opened(x, others)):
        counts, _ = np.histogram(np.asarray(rest / modulus, np.float64), 16, (-0.5, 0.5))
        # With 15 degrees of freedom, χ² passes 50 once in 80,000 times.
        assert np.square(counts - N / 16).sum() / (N / 16) < 50
        assert_independent([rest, whole])


def test_unused_slots_show_no_partial_sums():
    formed = form(circuit_for(3))
    s = sum(map(secret_of, formed.parties))
    for (name, tensor), spec in zip(formed.run().items(), formed.group.interface.outputs, strict=True):
        ((x,),) = tensor.chunks
        slots = rl.SecretKey(x.config, x.key_id, s.astype(np.int8)).slots_of(x)
        expected = spec.layout.pack((function(X, Y)[name] / spec.unit).numpy(), x.config.slots)[0]
        assert np.abs(slots - expected).max() < 1e-12


def _perceptron():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU(), torch.nn.Linear(7, 3)).double()


ROWS = torch.randn(300, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
DEEP = {
    "perceptron": (_perceptron(), ROWS[:3].sigmoid(), {"ranges": (0, 1), "tolerance": 1e-2}),
    "root": (lambda x: (x + 0.1).rsqrt(), ROWS[:3].sigmoid(), {"ranges": (0, 1)}),
    "quotient": (lambda x: x.sum(0) / (1 + x.sum()), ROWS[:3].sigmoid(), {"ranges": (0, 1)}),
    "count": (lambda x: (x > 2).sum(), torch.arange(5), {"ranges": (0, 7)}),
    "tight": (lambda x: x * x.roll(1), X, {"ranges": (-1, 1), "tolerance": 1e-7}),
}


def budget_spent(formed, *inputs):
    """12·q·2^s·Σ (length of the noise / flooding)², which has to stay below 1. Two runs differ by their noise alone."""
    interface, keys = formed.group.interface, formed.group.evaluation_keys
    whole = rl.SecretKey(keys.config, keys.key_id, sum(map(secret_of, formed.parties)).astype(np.int8))
    engine, squares = rl.CkksEngine(keys.config, keys=keys), 0.0
    first, second = (leaves(formed.run(*inputs)) for _ in range(2))
    parts = [(a.chunks, b.chunks, spec.flooding) for a, b, spec in zip(first, second, interface.outputs, strict=True)]
    for (a,), (b,), flooding in parts:
        for x, y in zip(a, b, strict=True):
            squares += np.square(np.abs(whole.slots_of(engine.subtract(x, y)))).sum() / 2 / flooding**2
    return 12 * 2**10 * 2**30 * squares


@pytest.mark.parametrize("name", DEEP)
def test_the_flooding_covers_the_real_noise_of_deep_circuits(name):
    model, x, options = DEEP[name]
    assert 0 < budget_spent(form(rl.build(model, x, security=None, parties=5, **options)), x) < 1 / 4
