"""The modulus chain written out, and what any chain has to satisfy, whoever chose it.

In a file, `config` holds the arguments of `CkksConfig`, with `"none"` for `security=None`, and `chain`. In version 1,
`chain` is a digest of the primes that the arguments derive. Later versions list them, and the reader derives nothing:

- `special_primes`: the primes of P.
- `levels`: an entry for each depth from the top, a bootstrap's included.
- `levels[i].primes`: the primes that a rescale from this depth drops. Those of the last level make q_0.
- `levels[i].scale`: the usual scale at this depth.
- `levels[i].specials`: how many special primes, counted from the last, a key switch at this depth uses.
- `digits`: the number of primes in each digit, from q_0 up.

Limbs are in this order: the special primes, then the primes of each level from the last level to the first. The reader
checks:

- Primes. Each is prime, is 1 modulo 2N, has 13 to 50 bits, and occurs once.
- Security. The product of all primes is within the table for the stated level. With bootstrapping, so is the modulus of
  the key under the sparse secret. A failure raises `SecurityError`. Making that key has a lower bound still.
- Levels. There are as many as the arguments imply. Each scale, and each level's width, is near what the arguments
  state: within 4 bits for a scale, and 4 bits a prime for a level, or 12 for a level as wide as the scale.
- Scales. From depth 0 on, each follows from the level above.
- Digits. They divide the primes of Q among them, and are no more than `digits` if that is given.
- Special primes. A deeper level uses no more than a shallower one. Their product is at least about half the widest
  digit, or eight times it with bootstrapping.

Two configurations are equal when both their arguments and their chains are. One whose chain differs from what its
arguments derive prints as `CkksConfig(...) with its own primes`. To make keys for it, pass on the loaded object's
`.config`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

from ringloom.ckks.parameters.security import modulus_limit
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.rns.ring import is_prime
from ringloom.support.errors import InputError, SecurityError

if TYPE_CHECKING:
    from ringloom.ckks.parameters.config import CkksConfig

MAX_PRIMES = 2048
MIN_PRIME_BITS = 13
# How far a prime or a scale may lie from its stated width. A large ring has few small primes to choose from.
_WIDTH_LEEWAY_BITS = 4
# The least log2(P / digit), without and with a bootstrap. The error of a key switch grows with digit / P.
_LEAST_MARGIN_BITS = {False: -1.01, True: 2.99}
# A few roundings of float64.
_SCALE_TOLERANCE = 1e-15


class Level(NamedTuple):
    """One depth: the primes that a rescale from it drops, its usual scale, and the special primes of its key switch.

    `specials` counts those from the last. The last level cannot be rescaled, and its primes make q_0.
    """

    primes: tuple[int, ...]
    scale: float
    specials: int


@dataclass(frozen=True)
class Chain:
    """`levels` has an entry for each depth, from the top. `digits` has the number of primes in each, from q_0 up."""

    special_primes: tuple[int, ...]
    levels: tuple[Level, ...]
    digits: tuple[int, ...]

    @cached_property
    def moduli(self) -> tuple[int, ...]:
        """The special primes, then those of Q from q_0 up."""
        return self.special_primes + tuple(q for level in reversed(self.levels) for q in level.primes)

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """The product of each level's primes."""
        return tuple(math.prod(level.primes) for level in self.levels)

    @cached_property
    def bases(self) -> tuple[range, ...]:
        """For each level, the positions of Q's primes in `moduli`."""
        start = len(self.special_primes)
        stops = accumulate((len(level.primes) for level in reversed(self.levels)), initial=start)
        return tuple(range(start, stop) for stop in stops)[:0:-1]

    def digits_within(self, basis: range) -> tuple[range, ...]:
        edges = pairwise(accumulate(self.digits, initial=basis.start))
        return tuple(range(start, min(stop, basis.stop)) for start, stop in edges if start < basis.stop)

    def bits(self, positions: range) -> float:
        return sum(map(math.log2, self.moduli[positions.start : positions.stop]))

    def widest_digit(self, basis: range) -> float:
        """In bits."""
        return max(map(self.bits, self.digits_within(basis)))


def check_security(chain: Chain, config: "CkksConfig") -> None:
    """Holds Q·P to the security table, and likewise the modulus of the one key under a bootstrap's sparse secret."""
    limit = modulus_limit(config.log_n, config.security)
    bits = math.prod(chain.moduli).bit_length()
    if bits > limit:
        raise SecurityError(
            f"{config} has primes of {bits} bits in all, but {config.security}-bit security allows {limit}. "
            "Do not use these parameters: ask their source for ones with a larger log_n or less depth."
        )
    if config.bootstrap_levels:
        limit = modulus_limit(config.log_n, config.security, sparse=True)
        last = chain.levels[-1]
        if math.prod(last.primes + chain.special_primes[-last.specials :]).bit_length() > limit:
            raise SecurityError(f"{config} would expose its sparse secret over {limit} bits. Use a larger log_n.")


def check_chain(chain: Chain, config: "CkksConfig") -> None:
    """Raises unless the kernels can run `chain`, and it has the security and the widths that `config` states."""
    _check_primes(chain, config.n)
    _check_counts(chain, config)
    check_security(chain, config)
    _check_widths(chain, config)
    for depth, level, basis in zip(config.depths, chain.levels, chain.bases, strict=True):
        margin = chain.bits(range(basis.start - level.specials, basis.start)) - chain.widest_digit(basis)
        if margin < _LEAST_MARGIN_BITS[config.bootstrap_levels is not None]:
            raise InputError(f"The special primes at depth {depth} are too small for the widest digit.")


def _check_primes(chain: Chain, n: int) -> None:
    if len(chain.moduli) > MAX_PRIMES:
        raise InputError(f"A chain has at most {MAX_PRIMES} primes, not {len(chain.moduli)}.")
    for q in chain.moduli:
        if q < 0 or not MIN_PRIME_BITS <= q.bit_length() <= MAX_PRIME_BITS:
            raise InputError(f"A prime must have {MIN_PRIME_BITS} to {MAX_PRIME_BITS} bits, and {q} does not.")
        if q % (2 * n) != 1:
            raise InputError(f"The transform needs primes that are 1 modulo 2N = {2 * n}, and {q} is not.")
        if not is_prime(q):
            raise InputError(f"{q} is not a prime.")
    if len(set(chain.moduli)) < len(chain.moduli):
        raise InputError("The primes must be distinct.")


def _check_counts(chain: Chain, config: "CkksConfig") -> None:
    if len(chain.levels) != len(config.depths) or not all(level.primes for level in chain.levels):
        raise InputError(f"{config} needs {len(config.depths)} levels, each with a prime at least.")
    if min(chain.digits, default=0) < 1 or sum(chain.digits) != len(chain.bases[0]):
        raise InputError(f"The digits must divide the {len(chain.bases[0])} primes of Q among them.")
    if config.digits is not None and len(chain.digits) > config.digits:
        raise InputError(f"{config} cannot have {len(chain.digits)} digits.")
    # A key made for one depth has to serve all deeper ones.
    counts = (len(chain.special_primes), *(level.specials for level in chain.levels), 1)
    if any(above < below for above, below in pairwise(counts)):
        raise InputError("Each level must use from one to all of the special primes, and no more than the one above.")


def _check_widths(chain: Chain, config: "CkksConfig") -> None:
    """Where a level is as wide as the scale, scale' = scale² / group. Any other level leaves the scale as it is."""
    for depth, level, bits in zip(config.depths, chain.levels, config.widths, strict=True):
        scale_bits = bits if depth < 0 else config.scale_bits
        if not (level.scale > 0 and abs(math.log2(level.scale) - scale_bits) <= _WIDTH_LEEWAY_BITS):
            raise InputError(f"The scale at depth {depth} should be about 2^{scale_bits}, not {level.scale:g}.")
    for index, (depth, level, bits) in enumerate(zip(config.depths, chain.levels, config.widths, strict=True)):
        group = chain.groups[index]
        squares = 0 <= depth < config.max_depth and bits == config.scale_bits
        # A squaring level answers for the scales on both sides of it, one of them twice.
        if abs(math.log2(group) - bits) > _WIDTH_LEEWAY_BITS * (3 if squares else len(level.primes)):
            raise InputError(f"The primes at depth {depth} should have about {bits} bits, not {group.bit_length()}.")
        if 0 <= depth < config.depths[-1]:
            expected = level.scale * level.scale / group if squares else level.scale
            if not math.isclose(chain.levels[index + 1].scale, expected, rel_tol=_SCALE_TOLERANCE):
                raise InputError(f"The scale at depth {depth + 1} does not follow from the level above it.")
