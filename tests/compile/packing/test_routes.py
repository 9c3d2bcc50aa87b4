from dataclasses import replace

import numpy as np
import pytest
import torch

from ringloom.ckks.layout import Layout
from ringloom.client.validity import partial_bits, partial_sums
from ringloom.compile.packing.candidates import layouts_after, layouts_before, plain_layouts
from ringloom.compile.packing.diagonals import Partner
from ringloom.compile.packing.gathers import useful_gather
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.sliding import sliding_layouts
from ringloom.compile.packing.steps import Keys
from tests.compile.packing.maps import Clear, check_route, convolution, dense, random_layout, random_map


@pytest.mark.parametrize("seed", range(10))
def test_any_map_goes_between_any_layouts(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        slots, linear = int(rng.choice([8, 64, 1024])), random_map(rng)
        source, target = (random_layout(rng, shape, slots) for shape in (linear.input_shape, linear.output_shape))
        check_route(Router(Keys(slots)), linear, source, target)


@pytest.mark.parametrize("seed", range(10))
def test_every_candidate_layout_gives_the_right_slots(seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(20):
        slots, linear = int(rng.choice([8, 64, 1024])), random_map(rng)
        router = Router(Keys(slots))
        plain = list(plain_layouts(linear.input_shape, slots))
        for source in (plain[rng.integers(len(plain))], random_layout(rng, linear.input_shape, slots)):
            for target in set(layouts_after(linear, source, slots)):
                check_route(router, linear, source, target)
        for source in set(layouts_before(linear, target, slots)):
            check_route(router, linear, source, target)
        if gather := useful_gather(linear):
            for source in set(layouts_before(router.gathered(linear, gather), target, slots)):
                check_route(router, linear, replace(source, shape=linear.input_shape, gather=gather), target)


def test_the_mean_of_partial_sums_is_the_result():
    rng, stopped = np.random.default_rng(0), 0
    for _ in range(400):
        slots, linear = int(rng.choice([8, 64, 1024])), random_map(rng)
        source, target = (random_layout(rng, shape, slots) for shape in (linear.input_shape, linear.output_shape))
        x, route = rng.normal(size=linear.input_shape), Router(Keys(slots)).route(linear, source, target)
        partial = sum(1 << number for number in partial_bits(target, slots))
        found = np.stack(route.follow(list(source.pack(x, slots)), Clear(), partial)) * route.gain
        sums = partial_sums(target, slots).unpack(found)
        np.testing.assert_allclose(sums.mean(-1), linear.apply(torch.as_tensor(x)), atol=1e-9)
        stopped += np.ptp(sums, axis=-1).max() > 1e-6
    assert stopped > 50


@pytest.mark.parametrize(
    ("rows", "columns", "bits", "pairing"),
    [
        (8, 64, "a1:0 b5:0", "groups"),
        (12, 64, "a1:0 b5:0", "groups"),
        (2, 128, "a0 b6:0", Partner(0, 1)),
        (4, 256, "b5:0 a1:0", Partner(1, 0)),
        (4, 320, "b5:0 a1:0", Partner(1, 0)),
    ],
)
def test_imaginary_parts_save_products_and_rotations(rows, columns, bits, pairing):
    linear, layout = dense(columns, columns, rows), Layout.parse(f"{rows}x{columns}[{bits}]", (rows, columns))
    route, paired = check_route(Router(Keys(256)), linear, layout, layout)
    real, plain = check_route(Router(Keys(256, conjugates=False)), linear, layout, layout)
    assert (route.pairing, real.pairing) == (pairing, None)
    assert paired.products <= (0.67 if rows * columns % 512 else 0.51) * plain.products
    assert paired.rotations < plain.rotations


@pytest.mark.parametrize("seed", range(4))
def test_a_convolution_slides_where_unused_slots_pad_it(seed):
    rng, slid = np.random.default_rng(seed), 0
    for _ in range(25):
        kernel, stride, dilation, batch = (int(rng.choice(each)) for each in ([1, 2, 3, 3, 5], *[[1, 1, 2]] * 3))
        size, slots = int(rng.choice([13, 14, 15, 16, 27, 30])), int(rng.choice([128, 512, 4096]))
        padding = int(rng.integers(kernel))
        linear = convolution(
            int(rng.integers(1, 5)), int(rng.integers(2, 7)), size, kernel, stride, padding, dilation, batch=batch
        )
        for target in list(sliding_layouts(linear, slots))[:2]:
            for source in list(layouts_before(linear, target, slots))[:2]:
                route = check_route(Router(Keys(slots)), linear, source, target)[0]
                if route.reduction.sliding.bits:
                    slid += 1
                    assert route.matrices[0].matrix.period < target.period
    assert slid > 10
