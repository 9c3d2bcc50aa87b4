"""What a `Uniform` limb is drawn from: the round keys of AES-256 (FIPS 197), and the words that differ from its stream.

The table lookups here depend on the key, which is a published seed and never a secret.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ringloom.kernels.tables import Words
from ringloom.support.bits import ceil_log2

ROUNDS = 14
# The words of a source: the round keys, the high half of the counter, the number of patches, and those as pairs of a
# position and a residue.
STREAM, PATCH_COUNT, PATCHES = range(2 * (ROUNDS + 1), 2 * (ROUNDS + 1) + 3)
# Sources of one width share a plan, and hardly any limb has more patches than fit in this one.
_LEAST_WIDTH = 128


@cache
def _substitution() -> bytes:
    """The S-box: the inverse in GF(2^8), which 3 generates, and then an affine map."""
    powers = [1]
    for _ in range(254):
        powers.append(powers[-1] ^ powers[-1] << 1 ^ 0x11B * (powers[-1] >> 7))
    inverses = [0, *(powers[-powers.index(x)] for x in range(1, 256))]
    spread = (x ^ x << 1 ^ x << 2 ^ x << 3 ^ x << 4 for x in inverses)
    return bytes((x ^ x >> 8 ^ 0x63) & 0xFF for x in spread)


def round_keys(key: bytes) -> Words:
    """Two words for each round, and two before the first."""
    schedule = bytearray(key)
    while (length := len(schedule)) < 8 * STREAM:
        word = schedule[-4:]
        if length % 32 == 0:
            word = (word[1:] + word[:1]).translate(_substitution())
            word[0] ^= 1 << (length // 32 - 1)
        elif length % 32 == 16:
            word = word.translate(_substitution())
        schedule += bytes(a ^ b for a, b in zip(word, schedule[-32:-28], strict=True))
    return np.frombuffer(schedule, "<i8")


def sources(keys: Sequence[bytes], primes: Sequence[int], patches: Sequence[Words]) -> Words:
    """[keys, primes, width], from the [count, 2] patches of each key and prime in that order."""
    width = max(1 << ceil_log2(PATCHES + max(each.size for each in patches)), _LEAST_WIDTH)
    table = np.full((len(keys), len(primes), width), -1, np.int64)
    table[..., :STREAM], table[..., STREAM] = np.stack([round_keys(key) for key in keys])[:, None], primes
    for source, each in zip(table.reshape(-1, width), patches, strict=True):
        source[PATCH_COUNT], source[PATCHES : PATCHES + each.size] = len(each), each.ravel()
    return table
