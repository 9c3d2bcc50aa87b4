"""Circuits for several parties: their results, their plans and their limits."""

import pickle
from dataclasses import replace

import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.compile.planning import checking
from tests.parties.groups import X, Y, assert_right, circuit_for, form, function


@pytest.mark.parametrize("parties", [2, 3, 32])
def test_results_keep_the_reported_error(parties):
    circuit = circuit_for(parties)
    values, report = form(circuit).compute(), circuit.report()
    for name, error, allowed in zip(values, report.errors, report.allowed, strict=True):
        assert (values[name] - function(X, Y)[name]).abs().max() <= error <= allowed
    assert f"{parties} parties" in str(report) and "30 bits of statistical security over 1024 decryptions" in str(
        report
    )


def test_at_full_security_with_the_sizes_that_the_report_states():
    circuit = rl.build(function, (X, Y), ranges=(-1, 1), parties=3)
    formed, report = form(circuit), circuit.report()
    assert circuit.config.security == 128
    assert_right(formed.compute(), atol=max(report.errors))
    assert len(formed.group.evaluation_keys.to_bytes()) == pytest.approx(report.key_bytes, rel=0.01)
    assert sum(len(x.to_bytes()) for x in formed.group.encrypt(X, Y)) == pytest.approx(report.input_bytes, rel=0.01)


def test_simulation_has_the_flooding_of_all_parties():
    x = torch.rand(2000, dtype=torch.float64)
    circuit = rl.build(lambda x: 2 * x, x, ranges=(0, 1), security=None, parties=9)
    real, simulated = form(circuit).compute(x) - 2 * x, circuit.simulate(x) - 2 * x
    assert 0.9 < real.std() / simulated.std() < 1.1


def test_the_guard_flags_rows_and_the_others_decrypt():
    rows = torch.randn(1000, 1, generator=torch.Generator().manual_seed(0))
    circuit = rl.build(torch.tanh, rows[:1], calibration=rows, ranges=(-50, 50), security=None, parties=2)
    formed, x = form(circuit), torch.tensor([[0.5], [40.0], [-1.0]])
    assert circuit.guard is not None
    with pytest.raises(rl.DecryptionError, match="make new parties") as caught:
        formed.compute(x)
    assert caught.value.rows == (1,)
    values = formed.compute(x, invalid="nan")
    assert values[1].isnan().all()
    assert_right(values[::2], x[::2].tanh(), 1e-3)


def test_public_inputs_and_results_that_cancel():
    circuit = rl.build(
        lambda x, y: (x - x + y, x * y), (X, Y), ranges=(-1, 1), public=[1], security=None, parties=2, atol=1e-3
    )
    formed = form(circuit)
    result = formed.server(formed.group.encryptor().encrypt(X), Y)
    assert_right(formed.group.decrypt(result, formed.shares(result)), (Y, X * Y), 1e-3)


def test_a_retrained_model_keeps_the_group(formed):
    def changed(x, y):
        return {"products": x * y, "total": (x - y).sum()}

    circuit = rl.build(changed, (X, Y), interface=circuit_for().interface, security=None, atol=2e-2)
    again = formed._replace(server=circuit.server(formed.group.evaluation_keys))
    assert_right(again.compute(), changed(X, Y))
    with pytest.raises(rl.PlanningError, match="has parties=3, not 2"):
        rl.build(changed, (X, Y), interface=circuit_for().interface, security=None, parties=2)


def test_a_saved_compilation_and_a_saved_circuit_keep_their_parties():
    captured = rl.from_bytes(fc.capture_model(function, (X, Y), ranges=(-1, 1), security=None, parties=4).to_bytes())
    circuit = rl.Circuit.from_compilation(fc.default_circuit_pipeline().run(captured))
    formed = form(rl.from_bytes(circuit.to_bytes()))
    assert len(formed.parties) == 4
    assert_right(formed._replace(server=pickle.loads(pickle.dumps(formed.server))).compute())


def _deep(x):
    for _ in range(70):
        x = x * x / 2 + 0.25
    return x


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (_deep, {}),
        (lambda x: x * x, {"feedback": {0: 0}, "steps": 3}),
        (lambda x: x * x, {"config": rl.CkksConfig.for_bootstrapping(8, security=None), "security": None}),
        (lambda x: x**8, {"config": rl.CkksConfig(8, 1, 60, None), "security": None}),
    ],
)
def test_what_needs_a_bootstrap_is_refused(model, options):
    with pytest.raises(rl.PlanningError, match=r"bootstrap.*parties cannot|parties cannot.*bootstrap"):
        rl.build(model, X, ranges=(-1, 1), parties=3, **options)


@pytest.mark.parametrize(("bits", "tolerance"), [(40, 1e-3), (66, 1e-9)])
def test_a_scale_too_small_for_the_flooding_is_refused(bits, tolerance):
    """The second has noise that a float64 would not show."""
    options = {
        "config": rl.CkksConfig(8, 1, bits, None, first_bits=bits + 16),
        "security": None,
        "tolerance": tolerance,
    }
    rl.build(lambda x: x * x + 4, X, ranges=(-1, 1), **options)
    with pytest.raises(rl.PlanningError, match="times the noise"):
        rl.build(lambda x: x * x + 4, X, ranges=(-1, 1), parties=3, **options)


def test_evidence_that_the_flooding_would_not_hide_is_refused(monkeypatch):
    monkeypatch.setattr(checking, "evidence_flooding", lambda parties: 2.0**-40)
    with pytest.raises(rl.PlanningError, match=r"the guard has .* guard=False"):
        rl.build(torch.tanh, X, calibration=torch.randn(100, 6), ranges=(-50, 50), security=None, parties=2)


@pytest.mark.parametrize("parties", [0, 33, -1, 2.5, True, "3"])
def test_a_wrong_number_of_parties(parties):
    with pytest.raises(rl.InputError, match="from 2 to 32"):
        rl.build(function, (X, Y), ranges=(-1, 1), parties=parties)


def test_one_holder_and_several_do_not_mix():
    single = circuit_for(1)
    assert single.interface.identity == circuit_for(None).interface.identity
    with pytest.raises(rl.InputError, match="new_client"):
        single.interface.new_party(0, group="g", allow_insecure=True)
    with pytest.raises(rl.InputError, match="new_party"):
        circuit_for().new_client()


def test_a_party_refuses_an_interface_that_protects_too_little():
    interface = circuit_for().interface
    with pytest.raises(rl.SecurityError, match="security=None"):
        interface.new_party(0, group="g")
    weak = replace(interface, outputs=tuple(replace(y, flooding=y.flooding / 2**12) for y in interface.outputs))
    with pytest.raises(rl.SecurityError, match="too weak"):
        weak.new_party(0, group="g", allow_insecure=True)
