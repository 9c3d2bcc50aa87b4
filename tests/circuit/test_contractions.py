"""Products of encrypted matrices and normalisations stay one operation each, and give what PyTorch gives."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import ringloom as rl
from ringloom import compile as fc
from ringloom.compile.analysis.intervals import bounds_from_ranges
from ringloom.compile.tensor.interval import Interval
from tests.circuit.running import assert_within, run
from tests.compile.packing.programs import trace

COLUMNS = torch.logspace(-2, 2, 16)


def draw(*shapes):
    return tuple(torch.rand(shape) * 2 - 1 for shape in shapes)


def names(program):
    return Counter(op.name.removeprefix("ringloom.semantic.") for op in program.walk())


CASES = {
    "padded": (lambda x, y: x @ y, (17, 19), (19, 16)),
    "square": (lambda x: x @ x.T / 7, (16, 16)),
    "shared matrix": (lambda x, y: x @ y, (2, 1, 16, 16), (1, 16, 16)),
    "lone sum": (lambda x, y: torch.einsum("ika,jk->ji", x, y), (16, 16, 2), (16, 16)),
    "two summed axes": (lambda x, y: torch.einsum("iab,baj->ij", x, y), (16, 4, 5), (5, 4, 16)),
    "scaled columns": (lambda x, y: (x * COLUMNS) @ (y * -COLUMNS.flip(0)), (16, 16), (16, 16)),
    "attention": (F.scaled_dot_product_attention, (2, 16, 16), (2, 16, 16), (2, 16, 16)),
    "loop": (lambda x, y: rl.repeat(3, lambda z: z @ y / 2, x), (16, 16), (16, 16)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_product_of_encrypted_matrices(name):
    function, *shapes = CASES[name]
    x, samples = draw(*shapes), [draw(*shapes) for _ in range(16)]
    options = {"calibration": samples, "ranges": (-1, 1), "security": None}
    assert names(fc.capture_model(function, x, **options).program)["contract"] == max(1, len(shapes) - 1)
    assert_within(run(rl.build(function, x, **options), *x), function(*x))


@pytest.mark.parametrize(
    ("function", "apart"), [(lambda x: x @ x.mT, True), (lambda x: x.flatten(1) @ x.flatten(1).T, False)]
)
def test_rows_stay_apart_along_a_batch_axis_alone(function, apart):
    (x,) = draw((16, 16, 16))
    circuit = rl.build(function, x, calibration=[x, -x], ranges=(-1, 1), security=None)
    if apart:
        assert_within(run(circuit, x[:3]), function(x[:3]))
    else:
        with pytest.raises(rl.InputError):
            circuit.new_client().encrypt(x[:3])


def test_proven_bounds_hold_and_are_nearly_those_of_the_corners():
    compilation = trace(lambda x, y: x.contract(y, "ik,kj->ij", (5, 6)), (5, 7), (7, 6))
    block = compilation.program.function().body.block
    x, y = (Interval(*torch.randn(2, *shape, dtype=torch.float64).sort(0).values) for shape in ((5, 7), (7, 6)))
    low, high = bounds_from_ranges(block, {}, dict(zip(block.args, (x, y), strict=True)))[block.last_op.operands[0]]
    corners = torch.stack([a[:, :, None] * b for a in x for b in y])
    least, most = corners.amin(0).sum(1), corners.amax(0).sum(1)
    assert (low <= least + 1e-12).all() and (most <= high + 1e-12).all()
    assert (high - low <= 1.18 * (most - least)).all()


@pytest.mark.parametrize("left_out", [None, "expand-softmax"])
@pytest.mark.parametrize(
    "function", [lambda x: F.layer_norm(x, [8]), lambda x: F.rms_norm(x, [4, 8]), lambda x: F.group_norm(x, 2)]
)
def test_a_normalisation_is_one_operation_until_a_pass_expands_it(function, left_out):
    samples = torch.randn(200, 4, 8)
    x, options = samples[:2].flip(1), {"calibration": samples, "tolerance": 1e-2, "security": None}
    found = names(fc.capture_model(function, x, **options).program)
    assert found["normalize"] == 1 and not found["function"]
    pipeline = fc.Pipeline(tuple(each for each in fc.default_circuit_pipeline().passes if each.name != left_out))
    assert_within(rl.build(function, x, pipeline=pipeline, **options).simulate(x), function(x), 1e-2)
