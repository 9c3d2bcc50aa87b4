"""Opens results from the shares of all parties, slot by slot, to see what their copies show together."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom.ckks.keys import blurring
from ringloom.ckks.keys.joint import joint_slots
from ringloom.ckks.layout import IndexBit, Layout
from ringloom.client.encrypted import Evidence
from ringloom.rns import sampling
from tests.parties.groups import X, Y, assert_right, circuit_for, form, function


def opened(formed, result, x):
    """The slots of x, which no other ciphertext of the result may equal in depth."""
    shares = formed.shares(result)
    return joint_slots(x, [data for share in shares for depth, data in share.parts.values() if depth == x.depth])


def test_the_mean_of_all_slots_of_a_comparison_tells_the_boolean_alone():
    a, b = torch.tensor(9), torch.tensor(8)
    formed = form(rl.build(lambda a, b: a > b, (a, b), ranges=(0, 15), security=None, parties=2))
    (spec,), results = formed.group.interface.outputs, [formed.run(a, b) for _ in range(40)]
    assert all(formed.group.decrypt(result, formed.shares(result)) for result in results)
    means = np.array([opened(formed, y, y.chunks[0][0]).real.mean() for y in results]) * float(spec.unit)
    # Two uniform draws within ±1/8 have a deviation of 0.1.
    assert 0.05 < means.std() < 0.17 and np.abs(means - 1).max() < 0.5


def test_the_copies_of_a_float_do_not_average_its_flooding_away():
    formed = form(circuit_for(2))
    spec, totals = formed.group.interface.outputs[1], [formed.run()["total"] for _ in range(200)]
    slots = np.array([opened(formed, y, y.chunks[0][0]) for y in totals])
    errors = (slots - float(function(X, Y)["total"] / spec.unit)) / (spec.flooding * 2**0.5)
    assert errors.real.mean(1).std() == pytest.approx(1, rel=0.25)
    assert errors.real.std(1).mean() == pytest.approx(1, rel=0.05)
    assert np.abs(errors.imag.mean(1)).max() < 0.5


def with_evidence(formed, result, value):
    """As a saved circuit with a guard would give it."""
    keys = formed.group.evaluation_keys
    x = keys.public.encrypt(np.full(keys.config.slots, value))
    return replace(result, evidence=Evidence(Layout((), (), ()), ((x,),)))


def test_the_evidence_reads_to_a_64th():
    formed = form(circuit_for(2))
    products = formed.run()["products"]
    results = [with_evidence(formed, products, 0.3) for _ in range(200)]
    slots = np.array([opened(formed, y, y.evidence.chunks[0][0]).real for y in results])
    assert slots.mean(1).std() == pytest.approx(1 / 64, rel=0.25)
    assert slots.std(1).mean() == pytest.approx(1 / 64, rel=0.05)
    assert_right(formed.group.decrypt(results[0], formed.shares(results[0])), X * Y)
    flagged = with_evidence(formed, products, 1.0)
    with pytest.raises(rl.DecryptionError, match="make new parties"):
        formed.group.decrypt(flagged, formed.shares(flagged))


def test_no_share_is_given_or_taken_without_the_stated_evidence():
    circuit = circuit_for(2)
    formed = form(replace(circuit, interface=replace(circuit.interface, guarded=True)))
    result = formed.run()["products"]
    shares, stripped = formed.shares(result), replace(result, evidence=None)
    assert_right(formed.group.decrypt(result, shares), X * Y)
    for use in (formed.shares, lambda y: formed.group.decrypt(y, shares)):
        with pytest.raises(rl.InputError, match="lacks the guard's evidence"):
            use(stripped)


def test_copies_within_a_period_and_in_other_ciphertexts_have_one_draw():
    layout = Layout((3,), (6,), (IndexBit(0, 0), "copy", "gap"), gather=((0, 1, 2, 0, 1, -1),))
    seeds, used = sampling.derived(bytes(32), "test"), layout.elements >= 0
    gaussian, uniform = blurring.common_gaussian(seeds, layout, 1.0), blurring.common_uniform(seeds, layout, 1.0)
    for drawn in (gaussian, uniform):
        assert np.array_equal(layout.pack(layout.unpack(drawn))[used], drawn[used]) and len(set(drawn[used])) == 3
    assert len(set(gaussian[~used])) == (~used).sum() // 2
