"""Chooses the primes of Q, and with them the scale at each depth. Frozen: see `derivation`."""

import math
from itertools import islice

from ringloom.rns import primes_below, primes_near
from ringloom.support.errors import InputError

# The first release's kernels took primes of up to 50 bits, and were faster for those up to each of these widths.
WIDEST_PRIME_BITS = 50
PRIME_WIDTHS = (44, 47, WIDEST_PRIME_BITS)
# A scale needs primes on both sides of it, or it runs away. This leaves some hundreds between it and a width's end.
_HEADROOM = 2.0**32
# A prime that lies more than this many bits from the one wanted counts as none.
_FURTHEST_PRIME_BITS = 3


def group_size(bits: float) -> int:
    """The number of primes in a group of so many bits."""
    return math.ceil(bits / WIDEST_PRIME_BITS)


def nominal(bits: float) -> float:
    """2^bits, or just under it where half of the nearest primes would be of the next width."""
    size = group_size(bits)
    width = next(width for width in PRIME_WIDTHS if width * size >= bits)
    return min(2.0**bits, (2.0**width - _HEADROOM) ** size)


class PrimeSupply:
    """Hands out each prime once."""

    def __init__(self, log_n: int) -> None:
        self.log_n = log_n
        self.used: set[int] = set()

    def group(self, target: float, size: int) -> tuple[int, ...]:
        """`size` primes of about equal width whose product is as near to `target` as the last of them allows."""
        group: list[int] = []
        for left in range(size, 0, -1):
            wanted = (target / math.prod(group)) ** (1 / left)
            prime = next((q for q in primes_near(wanted, self.log_n, self.used) if not q >> WIDEST_PRIME_BITS), None)
            if prime is None or abs(math.log2(prime / wanted)) > _FURTHEST_PRIME_BITS:
                raise InputError(
                    f"N = 2^{self.log_n} has too few usable primes of about {math.log2(wanted):.0f} bits. "
                    "Use a larger scale, fewer levels or a smaller ring."
                )
            self.used.add(prime)
            group.append(prime)
        return tuple(group)

    def group_below(self, bits: float, size: int) -> tuple[int, ...]:
        """A group just under 2^bits, so that a whole number of bits is also its width."""
        target = nominal(bits) ** (1 / size)
        group = tuple(islice(primes_below(int(target), self.log_n, self.used), size))
        if len(group) == size and min(group) > target / 2**_FURTHEST_PRIME_BITS:
            self.used.update(group)
            return group
        return self.group(nominal(bits), size)

    def levels(self, scale_bits: float, level_bits: tuple[float, ...]) -> tuple[list[tuple[int, ...]], list[float]]:
        """The group that each level drops, and the scale at each depth, the last included.

        Where a group is as wide as the scale, scale' = scale² / group, and the group is chosen to bring the scale back
        to its nominal value (Kim, Papadimitriou and Polyakov 2022). Any other group leaves the scale as it is.
        """
        groups, scales = [], [nominal(scale_bits)]
        for bits in level_bits:
            scale = scales[-1]
            squares = bits == scale_bits
            groups.append(self.group(scale * scale / scales[0] if squares else nominal(bits), group_size(bits)))
            scales.append(scale * scale / math.prod(groups[-1]) if squares else scale)
        return groups, scales
