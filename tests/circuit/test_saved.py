"""Circuits, clients and servers that share nothing but bytes."""

import copy
import gc
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn

import ringloom as rl
from ringloom.storage.packing import pack
from tests.storage.mutation import with_fields


def again(value):
    return rl.from_bytes(value.to_bytes())


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def data():
    return torch.rand(20, 1, 6, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def circuit(model, data):
    return rl.build(model, data[:2], calibration=data, tolerance=3e-2, security=None)


def test_every_step_goes_through_bytes(circuit, model, data):
    loaded = again(circuit)
    client = again(again(circuit.interface).new_client(allow_insecure=True))
    server = loaded.server(again(client.evaluation_keys))
    for holder in (client, again(client.encryptor())):
        result = again(server(again(holder.encrypt(data[:3]))))
        torch.testing.assert_close(client.decrypt(result), model(data[:3]), atol=circuit.report().errors[0], rtol=0)
        assert {x.levels_left for chunk in result.chunks for x in chunk} == {0}


def test_a_loaded_circuit_reports_simulates_and_checks_alike(circuit, data):
    loaded = again(circuit)
    assert loaded.report() == circuit.report()
    assert torch.equal(loaded.simulate(data, noise=False), circuit.simulate(data, noise=False))
    assert loaded.reference.compare([data[:2]]) == circuit.reference.compare([data[:2]])
    assert loaded.to_bytes() == circuit.to_bytes()


def test_a_loop_with_bootstraps_and_feedback_survives():
    def step(x):
        return rl.repeat(12, lambda y: 0.5 * y * y + 0.25, x)

    x, config = torch.linspace(0, 1, 4), rl.CkksConfig.for_bootstrapping(log_n=6, security=None, max_depth=4)
    circuit = again(rl.build(step, x, ranges=(0, 1), security=None, config=config, feedback={0: 0}, steps=1))
    client = circuit.new_client()
    server = circuit.server(again(client.evaluation_keys))
    twice = again(server(again(server(client.encrypt(x)))))
    torch.testing.assert_close(client.decrypt(twice), step(step(x)), atol=1e-3, rtol=0)
    with pytest.raises(rl.StateError, match="fed back"):
        server(twice)


def test_the_reported_sizes_are_those_of_the_files():
    circuit = rl.build(lambda x: (x * x).sum(), torch.zeros(32), ranges=(-1, 1))
    client, report = circuit.new_client(), circuit.report()
    assert len(client.evaluation_keys.to_bytes()) == pytest.approx(report.key_bytes, rel=0.05)
    assert len(client.encrypt(torch.ones(32)).to_bytes()) == pytest.approx(report.input_bytes, rel=0.05)


def test_five_rotations_take_five_keys():
    def stencil(x):
        return sum(x.roll(shift) * x for shift in (1, 3, 7, 12, 29))

    circuit = rl.build(stencil, torch.zeros(64), ranges=(-1, 1), security=None)
    assert 0 < len(again(circuit.new_client().evaluation_keys).rotations) <= 5


def test_nothing_that_a_server_holds_contains_the_secret(circuit, data):
    client = circuit.new_client()
    server, x = circuit.server(client.evaluation_keys), client.encrypt(data[:2])
    held = [circuit, client.evaluation_keys, client.encryptor(), x, server(x)]

    secret, ring = client.secret.coefficients.numpy().astype(np.int64), circuit.config.ring
    forms = [secret.astype(kind).tobytes() for kind in (np.int8, np.int32, np.int64, np.float32, np.float64)]
    for q, transform in zip(ring.moduli, client.secret._residues.data[0].numpy(), strict=True):
        forms += [form for limb in (secret % q, transform) for form in (limb.tobytes(), pack(limb, q.bit_length()))]
    assert any(form in client.to_bytes() for form in forms)
    for saved in (*(value.to_bytes() for value in held), pickle.dumps([server, *held])):
        assert not any(form in saved for form in forms)

    seen, waiting = set(), [server, *held]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, type | types.ModuleType):
            seen.add(id(value))
            is_function = isinstance(value, types.FunctionType)
            waiting += [value.__closure__, value.__defaults__] if is_function else gc.get_referents(value)
    assert id(client.evaluation_keys.public.data) in seen
    assert not seen & {id(client), id(client.secret), id(client.secret.coefficients), id(client.secret._residues)}
    assert all(len(repr(value)) < 400 for value in (client, client.secret))


def test_an_interface_holds_no_weights_and_no_file_a_sample(circuit, model, data):
    def found(tensors, saved):
        values = torch.cat([tensor.flatten() for tensor in tensors])
        return sum(x.numpy().tobytes() in saved or x.double().numpy().tobytes() in saved for x in values)

    assert found(model.parameters(), circuit.to_bytes()) > 0
    assert found(model.parameters(), circuit.interface.to_bytes()) == 0
    assert found([data], circuit.to_bytes() + pickle.dumps(circuit)) == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_all_but_the_client_can_be_copied(circuit, data, duplicate, same_masks):
    client = circuit.new_client()
    server, x = circuit.server(client.evaluation_keys), client.encrypt(data[:2])
    expected = client.decrypt(server(x))
    for value in (circuit, circuit.interface, client.encryptor(), x):
        assert duplicate(value).to_bytes() == value.to_bytes()
    assert torch.equal(client.decrypt(duplicate(duplicate(server)(duplicate(x)))), expected)
    with pytest.raises(rl.SecurityError):
        duplicate(client)


def test_two_clients_work_and_their_mix_up_is_named(circuit, data):
    clients = [circuit.new_client() for _ in range(2)]
    servers = [circuit.server(client.evaluation_keys) for client in clients]
    inputs = [again(client.encrypt(data[:2])) for client in clients]
    results = [server(x) for server, x in zip(servers, inputs, strict=True)]
    torch.testing.assert_close(clients[0].decrypt(results[0]), clients[1].decrypt(results[1]), atol=0.05, rtol=0)
    for mix_up in (lambda: servers[0](inputs[1]), lambda: clients[0].decrypt(results[1])):
        with pytest.raises(rl.KeyMismatchError, match="another client"):
            mix_up()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda fields: fields["config"].update(security=128), rl.SecurityError, "128-bit"),
        (lambda fields: fields["keys"].append(["to_sparse", 0]), rl.SecurityError, "to_sparse"),
        (lambda fields: fields["inputs"][0].update(shape=[2**20, 2**20]), rl.FormatError, "more than"),
        (lambda fields: fields["outputs"].clear(), rl.FormatError, "lacks"),
    ],
)
def test_a_client_does_not_take_an_interface_at_its_word(circuit, change, error, message):
    with pytest.raises(error, match=message):
        rl.from_bytes(with_fields(circuit.interface.to_bytes(), change))


def test_a_path_and_bytes_are_told_apart(circuit):
    with pytest.raises(rl.InputError, match="from_bytes"):
        rl.load(circuit.interface.to_bytes())
    with pytest.raises(rl.InputError, match="use load"):
        rl.from_bytes("model.interface")
