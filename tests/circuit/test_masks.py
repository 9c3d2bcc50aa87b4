"""Masks of a softmax that come from the inputs, against PyTorch on inputs that the calibration did not see."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ringloom as rl
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.tensor import records
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects.tensor import FunctionOp
from tests.circuit.running import assert_within, run
from tests.compile.tensor import clear

TOKENS, LOWEST = 4, torch.finfo(torch.float32).min
CAUSAL = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
EVERY_MASK = torch.cartesian_prod(*[torch.tensor([False, True])] * TOKENS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(count, dtype=torch.bool, left=True):
    mask = torch.arange(TOKENS) < torch.randint(1, TOKENS + 1, (count, 1))
    return torch.rand(count, TOKENS, TOKENS) * 2 - 1, (mask.flip(1) if left else mask).to(dtype)


def additive(kept, low):
    return torch.zeros(kept.shape).masked_fill(~kept, low)


def assert_same_on_every_mask(function, compilation, masks=EVERY_MASK):
    for mask in masks[:, None]:
        x = draw(1)[0]
        assert torch.allclose(clear.run(compilation, x, mask)[0].float(), function(x, mask), atol=1e-3), mask


IDIOMS = {
    "attention": lambda x, kept: F.scaled_dot_product_attention(x, x, x, kept),
    "attention, -inf": lambda x, kept: F.scaled_dot_product_attention(x, x, x, additive(kept, -math.inf)),
    "attention, lowest": lambda x, kept: F.scaled_dot_product_attention(x, x, x, additive(kept, LOWEST)),
    "filled": lambda x, kept: x.masked_fill(~kept, -1e4).softmax(-1),
    "without NaN": lambda x, kept: x.masked_fill(~kept, -math.inf).softmax(-1).nan_to_num(),
    "erased by the sum": lambda x, kept: (x + (1 - kept.float()) * -1e9).softmax(-1),
    "kept by the sum": lambda x, kept: (x + (kept.float() - 1) * 1e4).softmax(-1),
    "along the columns": lambda x, kept: x.masked_fill(~kept, LOWEST).softmax(-2),
}


@pytest.mark.parametrize("public", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", IDIOMS)
def test_a_row_that_keeps_nothing_has_the_shares_that_pytorch_gives_it(name, public):
    def function(x, mask):
        return IDIOMS[name](x, (mask.flip(1) if "columns" in name else mask)[:, None] & CAUSAL)

    compilation = capture_circuit(function, draw(1), calibration=draw(16), public=[1] * public)
    assert_same_on_every_mask(function, compilation)
    assert records.read(compilation, Signature).rows == (0, 1)


@pytest.mark.parametrize("name", IDIOMS)
def test_a_constant_mask_may_hide_a_whole_row(name):
    def function(x, _):
        return IDIOMS[name](x, CAUSAL.tril(-1))

    assert_same_on_every_mask(function, capture_circuit(function, draw(1), calibration=draw(2)), EVERY_MASK[:1])


def test_empty_rows_in_a_loop():
    def function(x, mask):
        return rl.repeat(2, lambda y: IDIOMS["filled"](y, mask[:, None] & CAUSAL), x)

    assert_same_on_every_mask(function, capture_circuit(function, draw(1), calibration=draw(16)))


def causal_softmax(x, mask):
    return IDIOMS["filled"](x, mask.bool()[:, None] & CAUSAL)


def test_empty_rows_under_encryption():
    circuit = rl.build(causal_softmax, draw(1), calibration=draw(128), tolerance=1e-2, security=None)
    x, mask = draw(TOKENS)[0], CAUSAL.flip(1)
    assert_within(run(circuit, x, mask), causal_softmax(x, mask), 1e-2)


@pytest.mark.slow
def test_an_empty_row_costs_nothing_and_is_flagged_unless_the_calibration_has_one():
    calibration = draw(128, left=False)
    assert not clear.operations(
        capture_circuit(causal_softmax, draw(1, left=False), calibration=calibration), FunctionOp
    )
    circuit = rl.build(causal_softmax, draw(1), calibration=calibration, tolerance=1e-2, security=None)
    with pytest.raises(rl.DecryptionError):
        run(circuit, draw(1)[0], torch.tensor([[False, True, True, True]]))


def test_an_empty_row_under_two_sums_is_refused():
    def function(x, mask):
        return (x + additive(CAUSAL, -1e4) + additive(mask[:, None], -1e4)).softmax(-1)

    with pytest.raises(rl.PlanningError, match=r"masks a whole row.*masked_fill once"):
        capture_circuit(function, draw(1), calibration=draw(16))


FLOAT_IDIOMS = {
    "bool": lambda x, mask: x.masked_fill(~mask.bool(), -math.inf),
    "long": lambda x, mask: x.masked_fill(mask.long() == 0, -math.inf),
    "equal": lambda x, mask: x.masked_fill(1 - mask == 1, -math.inf),
    "product": lambda x, mask: x + (1.0 - mask) * LOWEST,
    "count": lambda x, mask: x + (2 - mask - mask[..., :1]) * -1e9,
    "also compared": lambda x, mask: (x + (1.0 - mask) * LOWEST) + (mask > 0.5) + (mask == 0),
}


@pytest.mark.parametrize("name", FLOAT_IDIOMS)
def test_a_mask_of_floats_becomes_booleans(name):
    def function(x, mask):
        return FLOAT_IDIOMS[name](x, mask[:, None]).softmax(-1) * mask[..., None]

    compilation = capture_circuit(function, draw(1, torch.float32), calibration=draw(16, torch.float32, left=False))
    assert records.read(compilation, Signature).arguments[1].dtype == torch.bool
    assert_same_on_every_mask(function, compilation, EVERY_MASK[EVERY_MASK[:, 0]].float())


def test_floats_that_only_happen_to_be_zeros_and_ones_stay_floats():
    compilation = capture_circuit(
        lambda x, y: (x * y[:, None]).softmax(-1), draw(1, torch.float32), calibration=draw(16, torch.float32)
    )
    assert records.read(compilation, Signature).arguments[1].dtype == torch.float32
    with pytest.raises(rl.CaptureError, match="as Booleans or integers"):
        capture_circuit(causal_softmax, draw(1, torch.float32), ranges=(0, 1))


def test_a_mask_of_floats_under_encryption_takes_no_other_value_and_keeps_its_interface():
    def function(x, mask):
        return x[:, 0] * mask.bool()

    example, (x, mask) = draw(1, torch.float32), draw(3, torch.float32)
    circuit = rl.build(function, example, calibration=draw(16, torch.float32), security=None)
    assert_within(run(circuit, x, mask), function(x, mask))
    with pytest.raises(rl.InputError, match=r"0\.5"):
        circuit.new_client().encrypt(x, mask / 2)
    again = rl.build(lambda x, mask: -function(x, mask), example, interface=circuit.interface)
    assert_within(run(again, x, mask), -function(x, mask))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("public", "weights"), [(False, False), (False, True), (True, False), (True, True)])
def test_attention_takes_any_number_of_rows(rows, public, weights):
    attention = nn.MultiheadAttention(TOKENS, 2, batch_first=True).eval().requires_grad_(False)

    def function(x, mask):
        return attention(x, x, x, key_padding_mask=~mask, attn_mask=CAUSAL.tril(-1), need_weights=weights)[0]

    options = {"calibration": draw(256), "public": [1] * public, "tolerance": 1e-2, "security": None}
    circuit, (x, mask) = rl.build(function, draw(rows), **options), draw(5)
    client = circuit.new_client()
    given = client.encrypt(x, input=0), mask if public else client.encrypt(mask, input=1)
    found = client.decrypt(circuit.server(client.evaluation_keys)(*given))
    assert (found - function(x, mask)).abs().max() <= 1e-2 * function(*options["calibration"]).abs().max()
