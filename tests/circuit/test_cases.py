"""Small inputs that trouble the users of CKKS libraries, each with its right result."""

import math

import pytest
import torch
from torch import nn

import ringloom as rl
from tests.circuit.running import assert_within, run


def test_operands_at_different_depths_need_no_word_about_scales():
    a, b = torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 3, 4])
    circuit = rl.build(lambda a, b: (a + b) * b * b * b, (a, b), ranges=(0, 4))
    assert_within(run(circuit, a, b), torch.tensor([24.0, 135, 448]))


def zero_row():
    layer = nn.Linear(4, 3, bias=False).requires_grad_(False)
    layer.weight[1] = 0
    return layer


@pytest.mark.parametrize("function", [lambda x: x - x, lambda x: x * 0, lambda x: (x - x) + 0.5, zero_row()])
def test_zeros_come_back_and_show_nothing_without_the_key(function):
    x = torch.rand(4)
    circuit = rl.build(function, x, ranges=(0, 1))
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(x))
    assert_within(client.decrypt(result), function(x))
    assert all((part.data[1] != 0).float().mean() > 0.99 for part in result.chunks[0])


@pytest.mark.parametrize("function", [lambda x: (x * x).sum(), lambda x: x * 2 + 1])
def test_a_vector_spans_as_many_ciphertexts_as_it_takes(function):
    x = torch.rand(100_000)
    assert_within(run(rl.build(function, x, ranges=(0, 1)), x), function(x))


@pytest.mark.parametrize("width", [3311, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3312, 3317))])
def test_a_wide_linear_layer(width):
    layer, x = nn.Linear(784, width).requires_grad_(False), torch.rand(1, 784)
    assert_within(run(rl.build(layer, x, ranges=(0, 1)), x), layer(x))


def test_two_convolutions_in_a_row():
    first, second = nn.Conv2d(1, 3, 3).requires_grad_(False), nn.Conv2d(3, 2, 3, padding=1).requires_grad_(False)
    images = torch.rand(16, 1, 10, 10)
    circuit = rl.build(lambda x: second(first(x) ** 2), images[:1], calibration=images)
    assert_within(run(circuit, images[:4]), second(first(images[:4]) ** 2))


def test_small_and_large_products_each_with_fitting_ranges():
    example = torch.tensor(1.0), torch.tensor(1.0)
    small, large = (rl.build(lambda x, y: x * y, example, ranges=(0, high)) for high in (10, 4000))
    assert_within(run(small, 7, 8), torch.tensor(56.0))
    assert_within(run(large, 4000, 4000), torch.tensor(16e6))
    with pytest.raises(rl.InputError, match=r"4000 .* outside the accepted range \[0, 10\]"):
        small.new_client().encrypt(4000, 8)


@pytest.fixture(scope="module")
def image_client():
    return rl.build(lambda x: x * x, torch.zeros(1, 1, 28, 28), ranges=(0, 1), security=None).new_client()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e306])
def test_a_value_that_is_no_use_is_named_by_position(image_client, value):
    x = torch.zeros(3, 1, 28, 28, dtype=torch.float64)
    x[2, 0, 5, 7] = value
    with pytest.raises(rl.InputError, match=r"\(2, 0, 5, 7\)") as raised:
        image_client.encrypt(x)
    assert raised.value.indices == ((2, 0, 5, 7),)


def test_a_wrong_shape_gives_both_shapes(image_client):
    with pytest.raises(rl.InputError, match=r"\(28, 28\).*\(1, 1, 28, 28\)"):
        image_client.encrypt(torch.zeros(28, 28))


def test_unsupported_operations_are_named_at_once_with_their_lines():
    def f(x):
        y = x.round()
        return y.nonzero()

    line = f.__code__.co_firstlineno
    with pytest.raises(rl.CaptureError) as raised:
        rl.build(f, torch.rand(4), ranges=(0, 1))
    assert all(part in str(raised.value) for part in ("round", "nonzero", f"py:{line + 1}", f"py:{line + 2}"))


@pytest.mark.parametrize("function", [lambda x: x.argmax(), lambda x: x.topk(2).values])
def test_a_final_selection_runs_on_the_server(function):
    x = torch.tensor([0.3, 0.9, 0.1, 0.6])
    assert_within(run(rl.build(function, x, ranges=(0, 1), tolerance=1e-2, security=None), x), function(x), 1e-2)


def test_five_rotations_take_five_keys():
    def f(x):
        return sum(x.roll(shift) for shift in (3, 10, 21, 47, 100))

    x = torch.rand(256)
    circuit = rl.build(f, x, ranges=(0, 1))
    assert 0 < len(circuit.new_client().evaluation_keys.rotations) <= 5
    assert_within(run(circuit, x), f(x))


def test_two_clients_work_side_by_side_and_a_mix_up_is_named():
    x = torch.rand(4)
    circuit = rl.build(lambda x: x * x, x, ranges=(0, 1))
    clients = circuit.new_client(), circuit.new_client()
    servers = [circuit.server(client.evaluation_keys) for client in clients]
    for client, server in zip(clients, servers, strict=True):
        assert_within(client.decrypt(server(client.encrypt(x))), x * x, 1e-3 / (x * x).max())
    with pytest.raises(rl.KeyMismatchError, match="another client"):
        servers[1](clients[0].encrypt(x))
    with pytest.raises(rl.KeyMismatchError, match="another client"):
        clients[1].decrypt(servers[0](clients[0].encrypt(x)))


def sixty_rounds(x):
    """Its slope stays near 1, so an error in the first round still shows after the last."""
    for _ in range(60):
        x = x - x * x / 64
    return x


@pytest.mark.parametrize("security", [None, pytest.param(128, marks=pytest.mark.slow)])
def test_sixty_squarings_in_a_row(security):
    x = torch.linspace(0, 1, 8)
    circuit = rl.build(sixty_rounds, x, calibration=torch.rand(64, 8), ranges=(0, 1), security=security)
    assert_within(run(circuit, x), sixty_rounds(x))
