from dataclasses import replace

import numpy as np
import pytest
import torch

from ringloom.client.validity import partial_bits, partial_sums
from ringloom.compile.packing.candidates import layouts_after, layouts_before, plain_layouts
from ringloom.compile.packing.gathers import useful_gather
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.steps import Keys
from tests.compile.packing.maps import Clear, check_route, random_layout, random_map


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
