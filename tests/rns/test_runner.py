import numpy as np
import pytest
import sympy
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ringloom.rns import Residues, Runner, is_prime, primes_below, primes_near
from tests.rns import integers as z
from tests.rns.rotation import rotate, rotation_arguments

RING = z.ring_of(5, 50, 45, 30)


def subtract(ev, a, b):
    return tuple(map(ev.subtract, a, b))


@pytest.mark.parametrize(("left", "right"), [((3,), ()), ((2, 1), (3,)), ((2, 3), (1,)), ((0,), ())])
def test_views_and_batches_broadcast(left, right):
    a, b = (z.random_residues(RING, range(3), 2, seed, batch) for seed, batch in enumerate((left, right)))
    a, b = (Residues(x.data[..., 1:, :], range(1, 3)) for x in (a, b))
    expected = (z.exact(a) - z.exact(b)) % z.moduli_of(RING, range(1, 3))
    assert np.array_equal(z.exact(Runner(RING).run(subtract, a, b)), expected)


@pytest.mark.parametrize(
    "bad",
    [
        Residues(torch.zeros(1, 2, 32, dtype=torch.int64), range(3)),
        Residues(torch.zeros(1, 3, 31, dtype=torch.int64), range(3)),
        Residues(torch.zeros(1, 3, 32, dtype=torch.int32), range(3)),
        Residues(torch.zeros(1, 3, 32, dtype=torch.int64), range(1, 4)),
    ],
)
def test_no_kernel_sees_a_tensor_of_the_wrong_form(bad):
    with pytest.raises(ValueError, match="Residues"):
        Runner(RING).run(subtract, bad, bad)


def test_a_key_switch_transforms_each_limb_once():
    ring = z.ring_of(5, *[40] * 8)
    plan = Runner(ring).plan(rotate, *rotation_arguments(ring, 2))
    # Six limbs out, three digits onto six other limbs each, then two limbs out and six back for both halves.
    assert plan.work.transforms == 6 + 3 * 6 + 2 * (2 + 6)


def rotate_often(ev, times, x, *rest):
    for _ in range(times):
        x = rotate(ev, x, *rest)
    return x


def test_temporaries_reuse_the_arena():
    ring = z.ring_of(8, *[40] * 8)
    runner, (x, *rest) = Runner(ring), rotation_arguments(ring, 2)
    short, long = (runner.plan(rotate_often, times, x, *rest).arena.width for times in (3, 30))
    assert long < 1.5 * short
    expected = x
    for _ in range(30):
        expected = runner.run(rotate, expected, *rest)
    assert torch.equal(runner.run(rotate_often, 30, x, *rest).data, expected.data)


def test_a_uniform_limb_follows_its_stated_procedure():
    ring, seed = z.ring_of(16, 30, 50), bytes(range(32))
    q = next(primes_below(int(2**49.9), 16))
    ring = type(ring)(16, (*ring.moduli, q))
    stream = Cipher(algorithms.AES(seed), modes.CTR(q.to_bytes(8) + bytes(8))).encryptor()
    words = np.frombuffer(stream.update(bytes(16 * ring.n)), "<u8").tolist()
    spare, limit = iter(words[ring.n :]), 2**64 // q * q
    expected = [(word if word < limit else next(spare)) % q for word in words[: ring.n]]
    assert max(words[: ring.n]) >= limit
    for basis in (range(3), range(2, 3)):
        assert Runner(ring).uniform(seed, basis).data[0, -1].tolist() == expected


def test_primes():
    strong_pseudoprimes = [2047, 3215031751, 341550071728321]
    for n in [*range(200), *strong_pseudoprimes, *range(2**50 - 300, 2**50)]:
        assert is_prime(n) == sympy.isprime(n)
    every = [q for q in range(1, 1 << 17, 64) if sympy.isprime(q)]
    assert list(primes_below(every[50], 5, {every[3]})) == every[49:3:-1] + every[2::-1]
    near = primes_near(30000.5, 5)
    assert [next(near) for _ in range(40)] == sorted(every, key=lambda q: abs(q - 30000.5))[:40]
