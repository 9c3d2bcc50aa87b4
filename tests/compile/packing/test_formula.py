import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ringloom as rl
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.layout import Layout
from ringloom.compile.packing.candidates import layouts_before, plain_layouts
from ringloom.compile.packing.gathers import useful_gather
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.maps.blocks import Convolution, Dense, Sparse
from ringloom.compile.tensor.maps.compose import scale_inputs, scale_outputs
from ringloom.support.errors import FormatError, PlanningError
from tests.compile.packing.maps import check_route, convolution, dense, make_map, random_layout
from tests.storage.mutation import join, split, with_fields

CONFIG = rl.CkksConfig(log_n=8, max_depth=4, scale_bits=40, security=None)


@pytest.fixture
def no_listing(monkeypatch):
    for kind in (Convolution, Dense):
        monkeypatch.setattr(kind, "entries", lambda block: pytest.fail("The entries were listed."))


@pytest.mark.parametrize("seed", range(4))
def test_any_convolution_goes_by_formula_with_its_scales(seed, no_listing):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        groups, kernel, stride, dilation, padding = rng.integers(1, 4, 5).tolist()
        linear = convolution(2 * groups, 2 * groups, 8, kernel, stride, padding - 1, dilation, groups)
        weight = linear.factors[1].block.weight
        weight *= torch.from_numpy(rng.random(weight.shape) < rng.choice([0.2, 1]))
        before, after = torch.from_numpy(rng.normal(size=(2, 2 * groups, 1, 1)).round(1))
        scaled = scale_outputs(scale_inputs(linear, before), after)
        x = torch.from_numpy(rng.normal(size=linear.input_shape))
        expected = after * torch.conv2d(x * before, weight, None, stride, padding - 1, dilation, groups)
        torch.testing.assert_close(scaled.apply(x), expected)

        router = Router(Keys(64))
        source, target = (random_layout(rng, shape, 64) for shape in (linear.input_shape, linear.output_shape))
        check_route(router, scaled, source, target)
        if gather := useful_gather(scaled):
            source = next(layouts_before(router.gathered(scaled, gather), target, 64))
            check_route(router, scaled, replace(source, shape=linear.input_shape, gather=gather), target)


def test_a_large_sparse_block_is_searched():
    rng = np.random.default_rng(0)
    rows, columns = torch.from_numpy(np.stack(np.divmod(rng.choice(1100**2, 3000, replace=False), 1100)))
    linear = make_map((1100,), (1100,), ((0,), (0,), Sparse((1100, 1100), rows, columns, torch.randn(3000).double())))
    check_route(Router(Keys(256)), linear, *[Layout.row_major((1100,), 256)] * 2)


def test_the_inner_tiles_of_an_image_share_their_diagonals(no_listing):
    def distinct(size, conjugates):
        linear = convolution(2, 2, size, 3, padding=1)
        layout = Layout.parse(f"2x{size}x{size}[a0 b1:0 c1:0]", linear.input_shape)
        (part,) = check_route(Router(Keys(32, conjugates=conjugates)), linear, layout, layout)[0].matrices
        return part.matrix.diagonal_count

    assert distinct(24, False) == distinct(12, False)
    assert distinct(48, True) == distinct(24, True)


def test_a_batch_in_the_low_bits_needs_one_value_for_each_run(no_listing):
    linear = dense(6, 12, batch=32)
    source, target = Layout.parse("32x12[b1:0 a4:0]", (32, 12)), Layout.parse("32x6[b1:0 a4:0]", (32, 6))
    (part,) = Router(Keys(CONFIG.slots)).route(linear, source, target).matrices
    assert part.matrix.runs([0]).shape == (1, 4)
    x, clear = torch.randn(32, 12).double(), ClearEvaluator(CONFIG, noisy=False)
    results = clear.block_transform([clear.encrypt(slots) for slots in source.pack(x)], part.matrix)
    np.testing.assert_allclose(target.unpack([y.slots for y in results]), linear.apply(x), atol=1e-9)


def test_too_many_diagonals_are_refused():
    linear = dense(3000, 3000)
    layout = next(plain_layouts((1, 3000), 2))
    with pytest.raises(PlanningError, match="too many diagonals"):
        Router(Keys(2)).route(linear, layout, layout)


@pytest.fixture(scope="module")
def built():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.SiLU(), nn.Flatten(), nn.Linear(32, 9), nn.BatchNorm1d(9)
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    for norm in model[1], model[5]:
        norm.running_var.uniform_(0.5, 2)
    config = replace(CONFIG, max_depth=7)
    return model, rl.build(model, torch.zeros(1, 1, 6, 6), ranges=(-1, 1), config=config, security=None)


def test_a_file_holds_the_weights_once_and_in_their_own_type(built):
    model, circuit = built
    data = circuit.to_bytes()
    assert [data.count(model[at].weight.numpy().tobytes()) for at in (0, 4)] == [1, 1]
    x = torch.rand(1, 1, 6, 6)
    for loaded in rl.from_bytes(data), pickle.loads(pickle.dumps(circuit)):
        client = loaded.new_client()
        result = client.decrypt(loaded.server(client.evaluation_keys)(client.encrypt(x)))
        torch.testing.assert_close(result, model(x), atol=5e-3, rtol=0)


def formulas(fields):
    return [material for material in fields["materials"].values() if material[0] == "diagonals by formula"]


def test_a_formula_with_another_tensor_in_place_of_one_is_refused(built):
    data = built[1].to_bytes()
    swaps = [("layouts", "runs"), ("runs", "gain"), ("input_shape", "output_shape"), ("0.weight", "0.row_scale")]
    for name, other in [*swaps, ("0.row_scale", "0.weight"), ("0.stride", "0.padding"), ("0.inputs", "kinds")]:

        def swap(fields, name=name, other=other):
            parts = formulas(fields)[0][2]
            parts[name] = parts[other]

        with pytest.raises(FormatError):
            rl.from_bytes(with_fields(data, swap))


@pytest.mark.parametrize(("place", "name"), [(1, "values"), (2, "0.weight"), (2, "gain"), (2, "runs"), (2, "layouts")])
def test_a_formula_with_impossible_numbers_is_refused(built, place, name):
    data, found = built[1].to_bytes(), []
    with_fields(data, lambda fields: found.append(formulas(fields)[0][place][name]))
    header, body = split(data)
    start, stop = header[found[0]]["data_offsets"]
    with pytest.raises(FormatError):
        rl.from_bytes(join(header, body[:start] + b"\xff" * (stop - start) + body[stop:]))
