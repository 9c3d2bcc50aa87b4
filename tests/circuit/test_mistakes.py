"""Honest mistakes with inputs, keys and results are named, and never give a number."""

from dataclasses import replace

import pytest
import torch

import ringloom as rl
from tests.circuit.running import run


def product_and_mean(a, w, b):
    return (a * w * b).mean(0)


@pytest.fixture(scope="module")
def parties():
    x = torch.rand(6, 4)
    circuit = rl.build(product_and_mean, (x, x, x), ranges=(0, 1), public=[1], security=None)
    client = circuit.new_client()
    return circuit, client, circuit.server(client.evaluation_keys), x


@pytest.fixture(scope="module")
def other(parties):
    circuit, *_, x = parties
    return rl.build(lambda a, w, b: a + w + b, (x, x, x), ranges=(0, 2), public=[1], config=circuit.config)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.rand(5, 4), "mixes its rows"),
        (torch.rand(0, 4), r"\(0, 4\)"),
        (torch.rand(4, 6), "reshape"),
        ([[1, 2], [3]], "equal lengths"),
        ("text", "no array of numbers"),
        (None, "no array of numbers"),
        (torch.rand(6, 4, dtype=torch.complex64), "complex"),
        (-torch.rand(6, 4), "like 23 more"),
    ],
)
def test_encrypt_refuses(parties, value, message):
    with pytest.raises(rl.InputError, match=message):
        parties[1].encrypt(value, input=0)


def test_encrypt_names_the_inputs_that_it_takes(parties):
    _, client, _, x = parties
    with pytest.raises(rl.InputError, match=r"takes 2 inputs here, those at \[0, 2\]"):
        client.encrypt(x, x, x)
    with pytest.raises(rl.InputError, match="public"):
        client.encrypt(x, input=1)


def test_a_bound_admits_the_float32_nearest_to_it():
    x = torch.tensor([0.1, -0.1])
    assert torch.allclose(run(rl.build(lambda x: x + x, x, ranges=(-0.1, 0.1), security=None), x), x + x, atol=2e-4)


def test_the_server_names_misplaced_inputs(parties):
    _, client, server, x = parties
    a, b = client.encrypt(x, x)
    mistakes = {
        "takes 3 inputs": (a, b),
        "encrypted as input 2 stands where input 0": (b, x, a),
        "come from client.encrypt": (x, x, b),
        "Input 1 is public": (a, a, b),
        "outside the accepted range": (a, x + 1, b),
        "Result 0 stands where input 0": (server(a, x, b), x, b),
    }
    for message, inputs in mistakes.items():
        with pytest.raises(rl.InputError, match=message):
            server(*inputs)


def test_the_server_refuses_ciphertexts_in_another_state(parties):
    circuit, client, server, x = parties
    a, b = client.encrypt(x, x)
    deeper = rl.CkksEngine(circuit.config).drop_to(a.chunks[0][0], circuit.config.max_depth)
    for chunks in (((deeper,),), a.chunks * 2, (a.chunks[0] * 2,)):
        with pytest.raises(rl.StateError, match="not those that encrypt gives"):
            server(replace(a, chunks=chunks), x, b)


def test_an_input_is_not_decrypted_as_a_result(parties):
    _, client, _, x = parties
    with pytest.raises(rl.InputError, match="not a result"):
        client.decrypt(client.encrypt(x, x))
    with pytest.raises(rl.InputError, match="not a Tensor"):
        client.decrypt(x)


def test_keys_and_inputs_of_another_interface(parties, other):
    circuit, client, server, x = parties
    stranger = other.new_client()
    with pytest.raises(rl.MissingKeyError, match=r"rotation by .* another interface"):
        circuit.server(stranger.evaluation_keys)
    with pytest.raises(rl.KeyMismatchError, match="another interface"):
        server(stranger.encrypt(x, x), x)
    with pytest.raises(rl.KeyMismatchError, match="another interface"):
        other.server(client.evaluation_keys)(client.encrypt(x, x), x)
    with pytest.raises(rl.KeyMismatchError, match="another interface"):
        circuit.server(rl.SecretKey.generate(rl.CkksConfig(8, 1, 30, None)).evaluation_keys())
    with pytest.raises(rl.InputError, match="evaluation_keys, not a Client"):
        circuit.server(client)


def test_a_toy_interface_has_to_be_allowed(parties):
    circuit = parties[0]
    assert "INSECURE" in str(circuit.report())
    with pytest.raises(rl.SecurityError, match="allow_insecure"):
        circuit.interface.new_client()
    assert circuit.interface.new_client(allow_insecure=True).interface is circuit.interface


def test_parameters_below_the_stated_security_are_refused():
    with pytest.raises(rl.SecurityError, match="security=192"):
        rl.build(lambda x: x, torch.ones(2), ranges=(0, 1), security=192, config=rl.CkksConfig(13, 1))


def test_a_damaged_result_is_not_returned(parties):
    _, client, server, x = parties
    result = server(client.encrypt(x, x), x)
    result.chunks[0][0].data[0, 0, 3] //= 2
    with pytest.raises(rl.DecryptionError):
        client.decrypt(result)


def test_a_gross_overrun_of_a_calibrated_range_is_caught_and_then_named():
    def f(x):
        return torch.tanh(x.sum(-1, keepdim=True))

    typical, unusual = torch.randn(64, 1, 100).clamp(-3, 3) / 3, torch.ones(1, 100)
    circuit = rl.build(f, unusual, calibration=typical, ranges=(-1, 1), security=None)
    with pytest.raises(rl.DecryptionError, match=r"circuit\.check"):
        run(circuit, unusual)
    assert circuit.check(typical[0]).ok
    check = circuit.check(unusual)
    assert not check.ok
    assert f"py:{f.__code__.co_firstlineno + 1}" in check.overruns[0]
