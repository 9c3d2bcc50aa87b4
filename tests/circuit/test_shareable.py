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
