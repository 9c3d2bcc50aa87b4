"""Attention on many tokens, whose scores are sheared, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import ringloom as rl
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.sheared import ShearedSchemes, by_shearing
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.approximation import shearing
from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.maps.blocks import Identity
from ringloom.compile.tensor.maps.linear_map import LinearMap
from tests.compile.packing.programs import _Machine


def in_slots(equation, sizes, slots, x, y):
    """The result under each scheme."""
    left, right, output = equation.replace("->", ",").split(",")
    contraction = Contraction(left, right, output, sizes, tuple(sizes[label] for label in output), sheared="qk")
    for scheme in ShearedSchemes(contraction, [x.shape, y.shape], Keys(slots)).likely:
        recipe = Recipe(scheme.result, [[Part() for _ in range(each.count)] for each in scheme.layouts[:2]])
        recipe.outputs = by_shearing(contraction, scheme.layouts, recipe, *recipe.inputs)
        # The imaginary parts of a real ciphertext hold noise, which must reach nothing.
        operands = [
            [(part + 0.3j, 0) for part in each.pack(z, slots)] for each, z in zip(scheme.layouts, (x, y), strict=False)
        ]
        yield scheme.result, np.stack([vector for vector, _ in _Machine({}, slots).follow(recipe, operands)])


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "features", "slots"),
    [(3, 16, 16, 6, 256), (2, 25, 32, 16, 512), (3, 64, 64, 3, 256), (2, 8, 8, 4, 256), (2, 33, 64, 40, 2048)],
)
def test_both_contractions_give_every_slot(heads, queries, keys, features, slots):
    rng, sizes = np.random.default_rng(0), {"h": heads, "q": queries, "k": keys, "d": features}
    q, k = rng.normal(size=(heads, queries, features)), rng.normal(size=(heads, keys, features))
    scores = q @ k.transpose(0, 2, 1)
    sheared = np.stack([np.roll(scores[:, at], -at, -1) for at in range(queries)], 1)
    cases = [
        ("hqd,hkd->hqk", q, k, sheared),
        ("hdk,hqd->hqk", k.transpose(0, 2, 1), q, sheared),
        ("hqk,hkd->hqd", sheared, k, scores @ k),
        ("hkd,hqk->qhd", k, sheared, (scores @ k).transpose(1, 0, 2)),
    ]
    for equation, x, y, expected in cases:
        found = list(in_slots(equation, sizes, slots, x, y))
        assert found
        for layout, vectors in found:
            np.testing.assert_allclose(vectors, layout.pack(8 * expected, slots), atol=1e-8)


def attention(tokens, kind):
    weights = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0)) / 10

    def function(x, mask):
        q, k, v = ((x @ each).unflatten(2, (4, 16)).transpose(1, 2) for each in weights)
        if kind == "eager":
            return (q @ k.mT / 4).masked_fill(~mask[:, None, None], -torch.inf).softmax(-1) @ v
        return scaled_dot_product_attention(
            q, k, v, mask[:, None, None] if kind == "mask" else None, is_causal=kind == "causal"
        )

    generator = torch.Generator().manual_seed(1)
    x = torch.randn(66, tokens, 64, generator=generator)
    return function, x, torch.arange(tokens) < torch.randint(20, tokens + 1, (66, 1), generator=generator)


def is_sheared(circuit):
    return 'sheared = "' in circuit.plan.text


@pytest.mark.parametrize(
    ("tokens", "kind"),
    [
        (50, "mask"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(64, "eager"), (50, "causal"), (50, "none")]),
    ],
)
def test_attention_is_right_under_encryption(tokens, kind):
    function, x, mask = attention(tokens, kind)
    calibration = [(x[at : at + 1], mask[at : at + 1]) for at in range(64)]
    circuit = rl.build(function, calibration[0], calibration=calibration, tolerance=2e-2, security=None)
    assert is_sheared(circuit)
    # Padding that had merged into the weights would give each token diagonals of its own.
    weighted = [each for each in circuit.plan.materials.values() if isinstance(each, LinearMap) and each.weighted]
    assert all(any(isinstance(factor.block, Identity) for factor in each.factors) for each in weighted)
    client = circuit.new_client()
    found = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x[64:], mask[64:])))
    assert (found - function(x[64:], mask[64:])).abs().max() <= circuit.report().allowed[0]


@pytest.mark.slow
@pytest.mark.parametrize("least", [shearing._LEAST_PRODUCTS, 2**40], ids=["sheared", "plain"])
def test_an_interface_serves_again_whether_it_was_made_for_sheared_scores_or_not(least, monkeypatch):
    function, x, mask = attention(64, "mask")
    calibration = [(x[at : at + 1], mask[at : at + 1]) for at in range(64)]
    with monkeypatch.context() as patch:
        patch.setattr(shearing, "_LEAST_PRODUCTS", least)
        first = rl.build(function, calibration[0], calibration=calibration, tolerance=2e-2, security=None)
    second = rl.build(function, calibration[0], calibration=calibration, tolerance=2e-2, interface=first.interface)
    assert is_sheared(first) == (least < 2**40)
    client = first.new_client()
    found = client.decrypt(second.server(client.evaluation_keys)(client.encrypt(x[64:], mask[64:])))
    assert (found - function(x[64:], mask[64:])).abs().max() <= second.report().allowed[0]
