"""Kernels that run out of order, against Python's integers."""

import pickle
import random
import time
import weakref

import numpy as np
import pytest
import torch

from ringloom.kernels.cpu import memory
from ringloom.rns import Runner, queueing
from ringloom.support import threads
from ringloom.support.errors import DeviceError
from tests.rns import integers as z

RING, BASIS = z.ring_of(14, 50, 45, 30), range(3)
NBYTES = 8 * len(BASIS) * RING.n


def mixed(ev, a, b):
    """a·b + a, by way of transforms that make it long enough for threads to overlap."""
    (x,), (y,) = a, b
    for _ in range(2):
        x = ev.keep(ev.inverse_ntt(ev.keep(ev.ntt(x))))
    return (ev.add(ev.multiply(x, y), x),)


@pytest.fixture(params=[2, 5])
def runner(request):
    torch.set_num_threads(request.param)
    yield Runner(RING)
    torch.set_num_threads(1)


@pytest.mark.parametrize("nbytes", [0, 6 * NBYTES, 1 << 30])
def test_a_random_graph_gives_what_it_gives_in_order(runner, nbytes):
    draw, moduli = random.Random(nbytes), z.moduli_of(RING, BASIS)
    values = [z.random_residues(RING, BASIS, 1, seed) for seed in range(4)]
    expected = [z.exact(x)[..., ::1024] for x in values]
    with queueing.queueing(nbytes):
        for _ in range(300):
            a, b = (-draw.randint(1, min(len(values), 12)) for _ in range(2))
            values.append(runner.run(mixed, values[a], values[b]))
            expected.append((expected[a] * expected[b] + expected[a]) % moduli)
            if draw.random() < 0.02:
                assert np.array_equal(values[-1].data[..., ::1024], expected[-1])
    assert all(np.array_equal(x.data[..., ::1024], y) for x, y in zip(values, expected, strict=True))
    assert torch.equal(pickle.loads(pickle.dumps(values[-1])).data, values[-1].data)
    assert threads.allowed() == torch.get_num_threads()


def test_results_that_run_out_of_turn_stay_within_the_bytes(runner, monkeypatch):
    """Every second call is ready at once, and its result lives until the chain of the others has come to it."""
    start, most, empty = z.random_residues(RING, BASIS, 1, 0), [0], memory.empty
    runner.run(mixed, start, start)
    live = []

    def counted(shape):
        live.append(1)
        result = empty(shape)
        weakref.finalize(result, live.pop)
        most[0] = max(most[0], len(live))
        return result

    monkeypatch.setattr(memory, "empty", counted)
    with queueing.queueing(8 * NBYTES):
        x = start
        for _ in range(100):
            x = runner.run(mixed, runner.run(mixed, x, x), runner.run(mixed, start, start))
    assert 3 <= most[0] <= 4 + 4 + torch.get_num_threads()


def test_another_thread_takes_calls_while_the_caller_is_elsewhere(runner):
    x = z.random_residues(RING, BASIS, 1, 0)
    with queueing.queueing(1 << 30):
        y = runner.run(mixed, runner.run(mixed, x, x), x)
        deadline = time.monotonic() + 60
        while y.call is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        assert y.call is None


def test_a_lack_of_memory_reaches_the_caller_and_leaves_nothing_behind(runner, monkeypatch):
    x, empty, left = z.random_residues(RING, BASIS, 1, 0), memory.empty, iter(range(20))
    expected = runner.run(mixed, x, x).data

    def scarce(shape):
        if next(left, None) is None:
            raise DeviceError("Out of memory")
        return empty(shape)

    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="Out of memory"):
        patch.setattr(memory, "empty", scarce)
        with queueing.queueing(1 << 30):
            ys = [runner.run(mixed, x, x) for _ in range(50)]
    with pytest.raises(DeviceError, match="stopped"):
        _ = ys[-1].data
    with queueing.queueing(1 << 30):
        assert torch.equal(runner.run(mixed, x, x).data, expected)
