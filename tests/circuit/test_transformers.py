"""Whole blocks of `transformers` with small random configurations, and what large models need of the compiler."""

from functools import partial
from itertools import product

import pytest
import torch
import transformers
from torch import nn

import ringloom as rl
from ringloom import compile as fc
from tests.circuit.running import assert_within, run

SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.3}
TOKENS, WORDS, TOLERANCE = 4, 300, 2e-2


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


def sentences(count, padding=0, left=False, dtype=torch.int64):
    """Each has its own length, and padding after it or on its `left`."""
    mask = torch.arange(TOKENS) < torch.randint(1, TOKENS + 1, (count, 1))
    mask = mask.flip(1) if left else mask
    return {
        "input_ids": torch.randint(2, WORDS, (count, TOKENS)).where(mask, padding),
        "attention_mask": mask.to(dtype),
    }


def assert_runs_as_called(model, draw, key="logits"):
    model, calibration, unseen = model.eval().requires_grad_(False), draw(256), draw(3)
    circuit = rl.build(model, kwargs=draw(1), calibration=calibration, tolerance=TOLERANCE, security=None)
    found, expected = run(circuit, dict(reversed(unseen.items()))), model(**unseen)
    assert found.keys() == expected.keys()
    assert (found[key] - expected[key]).abs().max() <= TOLERANCE * model(**calibration)[key].abs().max()
    return circuit


def test_an_encoder_takes_encrypted_ids_and_padding():
    config = transformers.BertConfig(vocab_size=WORDS, **SIZES, intermediate_size=16, max_position_embeddings=TOKENS)
    circuit = assert_runs_as_called(transformers.BertForSequenceClassification(config), sentences)
    assert not any(each.public for each in circuit.interface.inputs)


def test_a_causal_decoder():
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": TOKENS, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=WORDS, **sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    assert_runs_as_called(transformers.GPT2Model(config), sentences, "last_hidden_state")


ENCODER = {"vocab_size": WORDS, **SIZES, "intermediate_size": 16}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 8}
DECODER = {**ENCODER, "num_key_value_heads": 1, "use_cache": False}
FAMILIES = {
    "positions from the ids": ("RobertaForSequenceClassification", ENCODER, {"padding": 1}),
    "left padding": ("LlamaForCausalLM", DECODER, {"left": True}),
    "left padding, eager": ("LlamaForCausalLM", {**DECODER, "attn_implementation": "eager"}, {"left": True}),
    "masked queries": ("DebertaForSequenceClassification", {**ENCODER, **RELATIVE}, {}),
    "masked queries, v2": ("DebertaV2ForSequenceClassification", {**ENCODER, **RELATIVE}, {}),
    "a mask of floats": ("BertForSequenceClassification", ENCODER, {"dtype": torch.float32}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_is_built_for_one_text_and_called_on_several(name):
    title, sizes, texts = FAMILIES[name]
    kind = getattr(transformers, title)
    assert_runs_as_called(kind(kind.config_class(**sizes)), partial(sentences, **texts))


def test_a_vision_transformer():
    config = transformers.ViTConfig(**SIZES, intermediate_size=16, image_size=8, patch_size=4, num_labels=3)
    model = transformers.ViTForImageClassification(config)
    assert_runs_as_called(model, lambda count: {"pixel_values": torch.rand(count, 3, 8, 8)})


MASKS = {
    "bool": lambda padded: padded,
    "integer": lambda padded: padded.long(),
    "additive": lambda padded: torch.zeros(padded.shape).masked_fill(padded, -torch.inf),
}


QUICK = [("bool", True), ("additive", False)]


@pytest.mark.parametrize(
    ("kind", "public"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in product(MASKS, (False, True))],
)
def test_attention_with_a_key_padding_mask(kind, public):
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval().requires_grad_(False)

    def function(x, mask):
        return attention(x, x, x, key_padding_mask=mask.bool() if kind == "integer" else mask)[0]

    xs, masks = torch.randn(130, TOKENS, 4), MASKS[kind](sentences(130)["attention_mask"] == 0)
    options = {"calibration": (xs[2:], masks[2:]), "public": [1] * public, "tolerance": 1e-2, "security": None}
    circuit = rl.build(function, (xs[:2], masks[:2]), **options)
    client, x, mask = circuit.new_client(), xs[:2], MASKS[kind](torch.arange(TOKENS) >= torch.tensor([[2], [3]]))
    given = client.encrypt(x, input=0), mask if public else client.encrypt(mask, input=1)
    found = client.decrypt(circuit.server(client.evaluation_keys)(*given))
    assert (found - function(x, mask)).abs().max() <= 1e-2 * function(xs, masks).abs().max()


@pytest.mark.parametrize("rows", [900, 1600, 40_000])
def test_an_embedding_of_any_size_takes_ids_that_calibration_lacks(rows):
    table = nn.Embedding(rows, 8).requires_grad_(False)
    circuit = rl.build(table, torch.zeros(1, 4).long(), calibration=torch.randint(rows, (64, 4)), security=None)
    ids = torch.tensor([[0, rows - 1, 1, rows // 2]])
    assert (run(circuit, ids) - table(ids)).abs().max() <= 1e-3 * table.weight.abs().max()
    with pytest.raises(rl.InputError, match=str(rows)):
        circuit.new_client().encrypt(ids + 1)


@pytest.mark.slow
def test_convolutions_at_the_size_of_imagenet():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1)).requires_grad_(False)
    x = torch.rand(1, 3, 224, 224)
    assert_within(run(rl.build(model, x, ranges=(0, 1)), x), model(x))


def test_work_on_tokens_that_are_not_read_is_left_out():
    layers = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)).requires_grad_(False)
    xs, circuits = torch.randn(33, 128, 8), []
    for pipeline in (default := fc.default_circuit_pipeline(), default.replace("hoist-slices", fc.MeasureValuesPass())):
        options = {"calibration": xs[1:], "tolerance": 1e-2, "security": None, "pipeline": pipeline}
        circuits.append(rl.build(lambda x: layers(x)[:, 0], xs[:1], **options))
    assert circuits[0].report().multiplications < circuits[1].report().multiplications / 2
    assert (run(circuits[0], xs[:1]) - layers(xs[:1])[:, 0]).abs().max() <= 1e-2 * layers(xs)[:, 0].abs().max()


def test_a_server_keeps_to_its_memory_and_says_what_it_needs():
    layer, x = nn.Linear(256, 256).requires_grad_(False), torch.rand(1, 256)
    circuit = rl.build(layer, x, ranges=(0, 1), security=None)
    client = circuit.new_client()
    with pytest.raises(rl.DeviceError, match=r"at least memory=\d+") as refusal:
        circuit.server(client.evaluation_keys, memory=1e3)
    least, kept = int(str(refusal.value).split("memory=")[1].split()[0]), []
    for spare in (0, 10**9):
        server = circuit.server(client.evaluation_keys, memory=least + spare)
        assert_within(client.decrypt(server(client.encrypt(x))), layer(x))
        kept.append(server._cache.nbytes)
    assert kept[0] == 0 < kept[1]
