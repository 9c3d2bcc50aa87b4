"""Opens a server's results slot by slot, with the secret, to see what they show beside their values."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import ringloom as rl
from ringloom.ckks import noise
from ringloom.ckks.keys import blurring
from ringloom.client.validity import partial_sums
from tests.circuit.running import assert_within


def serve(circuit):
    client = circuit.new_client()
    return client, circuit.server(client.evaluation_keys)


def slots_of(client, tensor):
    ((x,),) = tensor.chunks
    return client.secret.slots_of(x)


def assert_spread(values, low, high):
    """As at least 60 uniform draws are, in all but one of 10^8 runs."""
    width = high - low
    assert low - width / 50 < np.min(values) < low + width / 3 and high - width / 3 < np.max(values) < high + width / 50


def test_each_result_has_a_fresh_mask_with_the_noise_of_one_rounding():
    b, x = torch.rand(8, dtype=torch.float64), torch.rand(8, dtype=torch.float64)
    circuit = rl.build(lambda x: (x + b, x), x, ranges=(0, 1), config=rl.CkksConfig(11, 1, 40, None), security=None)
    client, server = serve(circuit)
    hidden = client.encrypt(x)
    first, second = server(hidden), server(hidden)
    masks = [y.chunks[0][0].data[1] for y in (hidden, *first, *second)]
    assert all((a == other).float().mean() < 0.01 for at, a in enumerate(masks) for other in masks[:at])
    assert_within(client.decrypt(rl.from_bytes(first[0].to_bytes())), x + b)
    added = (slots_of(client, first[1]) - slots_of(client, hidden)).real * circuit.config.scale
    assert added.std() == pytest.approx(noise.rounding(circuit.config), rel=0.2)


def test_keys_that_could_not_mask_a_result_are_refused():
    circuit = rl.build(lambda x: x * x, torch.rand(4), ranges=(0, 1), security=None)
    with pytest.raises(rl.MissingKeyError, match="public key"):
        circuit.server(circuit.new_client().secret.keys_for(circuit.interface.keys, public_depth=1))


def test_all_the_slots_of_a_comparison_tell_the_boolean_alone():
    a, b = torch.tensor(9), torch.tensor(8)
    circuit = rl.build(lambda a, b: a > b, (a, b), ranges=(0, 15), security=None)
    (client, server), unit = serve(circuit), float(circuit.interface.outputs[0].unit)
    hidden = client.encrypt(a, b)
    results = [server(hidden) for _ in range(60)]
    assert all(client.decrypt(result) for result in results)
    slots = np.array([slots_of(client, result) * unit for result in results])
    assert_spread(slots.real.mean(1), 0.75, 1.25)
    assert np.abs(slots.real - 1).max() < 0.26
    # Nor does the spread of the copies, in either part, follow the noise and so the polynomial's slope.
    assert [part.std(1).mean() for part in (slots.real, slots.imag)] == pytest.approx([2**-6 / 3**0.5] * 2, rel=0.05)


def test_each_mark_of_an_index_has_a_blur_of_its_own():
    x = torch.tensor([0.9, 0.1, 0.5, 0.3])
    circuit = rl.build(torch.argmax, x, ranges=(0, 1), security=None)
    (client, server), (spec,) = serve(circuit), circuit.interface.outputs
    hidden = client.encrypt(x)
    results = [server(hidden) for _ in range(60)]
    assert {int(client.decrypt(result)) for result in results} == {0}
    periods = np.array([slots_of(client, result).real.reshape(-1, spec.layout.period) for result in results])
    marks = spec.layout.unpack(periods.mean(1)[:, None]) * spec.unit.numpy()
    assert marks.std(0).min() > 0.09 and np.abs(np.corrcoef(marks.T) - np.eye(4)).max() < 0.7


def test_the_blur_is_in_the_users_units_and_spares_floats_and_what_is_fed_back():
    x = torch.arange(64) * 100
    circuit = rl.build(lambda x: (x + 1, x / 2), x, ranges=(0, 10_000), atol=0.01, security=None)
    (client, server), specs = serve(circuit), circuit.interface.outputs
    assert [spec.blur for spec in specs] == [0.25, 0] and specs[0].unit.min() > 100
    result = server(client.encrypt(x))
    assert torch.equal(client.decrypt(result)[0], x + 1)
    opened = specs[0].layout.unpack(slots_of(client, result[0]).real[None]) * specs[0].unit.numpy()
    assert_spread(opened - (x + 1).numpy(), -0.25, 0.25)
    fed = rl.build(lambda x: 1 - x, x % 2, ranges=(0, 1), feedback={0: 0}, steps=2, security=None)
    assert fed.interface.outputs[0].blur == 0


ROWS = torch.randn(300, 5, generator=torch.Generator().manual_seed(0))


@cache
def guarded(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)).requires_grad_(False)
    if options:
        options |= {"feedback": {0: 0}, "config": rl.CkksConfig.for_bootstrapping(8, security=None)}
    return rl.build(model, ROWS[:2], calibration=ROWS, security=None, tolerance=1e-2, **options)


def evidence_in(client, result):
    """For each row, the mean of all its copies."""
    layout = result.evidence.layout
    return layout.unpack(slots_of(client, result.evidence).real.reshape(-1, layout.period).mean(0)[None])


def test_the_evidence_reads_only_roughly_and_never_too_low():
    client, server = serve(guarded())
    hidden = client.encrypt(torch.zeros(2, 5))
    found = np.array([evidence_in(client, server(hidden)) for _ in range(60)])
    for row in found.T:
        assert_spread(row, 0, 1 / 16)
    assert abs(np.corrcoef(found.T)[0, 1]) < 0.7


def test_the_partial_sums_of_the_evidence_have_a_blur_that_cancels_in_their_mean():
    client, server = serve(guarded())
    hidden, sums = client.encrypt(torch.zeros(2, 5)), partial_sums(guarded().guard, guarded().config.slots)
    found = np.array([sums.unpack(slots_of(client, server(hidden).evidence).real[None]) for _ in range(60)])
    assert found.shape == (60, 2, 8) and found.std(0).min() > 0.07 and np.abs(found).max() < 0.5
    assert found.mean(-1).min() > 0 and found.mean(-1).max() < 1 / 15


def test_the_blur_of_all_the_steps_together_is_that_of_one_call():
    client, server = serve(guarded(steps=7))
    result = client.encrypt(torch.zeros(2, 5))
    for _ in range(8):
        result = server(result)
    assert (evidence_in(client, result) > 1 / 256).all() and (evidence_in(client, result) < 1 / 16).all()
    with pytest.raises(rl.InputError, match="lacks the guard's evidence"):
        server(replace(result, evidence=None))


def test_a_result_without_the_stated_evidence_is_refused():
    client, server = serve(guarded())
    stripped = replace(server(client.encrypt(ROWS[:2])), evidence=None)
    with pytest.raises(rl.InputError, match="lacks the guard's evidence"):
        rl.from_bytes(client.to_bytes()).decrypt(stripped)


def test_a_circuit_that_needs_no_guard_brings_the_evidence_that_its_interface_states():
    interface, options = guarded().interface, {"calibration": ROWS, "tolerance": 1e-2}
    circuit = rl.build(lambda x: x / 8, ROWS[:2], interface=interface, **options)
    client, server = serve(circuit)
    assert circuit.guard is None
    assert_within(client.decrypt(rl.from_bytes(server(client.encrypt(ROWS[:5])).to_bytes())), ROWS[:5] / 8, 2e-2)
    with pytest.raises(rl.PlanningError, match="Leave guard=False out"):
        rl.build(lambda x: x / 8, ROWS[:2], interface=interface, guard=False, **options)


def test_a_result_may_grow_only_as_far_as_the_guarded_client_accepts():
    interface = guarded().interface
    reach = float(interface.outputs[0].bound * interface.outputs[0].unit.max())
    with pytest.raises(rl.PlanningError, match="more than 4 times as large"):
        rl.build(lambda x: x / 64 + 6 * reach, ROWS[:2], calibration=ROWS, interface=interface)


@pytest.mark.parametrize(
    "function",
    [torch.argmax, lambda x: x.topk(1).indices, lambda x: x.median(0).indices],
    ids=["argmax", "topk", "median"],
)
def test_under_their_blur_the_marks_tell_the_winner_alone(function, monkeypatch):
    monkeypatch.setattr(blurring, "_uniform", lambda seed, shape: np.zeros(shape))
    x = torch.tensor([0.9, 0.1, 0.5, 0.3, 0.7])
    circuit = rl.build(function, x, ranges=(0, 1), tolerance=1e-2, security=None)
    (client, server), (spec,) = serve(circuit), circuit.interface.outputs
    for order in ([0, 1, 2, 3, 4], [3, 4, 1, 0, 2]):
        winner = torch.nn.functional.one_hot(function(x[order]), 5).reshape(spec.shape).numpy()
        # Every slot counts: the copies, the unused ones, and the imaginary parts.
        expected = spec.layout.pack(winner / spec.unit.numpy(), circuit.config.slots)[0]
        assert np.abs(slots_of(client, server(client.encrypt(x[order]))) - expected).max() * spec.unit.max() < 2**-8


def test_under_their_blur_a_comparison_and_its_evidence_tell_nothing_of_the_difference(monkeypatch):
    monkeypatch.setattr(blurring, "_uniform", lambda seed, shape: np.zeros(shape))
    x = torch.stack([torch.logspace(-2, 0, 24), torch.zeros(24)], 1)
    circuit = rl.build(lambda x: x[:, 0] - x[:, 1] > 0, x, ranges=(0, 1), tolerance=1e-2, security=None)
    (client, server), (spec,) = serve(circuit), circuit.interface.outputs
    result = server(client.encrypt(x))
    expected = spec.layout.pack(np.ones(24) / spec.unit.numpy(), circuit.config.slots)[0]
    assert np.abs(slots_of(client, result) - expected).max() * spec.unit.max() < 2**-8
    assert np.abs(slots_of(client, result.evidence) - 1 / 32).max() < 2**-8
