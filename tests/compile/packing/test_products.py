"""Both algorithms for a contraction give what `einsum` gives, on any shapes, and the search takes the cheaper."""

import numpy as np
import pytest
import torch

from ringloom.ckks.layout import Layout
from ringloom.compile.packing import products
from ringloom.compile.packing.graph import PackingRequest
from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.maps.constructors import matrix_block
from ringloom.ir.dialects import logical
from tests.compile.packing.programs import run, trace


def contraction(equation, sizes):
    left, right, output = ([sizes[label] for label in term] for term in equation.replace("->", ",").split(","))
    return (lambda x, y: x.contract(y, equation, tuple(output))), tuple(left), tuple(right)


def packed_contractions(result):
    return [op for op in result.compilation.program.walk() if isinstance(op, logical.Contract)]


CASES = [
    ("ik,kj->ij", {"i": 8, "k": 8, "j": 8}, 32),
    ("hik,hjk->hij", {"h": 3, "i": 8, "k": 4, "j": 16}, 128),
    ("hik,hkj->ihj", {"h": 2, "i": 5, "k": 13, "j": 3}, 64),
    ("ki,jk->ji", {"i": 6, "k": 19, "j": 21}, 8),
    ("aikl,lkbj->abij", {"a": 2, "b": 3, "i": 3, "j": 5, "k": 6, "l": 2}, 64),
    ("ik,kj->ij", {"i": 3, "k": 5, "j": 4}, 1024),
]


@pytest.mark.parametrize("algorithm", ["broadcast", "left diagonals", "right diagonals"])
@pytest.mark.parametrize(("equation", "sizes", "slots"), CASES)
def test_each_algorithm_agrees_with_einsum(equation, sizes, slots, algorithm, monkeypatch):
    def name(scheme):
        return f"{'left' if scheme.swapped else 'right'} diagonals" if scheme.contraction.skew else "broadcast"

    beside = products.Schemes.beside
    monkeypatch.setattr(products, "_WORTH_PRICING", 1e9)
    monkeypatch.setattr(
        products.Schemes, "beside", lambda *a, **k: (s for s in beside(*a, **k) if name(s) == algorithm)
    )
    function, *shapes = contraction(equation, sizes)
    x, y = (np.random.default_rng(seed).uniform(-1, 1, shape) for seed, shape in enumerate(shapes))
    result = run(trace(lambda x, y: function(x * x, y * y + y), *shapes), slots, x, y)
    np.testing.assert_allclose(result.results[0], np.einsum(equation, x * x, y * y + y), atol=1e-12)
    (op,) = packed_contractions(result)
    assert (Contraction.of(op).skew is None) == (algorithm == "broadcast")


@pytest.mark.parametrize("port", [0, 1])
@pytest.mark.parametrize("text", ["5x3[b1:0 gap*2 a2:0]", "5x3[a1:0 copy*4 b1:0]", "5x3[a2 copy*2 b1 gap*2 a0]"])
def test_a_broadcast_leaves_an_operand_with_gaps_or_copies_in_place(text, port, monkeypatch):
    layout = Layout.parse(text, (5, 3))
    monkeypatch.setattr(products.Schemes, "beside", lambda self, *a, **k: [self._around(port, layout)])
    function, *shapes = contraction("ik,jk->ij", {"i": 5, "k": 3, "j": 5})
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 5, 3))
    result = run(trace(function, *shapes), 128, x, y, request=PackingRequest({port: layout}))
    np.testing.assert_allclose(result.results[0], x @ y.T, atol=1e-12)
    (op,) = packed_contractions(result)
    assert op.operands[port].owner is op.parent


def test_the_client_broadcasts_small_inputs():
    function, *shapes = contraction("ik,kj->ij", {"i": 16, "k": 16, "j": 16})
    result = run(trace(function, *shapes), 4096, *map(np.ones, shapes))
    assert result.depth == 1
    assert [layout.count for layout in result.packing.inputs] == [1, 1]


def test_batched_matrices_that_the_server_made_go_by_diagonals():
    function, *shapes = contraction("hik,hjk->hij", {"h": 4, "i": 64, "k": 32, "j": 64})
    weight = matrix_block(torch.randn(32, 32, dtype=torch.float64))
    inputs = [np.random.default_rng(seed).uniform(-1, 1, shape) for seed, shape in enumerate(shapes)]
    result = run(
        trace(lambda x, y: function((x * x).along({2: weight}), (y * y).along({2: weight})), *shapes), 2048, *inputs
    )
    x, y = (each**2 @ weight.matrix.numpy().T for each in inputs)
    np.testing.assert_allclose(result.results[0], x @ y.transpose(0, 2, 1), atol=1e-9)
    (op,) = packed_contractions(result)
    assert 1 < Contraction.of(op).skew.babies < 32
    assert result.depth <= 5
