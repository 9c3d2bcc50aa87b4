"""The ring Z[X]/(X^N + 1) modulo a list of primes, and the search for primes that suit its transform."""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from ringloom.kernels.language import MAX_PRIME_BITS, MIN_LOG_N
from ringloom.support.bits import floor_log2, lowest_bit

# Miller-Rabin with these bases makes no mistake below 3.8·10^18 (Jiang and Deng 2014).
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23)


@dataclass(frozen=True)
class Ring:
    """N = 2^log_n, and distinct primes that are 1 modulo 2N: the special ones first, then q_0, q_1, ..."""

    log_n: int
    moduli: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.log_n < MIN_LOG_N or len(set(self.moduli)) < len(self.moduli):
            raise ValueError(f"A ring needs log_n of at least {MIN_LOG_N}, and distinct moduli.")
        if any(q >> MAX_PRIME_BITS or q % (2 * self.n) != 1 for q in self.moduli):
            raise ValueError(f"Moduli must be below 2^{MAX_PRIME_BITS}, and 1 modulo {2 * self.n}.")

    @property
    def n(self) -> int:
        return 1 << self.log_n

    def product(self, basis: Iterable[int]) -> int:
        return math.prod(self.moduli[row] for row in basis)

    def packed_rows(self, basis: range) -> list[int]:
        """Those on which `Compact` polynomials have two residues in a word: none, unless it saves a sixth or more.

        Each run of such rows is a kernel of its own to plan.
        """
        rows = [row for row in basis if self.moduli[row] < 1 << 32]
        return rows if 3 * len(rows) >= len(basis) else []


@dataclass(frozen=True)
class Automorphism:
    """X → X^galois, for an odd `galois`."""

    galois: int


@lru_cache(maxsize=1 << 17)
def is_prime(n: int) -> bool:
    """Exact for n below 2^61. Importing a library for this would take longer than the search for a ring's primes."""
    if n < 2 or any(n % p == 0 for p in _WITNESSES):
        return n in _WITNESSES
    twos = floor_log2(lowest_bit(n - 1))
    powers = (pow(base, (n - 1) >> twos, n) for base in _WITNESSES)
    return all(x == 1 or any(pow(x, 1 << k, n) == n - 1 for k in range(twos)) for x in powers)


def primes_below(limit: int, log_n: int, exclude: Collection[int] = ()) -> Iterator[int]:
    """The usable primes below `limit`, largest first."""
    step = 2 << log_n
    first = (min(limit, 1 << MAX_PRIME_BITS) - 2) // step * step + 1
    return (q for q in range(first, 1, -step) if q not in exclude and is_prime(q))


def primes_near(target: float, log_n: int, exclude: Collection[int] = ()) -> Iterator[int]:
    """The usable primes, nearest to `target` first."""
    step, pivot = 2 << log_n, int(target)
    candidates = range(pivot + (1 - pivot) % step, 1 << MAX_PRIME_BITS, step)
    above = (q for q in candidates if q not in exclude and is_prime(q))
    return heapq.merge(primes_below(pivot, log_n, exclude), above, key=lambda q: abs(q - target))
