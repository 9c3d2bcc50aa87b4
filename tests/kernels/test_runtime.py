import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ringloom.ckks.operations import Products, inner_sums
from ringloom.kernels.cpu import memory, tiling
from ringloom.rns import Residues, Ring, Runner
from ringloom.support.errors import DeviceError
from tests.rns import integers as z
from tests.rns.rotation import rotate, rotation_arguments

RING = z.ring_of(13, *[50] * 4, *[40] * 7)


@pytest.mark.parametrize("batch", [(), (1,), (5,), (2, 2)])
def test_threads_and_batches_change_no_bit(batch, request):
    runner = Runner(RING)
    x, *rest = rotation_arguments(RING, 4, batch)
    entries = x.data.reshape(-1, *x.data.shape[-3:])
    expected = torch.stack([runner.run(rotate, Residues(data, x.basis), *rest).data for data in entries])
    request.getfixturevalue("two_threads")
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(lambda _: runner.run(rotate, x, *rest), range(9)):
            assert torch.equal(result.data, expected.reshape(x.data.shape))


def test_rows_that_share_a_task_change_no_bit(monkeypatch):
    arguments = rotation_arguments(RING, 4)
    expected = Runner(RING).run(rotate, *arguments)
    monkeypatch.setattr(tiling, "_CACHE_WORDS", 0)
    runner = Runner(Ring(RING.log_n, (*RING.moduli, z.ring_of(13, 30).moduli[0])))  # a new ring is linked anew
    launches = runner.plan(rotate, *arguments).launches
    assert any(len(group) > 1 for launch in launches for group in tiling.row_spans(launch, RING.n, 4))
    assert torch.equal(runner.run(rotate, *arguments).data, expected.data)


def test_warm_calls_map_no_memory():
    runner, arguments = Runner(RING), rotation_arguments(RING, 4)
    runner.run(rotate, *arguments)
    mapped = memory.pool.bytes_mapped
    for _ in range(5):
        runner.run(rotate, *arguments)
    assert memory.pool.bytes_mapped == mapped


def test_a_view_keeps_its_block_out_of_the_pool():
    view = memory.empty((4, 1 << 15)).fill_(7)[2]
    for other in [memory.empty((4, 1 << 15)) for _ in range(4)]:
        other.fill_(0)
    assert (view == 7).all()


def test_running_out_of_memory_is_named():
    with pytest.raises(DeviceError, match="Out of memory"):
        memory.empty((1 << 58,))


def test_idle_neighbours_serve_a_larger_buffer():
    pool = memory.Pool()
    blocks = [pool.take(2 << 20) for _ in range(3)]
    for index in (0, 2, 1):
        pool.give(blocks[index])
    assert pool.take(7 << 20).address == blocks[0].address


@pytest.mark.parametrize("limit", [1 << 20, 1 << 40])
def test_no_buffer_loses_its_contents_to_another_or_to_the_system(monkeypatch, limit):
    monkeypatch.setattr(memory, "IDLE_LIMIT", limit)
    monkeypatch.setattr(memory, "pool", memory.Pool())
    draw, held = random.Random(0), {}
    for number in range(1, 1500):
        held[number] = memory.empty((draw.randrange(1 << 13, 1 << 17),)).fill_(number)
        if len(held) > 30:
            chosen = draw.choice(list(held))
            assert (held.pop(chosen) == chosen).all()
    # The buffers took 860 MB in all, and 30 MB at most at a time.
    assert (memory.pool.bytes_mapped < 64e6) == (limit > 1 << 30)


@pytest.mark.parametrize(
    ("width", "mirrored"), [(1, False), (4, False), (512, False), (1 << 13, False), (512, True), (1 << 12, True)]
)
def test_sums_that_share_their_factors_agree_with_integers(width, mirrored):
    """Seven sums, of which one lacks a term, make gangs of every size. Each is too long for one step."""
    ring, draw = Ring(13, RING.moduli[:2]), np.random.default_rng(0)
    runner, basis, moduli = Runner(ring), range(2), np.array(ring.moduli)[:, None]
    babies, weights = draw.integers(moduli, size=(20, 1, 2, ring.n)), draw.integers(moduli, size=(140, 2, width))
    products = Products(tuple(tuple((i, 20 * j + i) for i in range(20 - (j == 2))) for j in range(7)))
    operands = [Residues(torch.from_numpy(x), basis) for x in babies]
    block = runner.compact(Residues(torch.from_numpy(weights), basis), mirrored)
    sums = runner.run(inner_sums, operands, [block], products, [()] * 7, basis)
    if mirrored:
        weights, width = np.concatenate([weights, weights[..., ::-1]], -1), 2 * width
    places = np.arange(0, ring.n, 37)
    x, w = babies[:, 0][..., places].astype(object), weights[..., places * width // ring.n].astype(object)
    for found, pairs in zip(sums, products.sums, strict=True):
        assert (found.data[0].numpy()[:, places] == sum(x[i] * w[j] for i, j in pairs) % moduli).all()


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_gang_writes_nothing_beyond_its_results(count, monkeypatch):
    """So many shared factors make the tile depend on the gang, which has a size of three on some targets."""
    margins = []

    def with_margin(shape):
        words = torch.full((2, *shape), -1)
        margins.append(words[1])
        return words[0]

    ring, draw = Ring(13, RING.moduli[:1]), np.random.default_rng(0)
    runner, basis = Runner(ring), range(1)
    babies, weights = (draw.integers(ring.moduli[0], size=(each, 1, ring.n)) for each in (40, 40 * count))
    products = Products(tuple(tuple((i, 40 * j + i) for i in range(40)) for j in range(count)))
    operands = [Residues(torch.from_numpy(x[None]), basis) for x in babies]
    block = runner.compact(Residues(torch.from_numpy(weights), basis))
    monkeypatch.setattr(memory, "empty", with_margin)
    sums = runner.run(inner_sums, operands, [block], products, [()] * count, basis)
    expected = (babies.astype(object) * weights.reshape(count, *babies.shape)).sum(1) % ring.moduli[0]
    assert all((found.data[0].numpy() == each).all() for found, each in zip(sums, expected, strict=True))
    assert len(margins) >= count and all((margin == -1).all() for margin in margins)
