"""The GPU's kernels against Python integers, through the checks of the CPU's, and against the CPU bit for bit."""

import numpy as np
import pytest
import torch

from ringloom.kernels.gpu import runtime
from ringloom.rns import Automorphism, Residues, Runner
from tests.rns import integers as z
from tests.rns import test_operations as checks
from tests.rns.rotation import rotate, rotation_arguments


def moved(x, device):
    if isinstance(x, list | tuple):
        return type(x)(moved(item, device) for item in x)
    return Residues(x.data.to(device.torch_device), x.basis) if isinstance(x, Residues) else x


def assert_matches_cpu(device, ring, function, *arguments):
    expected = Runner(ring).run(function, *arguments)
    actual = Runner(ring, device).run(function, *moved(arguments, device))
    pairs = zip(actual, expected, strict=True) if isinstance(expected, list) else [(actual, expected)]
    assert all(torch.equal(a.data.cpu(), b.data) for a, b in pairs)


class TestAgainstIntegers:
    @pytest.fixture(autouse=True)
    def inputs_on_the_device(self, device, monkeypatch):
        for make in (z.random_residues, z.as_residues):
            monkeypatch.setattr(z, make.__name__, lambda *a, make=make, **k: moved(make(*a, **k), device))

    test_arithmetic = staticmethod(checks.test_arithmetic)
    test_sums_of_products_do_not_overflow = staticmethod(checks.test_sums_of_products_do_not_overflow)
    test_every_automorphism = staticmethod(checks.test_every_automorphism)
    test_basis_conversion = staticmethod(checks.test_basis_conversion)
    test_integers_go_in_and_come_out = staticmethod(checks.test_integers_go_in_and_come_out)
    test_narrow_polynomials = staticmethod(checks.test_a_polynomial_in_a_power_of_x_is_stored_narrow)
    test_half_a_transform = staticmethod(checks.test_half_a_transform_is_the_first_half_of_the_words)
    test_compact_polynomials = staticmethod(checks.test_compact_polynomials_read_as_whole_ones)

    @pytest.mark.parametrize("log_n", [4, 7, 11, pytest.param(17, marks=pytest.mark.slow)])
    def test_transforms(self, device, log_n):
        checks.test_transforms(device, log_n)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(device, seed):
    ring = z.ring_of(5, 50, 44, 47, 30)
    inputs = [z.random_residues(ring, range(4), seed=k) for k in range(2)] + [Runner(ring).constant(-7, range(4))]
    assert_matches_cpu(device, ring, checks.whole, inputs, checks.random_program(seed))


def signed_sums(ev, x):
    a, b, c, d = ev.ntt(x[0]), ev.inverse_ntt(x[1]), ev.ntt(x[1]), x[0]
    return (
        ev.subtract(ev.multiply(a, c), ev.multiply(c, c)),
        ev.negate(ev.add(ev.multiply(a, a), ev.multiply(b, d))),
        ev.subtract(ev.negate(a), c),
        ev.subtract(d, ev.multiply_integer(a, 3**40)),
    )


def test_signed_sums_of_unreduced_transforms(device):
    ring = z.ring_of(8, 50, 14, 33)
    assert_matches_cpu(device, ring, signed_sums, z.random_residues(ring, range(3), 2))


def both_transforms(ev, x):
    return ev.ntt(x[0]), ev.inverse_ntt(x[0])


@pytest.mark.parametrize(
    "log_n", [4, 11, 13, *(pytest.param(log_n, marks=pytest.mark.slow) for log_n in (12, 14, 15, 16, 17))]
)
def test_transforms_in_the_tiles_of_a_gpu(tiled_device, log_n):
    ring = z.ring_of(log_n, 50)
    assert_matches_cpu(tiled_device, ring, both_transforms, z.random_residues(ring, range(1)))


def test_a_key_switch_in_the_tiles_of_a_gpu(tiled_device):
    ring = z.ring_of(12, 50, 50, 44, 40)
    assert_matches_cpu(tiled_device, ring, rotate, *rotation_arguments(ring, 2))


def test_quotients_round_as_on_the_cpu(device):
    """Values within a few units of ±Q/2 leave the rounding to the last bit of the float64 sum."""
    ring, narrow = checks.RING, range(1, 6)
    half = ring.product(narrow) // 2
    x = z.as_residues(ring, narrow, [half - (k << 7 * k) for k in range(ring.n)])
    assert_matches_cpu(device, ring, checks.extend, x, checks.ALL, True)


def test_a_batch_runs_in_pieces_and_a_replay_follows_its_arguments(device, monkeypatch):
    ring = z.ring_of(4, 49, 48, 41, 42, 43)
    x, _, halves, digits = rotation_arguments(ring, 2, batch=(5,))
    monkeypatch.setattr(runtime, "_PIECE_WORDS", 1)
    one = device.link(lambda: Runner(ring).plan(rotate, x, Automorphism(3), halves, digits)).tables
    monkeypatch.setattr(runtime, "_PIECE_WORDS", 2 * (one.workspace_words + len(one.offsets)))
    for galois in (3, 5, 31):
        strided = Residues(z.random_residues(ring, x.basis, 2, galois, batch=(10,)).data[::2], x.basis)
        assert_matches_cpu(device, ring, rotate, strided, Automorphism(galois), halves, digits)


def test_seeds_expand_as_on_the_cpu(device):
    ring, seed = checks.RING, bytes(range(32))
    expected = Runner(ring).uniform(seed, checks.ALL)
    assert np.array_equal(z.exact(Runner(ring, device).uniform(seed, checks.ALL)), z.exact(expected))
