import numpy as np
import pytest
import torch
from xdsl.dialects import arith, builtin, scf
from xdsl.ir import Block

from ringloom.ckks.layout import Layout
from ringloom.compile.packing.graph import PackingRequest
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.compile.tensor.maps.compose import compose
from ringloom.compile.tensor.maps.constructors import broadcast_map, reshape_map
from ringloom.ir import Builder
from ringloom.support.errors import PlanningError
from tests.compile.packing.maps import convolution, dense, random_layout, random_map
from tests.compile.packing.programs import run, trace

COEFFICIENTS = torch.tensor([0.3, 0.2, 0.1, -0.05], dtype=torch.float64)


def uniform(*shape):
    return torch.rand(shape, dtype=torch.float64) * 2 - 1


def polynomial(x):
    if isinstance(x, Traced):
        return x.polynomial(COEFFICIENTS)
    return torch.as_tensor(np.polynomial.chebyshev.chebval(x.numpy(), COEFFICIENTS.numpy()))


def apply(linear, x):
    return x.linear(linear) if isinstance(x, Traced) else linear.apply(x)


def repeat(rounds, body, x):
    if not isinstance(x, Traced):
        for _ in range(rounds):
            x = body(x)
        return x
    builder, block = x.emitter.builder, Block(arg_types=[builtin.IndexType(), x.value.type])
    bounds = [builder.insert(arith.ConstantOp.from_int_and_width(n, builtin.IndexType())) for n in (0, rounds, 1)]
    block.add_op(scf.YieldOp(body(Traced(Emitter(x.emitter.materials, Builder(block)), block.args[1])).value))
    return Traced(x.emitter, builder.insert(scf.ForOp(*bounds, [x.value], block)).results[0])


def check(function, *shapes, slots, public=(), request=None, rotations=None):
    inputs = [uniform(*shape) for shape in shapes]
    done = run(trace(function, *shapes, public=public), slots, *inputs, request=request, rotations=rotations)
    expected = function(*inputs)
    torch.testing.assert_close(done.results, list(expected) if isinstance(expected, tuple) else [expected])
    return done


def matmul(a, b):
    if not isinstance(a, Traced):
        return a @ b
    spread = compose(reshape_map(a.shape, (*a.shape, 1)), broadcast_map((*a.shape, 1), (*a.shape, b.shape[1])))
    return (a.linear(spread) * b).sum([1])


def normalise(x):
    centred = x - x.mean([-1], True)
    return centred * polynomial((centred * centred).mean([-1], True) * 0.25)


FUNCTIONS = {
    "affine": lambda x: x * 2 + 1,
    "sum of squares": lambda x: (x * x).sum([0, 1]),
    "rows": lambda x: polynomial(polynomial(x) + 0.25).sum([1]),
    "columns": lambda x: (polynomial(x) + 0.25).sum([0]),
    "normalise": normalise,
    "transposed": lambda x: x.permute([1, 0]).reshape(x.shape) * x,
    "gram": lambda x: matmul(x.permute([1, 0]), x),
    "loop": lambda x: repeat(3, lambda y: polynomial(y - y.mean([0], True) * 0.5), x * 0.5),
    "two results": lambda x: (x, x.sum([0]).expand([3, x.shape[1]])),
    "zero": lambda x: (x - x, x * 0.0),
}


@pytest.mark.parametrize("shape", [(1, 1), (1, 13), (7, 5), (8, 8), (65, 1), (33, 6)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_torch_on_awkward_shapes(name, shape):
    check(FUNCTIONS[name], shape, slots=64)


@pytest.mark.parametrize("seed", range(30))
def test_any_interface_can_be_kept(seed):
    rng = np.random.default_rng(seed)
    linear = random_map(rng)
    before, after = linear.input_shape, linear.output_shape
    inputs = {place: random_layout(rng, shape, 64) for place, shape in enumerate([before, before, after])}
    results = {place: random_layout(rng, after, 64) for place in range(2)}

    def function(x, y, z):
        return apply(linear, polynomial(x * y)) + z, z

    done = check(function, before, before, after, slots=64, request=PackingRequest(inputs, results))
    assert (done.packing.inputs, done.packing.results) == (tuple(inputs.values()), tuple(results.values()))


def small_cnn(batch=1):
    layers = convolution(1, 4, 28, 7, stride=3, batch=batch), dense(64, 256, batch), dense(10, 64, batch)

    def function(x):
        x = apply(layers[0], x)
        x = apply(layers[1], (x * x).reshape([batch, 256]))
        return apply(layers[2], x * x)

    return function


def test_the_client_gathers_the_windows_of_a_first_convolution():
    done = check(small_cnn(), (1, 1, 28, 28), slots=8192)
    assert done.packing.inputs[0].gather
    assert done.depth == 5
    # A baby step costs a third of a rotation. The bound is 19 whole rotations and 11 baby steps.
    assert done.clear.rotations - done.clear.baby_steps * 2 / 3 <= 19 + 11 / 3
    assert len(done.clear.shifts) <= 22


def test_other_weights_keep_to_the_layouts_and_keys_of_an_interface():
    first = check(small_cnn(), (1, 1, 28, 28), slots=4096)
    request = PackingRequest({0: first.packing.inputs[0]}, {0: first.packing.results[0]})
    second = check(small_cnn(), (1, 1, 28, 28), slots=4096, request=request, rotations=first.clear.shifts)
    assert second.clear.shifts <= first.clear.shifts
    assert second.depth == first.depth


def test_an_interface_that_drops_needed_elements_is_refused():
    layout = Layout((4,), (2,), (), ((0, 2),))
    for function in (lambda x: x.sum([0]), lambda x: x * x):
        with pytest.raises(PlanningError, match="leave out elements"):
            check(function, (4,), slots=16, request=PackingRequest({0: layout}))
    with pytest.raises(PlanningError, match=r"shape \(4,\).*shape \(5,\)"):
        check(lambda x: x * x, (5,), slots=16, request=PackingRequest({0: layout}))


def test_a_weight_of_zero_changes_no_layout_and_no_key():
    full, pruned = convolution(2, 2, 8, 3), convolution(2, 2, 8, 3)
    pruned.factors[1].block.weight[:, :, 0] = 0
    first, second = (check(lambda x, m=m: apply(m, x * x), (1, 2, 8, 8), slots=256) for m in (full, pruned))
    assert (first.packing, first.clear.shifts) == (second.packing, second.clear.shifts)


def test_a_fed_back_result_has_the_layout_of_its_input():
    def step(w, x):
        return w - (polynomial((x * w).mean([1], True)) * x).mean([0])

    done = check(step, (13,), (50, 13), slots=256, request=PackingRequest(feedback={0: 0}))
    assert done.packing.results[0] == done.packing.inputs[0]


@pytest.mark.parametrize("shape", [(), (5,), (30, 1), (30, 5)], ids=str)
def test_public_inputs_are_packed_at_run_time(shape):
    done = check(lambda x, p: polynomial((x * p + p) * 0.5).sum([0]), (30, 5), shape, slots=64, public=[1])
    assert done.packing.inputs[1] is None


def test_rearranging_moves_no_data():
    def function(x):
        y = (x * x).permute([2, 0, 1]).reshape([8 * 4, 3])
        return (y * y).permute([1, 0])

    done = check(function, (4, 3, 8), slots=64)
    assert (done.depth, done.clear.rotations) == (2, 0)


@pytest.mark.parametrize(("first", "depth", "products"), [(32, 1, 0), (35, 2, 10)])
def test_a_concatenation_touches_only_the_ciphertexts_that_it_fills(first, depth, products):
    def function(x, y):
        if not isinstance(x, Traced):
            return torch.cat([x * x, y * y])
        index = torch.arange(first + 32)
        return (x * x).gather(index.where(index < first, -1)) + (y * y).gather((index - first).clamp_min(-1))

    layouts = [Layout.row_major((size,), 16) for size in (first, 32, first + 32)]
    done = check(
        function, (first,), (32,), slots=16, request=PackingRequest(dict(enumerate(layouts[:2])), {0: layouts[2]})
    )
    assert done.depth == depth
    assert done.clear.products <= products


def test_a_transpose_that_has_to_move_data_takes_baby_and_giant_steps():
    done = check(lambda x: x * x.permute([1, 0]), (64, 64), slots=4096)
    assert done.clear.rotations <= 24


@pytest.mark.parametrize(
    ("indices", "folded"), [([6, 5, 4, 3, 2], True), ([5, 6, 0, 1, 2], True), ([4, 0, 6, 1, 3], False)]
)
def test_the_client_does_slices_and_is_not_shown_a_list_of_indices(indices, folded):
    def function(x):
        picked = x.gather(torch.tensor(indices)) if isinstance(x, Traced) else x[indices]
        return picked * picked

    done = check(function, (7,), slots=64)
    assert done.packing.inputs[0].gather == ((tuple(indices),) if folded else ())
    assert done.depth == (1 if folded else 2)


def test_a_long_sum_takes_one_rotation_for_each_bit_and_no_level():
    done = check(lambda x: (x * x).sum([0]), (100_000,), slots=4096)
    assert (done.packing.inputs[0].count, done.depth, done.clear.rotations) == (25, 1, 12)


@pytest.mark.parametrize("size", [3311, 3316])
def test_tall_matrices_take_few_rotations(size):
    linear = dense(size, 784)
    assert check(lambda x: apply(linear, x * x), (1, 784), slots=4096).clear.rotations <= 64


def test_strided_convolutions_multiplex_their_channels():
    layers = [convolution(4, 8, 16, 3, 2, 1), convolution(8, 8, 8, 3, 1, 1), convolution(8, 16, 8, 3, 2, 1)]

    def function(x):
        x = x * x + x.mean([1], True)
        for layer in layers:
            x = apply(layer, x)
        return x

    done = check(function, (1, 4, 16, 16), slots=1024)
    assert done.packing.results[0].count == 1
    assert done.clear.products <= 400


def test_a_batch_shares_rotations():
    single, batch = (check(small_cnn(size), (size, 1, 28, 28), slots=8192) for size in (1, 20))
    assert batch.clear.rotations <= 4 * single.clear.rotations


def test_ten_times_the_batch_takes_no_more_than_ten_times_the_rotations():
    small, large = (check(small_cnn(size), (size, 1, 28, 28), slots=8192) for size in (100, 1000))
    assert large.clear.rotations <= 10 * small.clear.rotations


def test_a_product_of_encrypted_matrices_is_cheap():
    done = check(lambda a, b: matmul(a * a, b * b), (32, 32), (32, 32), slots=8192)
    assert done.depth <= 3
    assert done.clear.rotations <= 60


def test_a_tensor_stays_one_value_however_many_ciphertexts_it_takes():
    done = check(lambda x: (x * x).sum([0]), (100_000,), slots=64)
    assert [op.name for op in done.compilation.program.function().body.walk()] == [
        "ringloom.logical.multiply",
        "ringloom.logical.linear",
        "func.return",
    ]
    assert done.packing.inputs[0].count == 1563


WEIGHTS, PER_ROW = dense(3, 4, batch=4), uniform(4, 1)


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda x, y: apply(WEIGHTS, polynomial(x * y)), (0, 1)),
        (lambda x, y: normalise(x) * y.sum([0]), (0,)),
        (lambda x, y: matmul(x, y), (0,)),
        (lambda x, y: (x.permute([1, 0]) * y.permute([1, 0])).sum([0]), (0, 1)),
        (lambda x, y: polynomial(x.reshape([16])).reshape([4, 2, 2]).sum([1]) + y.sum([1], True), (0, 1)),
        (lambda x, y: repeat(2, lambda z: z * y, x), (0, 1)),
        (lambda x, y: repeat(2, lambda z: z.permute([1, 0]) * 0.5, x * y), ()),
        (lambda x, y: repeat(2, lambda z: z - z.mean([0]), x * y), ()),
        (lambda x, y: x * y - (x * y).mean([0]), ()),
        (lambda x, y: x * y * PER_ROW, ()),
        (lambda x, y: (x * y).permute([1, 0]), ()),
        (lambda x, y: x * y.permute([1, 0]), ()),
        (lambda x, y: (x * y, y.sum([0])), ()),
    ],
)
def test_rows_are_independent_only_where_proved(function, rows):
    assert check(function, (4, 4), (4, 4), slots=64).packing.row_inputs == rows
