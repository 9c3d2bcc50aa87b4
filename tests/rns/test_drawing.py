"""Uniform polynomials that kernels draw are those that the saved seeds stand for."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ringloom.kernels import aes
from ringloom.kernels.cpu import drawing, linker, runtime
from ringloom.kernels.cpu.targets import current_target
from ringloom.rns import Automorphism, Ring, Runner, primes_below, runner, sampling
from tests.rns import integers as z

SEEDS = [bytes(range(32)), bytes(32)]
# 2^64 leaves nearly a whole prime over, so that about one word in 2^14 is replaced.
WASTEFUL = next(q for q in primes_below(1 << 50, 16) if (1 << 64) % q > 0.9 * q)
RING = Ring(16, (WASTEFUL, *z.ring_of(16, 45, 28).moduli))


def as_specified(seed, q, n):
    """The procedure of the file format, word by word. Also gives the number of words that were replaced."""
    stream = Cipher(algorithms.AES(seed), modes.CTR((q << 64).to_bytes(16))).encryptor()
    words, limit, replaced = np.frombuffer(stream.update(bytes(8 * n)), "<u8").tolist(), (1 << 64) // q * q, 0
    while late := [at for at, word in enumerate(words) if word >= limit]:
        for at in late:
            words[at], replaced = int.from_bytes(stream.update(bytes(8)), "little"), replaced + 1
    return [word % q for word in words], replaced


def uses(ev, uniform, x, by):
    return ev.add(ev.multiply(x[0], uniform[0]), uniform[1]), uniform[0], ev.automorphism(uniform[1], by)


def check(device, ring):
    if not device.drawing_lanes(ring.log_n):
        pytest.skip("This target draws with the library.")
    basis = range(len(ring.moduli))
    limbs, replaced = zip(*(as_specified(seed, q, ring.n) for seed in SEEDS for q in ring.moduli), strict=True)
    a, b = np.array(limbs, object).reshape(2, len(basis), ring.n)
    own, x = Runner(ring, device), z.random_residues(ring, basis, 1, 0)
    found = z.exact(own.run(uses, own.seeded(SEEDS, basis), x, Automorphism(2 * ring.n - 1)))
    assert (found == np.stack([(z.exact(x)[0] * a + b) % z.moduli_of(ring, basis), a, b[:, ::-1]])).all()
    return sum(replaced)


def test_drawn_limbs_are_those_of_the_file_format(device):
    assert check(device, RING) >= 3


def test_the_smallest_ring_that_draws(device):
    assert not device.drawing_lanes(4)
    check(device, z.ring_of(5, 50, 30))


def test_a_processor_whose_aes_takes_one_block(monkeypatch):
    if not drawing.aes_lanes(current_target()):
        pytest.skip("This target draws with the library.")
    monkeypatch.setattr(drawing, "aes_lanes", lambda target: 2)
    monkeypatch.setattr(linker, "_step_function", linker._step_function.__wrapped__)
    monkeypatch.setattr(runner, "_compiled", runner._compiled.__wrapped__)
    check(runtime.open_device("cpu"), z.ring_of(8, 50, 30))


def test_more_patches_than_the_usual_width_holds(monkeypatch):
    own, patches = Runner(z.ring_of(8, 40)), np.stack([np.arange(0, 256, 2), np.arange(128)], 1)
    if not own.kernels.drawing_lanes(8):
        pytest.skip("This target draws with the library.")
    expected = own.uniform_rows(SEEDS[:1], range(1)).numpy()
    expected[..., ::2] = np.arange(128)
    monkeypatch.setattr(sampling, "replacements", lambda *_: patches)
    assert (own.run(lambda ev, x: x, own.seeded(SEEDS[:1], range(1))).data.numpy() == expected).all()


def test_round_keys_are_those_of_the_standard():
    """FIPS 197, appendix A.3."""
    key = bytes.fromhex("603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4")
    assert aes.round_keys(key).tobytes()[-16:].hex() == "fe4890d1e6188d0b046df344706c631e"
