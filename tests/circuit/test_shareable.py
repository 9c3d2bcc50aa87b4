"""Noise flooding."""

import math

import pytest
import torch

import ringloom as rl
from tests.circuit.running import assert_within


def test_flooding_drowns_the_noise_and_keeps_the_tolerance():
    x = torch.rand(200, dtype=torch.float64)
    circuit = rl.build(lambda x: x * x, x, ranges=(0, 1), shareable=True)
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(x))
    first, second = client.decrypt(result), client.decrypt(result)
    assert_within(first, x * x)
    assert (first - x * x).abs().max() <= circuit.report().errors[0]

    spec = circuit.interface.outputs[0]
    raw = torch.stack([client.secret.decrypt(part) for part in result.chunks[0]])
    own_noise = torch.from_numpy(spec.layout.unpack(raw.numpy())) * spec.unit - x * x
    flooding = (first - second).std() / math.sqrt(2)
    assert flooding >= math.sqrt(12 * 2**10 * 2**30) * own_noise.norm()
    assert "flooding" in str(circuit.report())


def test_without_it_decryption_adds_nothing():
    x = torch.rand(8)
    circuit = rl.build(lambda x: x * x, x, ranges=(0, 1), security=None)
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(x))
    assert torch.equal(client.decrypt(result), client.decrypt(result))
    with pytest.raises(rl.PlanningError, match="shareable"):
        rl.build(lambda x: x * x, x, interface=circuit.interface, shareable=True)


@pytest.mark.parametrize(("bits", "tolerance"), [(62, 1e-9), (68, 1e-11)])
def test_noise_too_small_for_a_float64_is_still_too_large_for_the_flooding(bits, tolerance):
    x, config = torch.zeros(6, dtype=torch.float64), rl.CkksConfig(8, 1, bits, None, first_bits=bits + 16)
    options = {"ranges": (-1, 1), "config": config, "security": None, "tolerance": tolerance}
    rl.build(lambda x: x * x + 4, x, **options)
    with pytest.raises(rl.PlanningError, match="times the noise"):
        rl.build(lambda x: x * x + 4, x, shareable=True, **options)


@pytest.mark.parametrize(
    ("function", "x", "options"),
    [
        (lambda x: x * x + 4, torch.ones(6, dtype=torch.float64), {"ranges": (-1, 1), "tolerance": 1e-8}),
        (lambda x: (x > 2).sum(), torch.arange(5), {"ranges": (0, 7)}),
    ],
    ids=["tight", "count"],
)
def test_the_stated_noise_covers_the_real_one(function, x, options):
    """Two runs differ by their noise alone, and their difference is decrypted without the rounding of the values."""
    circuit = rl.build(function, x, security=None, shareable=True, **options)
    client, (spec,) = circuit.new_client(), circuit.interface.outputs
    server, engine = circuit.server(client.evaluation_keys), rl.CkksEngine(circuit.config, keys=client.evaluation_keys)
    first, second = (server(client.encryptor().encrypt(x)).chunks[0][0] for _ in range(2))
    noise = spec.layout.unpack(client.secret.decrypt(engine.subtract(first, second))[None].numpy()) / math.sqrt(2)
    assert 0 < abs(noise).max() <= spec.noise
    assert circuit.interface.floods_enough()
