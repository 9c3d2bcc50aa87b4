"""No result shows its values in its first component alone, however its mask came to cancel."""

import copy
import pickle

import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.ckks.encoding import to_slots
from ringloom.ckks.keys import concealment
from ringloom.rns import Residues, Runner
from tests.backend.toy import linked
from tests.ckks.rigs import make_rig

CONSTANTS = np.array([1.0, 2.0, 3.0, 4.0])


def without_the_key(x):
    """What the first component decodes to, for each entry of the batch."""
    first = Residues(x.data[..., :1, :, :], x.residues.basis)
    return to_slots(Runner(x.config.ring).to_floats(first, x.state.ntt)[..., 0, :], x.scale).real


def assert_hidden(x):
    """A uniform first component decodes to numbers of about Q / scale."""
    typical = np.median(np.abs(without_the_key(x)), axis=-1)
    assert (typical > x.config.modulus(x.depth) / x.scale / 4).all()


def cancelling(engine, after=lambda x: x):
    """0.3·(x + y) - 0.3·x - 0.3·y + constants, with `after` on each term."""

    def function(x, y):
        whole, a, b = (after(engine.rescale(engine.multiply_plaintext(z, 0.3))) for z in (engine.add(x, y), x, y))
        return engine.add_plaintext(engine.subtract(engine.subtract(whole, a), b), CONSTANTS)

    return function


@pytest.fixture(scope="module")
def rig():
    return make_rig(rl.CkksConfig(8, 4, security=None))


def operands(rig, *batch):
    return [rig.secret.encrypt(rig.values(*batch)) for _ in range(2)]


def test_unhidden_the_first_component_would_decode_to_the_constants(rig):
    engine = rl.CkksEngine(rig.config, rig.engine.keys)
    engine.conceals = False
    assert np.abs(without_the_key(cancelling(engine)(*operands(rig)))[:4] - CONSTANTS).max() < 1e-6


@pytest.mark.parametrize(
    "after",
    [
        lambda engine, x: x,
        lambda engine, x: engine.multiply_plaintext(x, 1000, scale=1),
        # The rounding errors of these two are wider than a prime.
        lambda engine, x: engine.multiply_plaintext(engine.multiply_plaintext(x, 0.7), [0.1, 0.2]),
        lambda engine, x: engine.multiply_plaintext(engine.multiply_plaintext(x, 0.7), 0.7),
        lambda engine, x: engine.drop_to(x, 4),
    ],
)
@pytest.mark.parametrize("run", ["engine", "interpreted", "linked"])
def test_a_mask_of_rounding_errors_is_hidden(rig, after, run):
    function, (x, y) = cancelling(rig.engine, lambda x: after(rig.engine, x)), operands(rig, 2)
    if run == "interpreted":
        captured = fc.capture_eager(function, x, y)
        result = captured.program.run(x, y, workspace={"engine": rig.engine, "materials": captured.material_bindings})
    else:
        result = (linked(function, x, y) if run == "linked" else function)(x, y)
    assert_hidden(result)
    rig.check(result, np.pad(CONSTANTS, (0, rig.config.slots - 4)), 1e-5)


def test_it_stays_hidden_through_later_operations_and_on_every_way_out(rig):
    engine = rig.engine
    for later in (engine.negate, engine.from_ntt, lambda z: engine.multiply(z, z), lambda z: engine.drop_to(z, 3)):
        for out in (lambda z: z, copy.deepcopy, lambda z: pickle.loads(pickle.dumps(z))):
            assert_hidden(out(later(cancelling(engine)(*operands(rig)))))
    result = cancelling(engine)(*operands(rig))
    loaded = rl.from_bytes(result.to_bytes())
    assert_hidden(loaded)
    assert torch.equal(loaded.data, result.data)


def test_one_entry_of_a_batch_is_enough(rig):
    engine, (x, y) = rig.engine, operands(rig)
    whole, a, b = (engine.rescale(engine.multiply_plaintext(z, 0.3)) for z in (engine.add(x, y), x, y))
    b = engine.multiply_plaintext(b, np.array([[2.0], [1.0], [3.0]]).repeat(rig.config.slots, 1), scale=1)
    assert_hidden(engine.subtract(engine.subtract(whole, a), b))


def test_without_keys_nothing_can_be_read(rig):
    engine, (x, y) = rl.CkksEngine(rig.config), operands(rig)
    with pytest.raises(rl.MissingKeyError, match="show its values"):
        engine.subtract(x, x)
    with pytest.raises(rl.MissingKeyError, match="show its values"):
        cancelling(engine)(x, y).to_bytes()
    assert_hidden(engine.add_plaintext(rig.engine.subtract(x, x), 1.0))


def test_a_chain_of_operations_is_examined_once_and_left_as_it_is(rig, monkeypatch):
    examined, examine = [], concealment._is_transparent
    monkeypatch.setattr(concealment, "_is_transparent", lambda *given: examined.append(1) or examine(*given))
    engine, (x, y) = rig.engine, operands(rig)
    program, total = linked(engine.add, x, y), x
    for _ in range(3):
        total = program(engine.add(total, y), y)
    assert repr(total) and not examined
    moduli = torch.tensor(rig.config.primes)[:, None]
    assert torch.equal(total.data, (x.data + 6 * y.data) % moduli)
    assert total.to_bytes() and len(examined) == 1


def test_a_circuit_hides_it_too():
    def function(x, y):
        return w * (x + y) - w * x - w * y + constants

    w, constants = torch.tensor([0.3, 0.0, 0.7, 0.9]), torch.from_numpy(CONSTANTS)
    samples = [tuple(torch.rand(2, 4, dtype=torch.float64)) for _ in range(9)]
    circuit = rl.build(function, samples[0], calibration=samples[1:], ranges=(0, 1), security=None)
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(*samples[0]))
    assert_hidden(result.chunks[0][0])
    assert (client.decrypt(result) - constants).abs().max() < 4e-3
