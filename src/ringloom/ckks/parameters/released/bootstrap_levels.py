"""The levels that a bootstrap spends, and the widths of their primes for a given precision.

The widths and the number of levels are frozen: see `derivation`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ringloom.ckks.parameters.released.primes import WIDEST_PRIME_BITS, group_size

# The modular reduction is a cosine of this degree, and then some double-angle steps.
COSINE_DEGREE = 30
# Raising the modulus adds a multiple of q_0: a rounded sum of 33 values within ±1/2, for a secret of weight 32.
OVERFLOW_BOUND = 16
# The levels of each of a bootstrap's two Fourier transforms.
_STAGES = 3
# Room in the first stage's prime for a bound of up to 2^12, and in the others' for 2^6 more each.
_BOUND_BITS = (12, 6)


@dataclass(frozen=True)
class BootstrapLevels:
    """From q_0 up: q_0, slots-to-coefficients, the user's levels, the modular reduction, coefficients-to-slots.

    The error is the sum of two parts, each held to 2^-(precision_bits + 1): the sine's departure from a line, which
    falls with the message's share of q_0, and the noise of the reduction, which rises as that share falls.
    """

    log_n: int
    precision_bits: int
    scale_bits: int

    @property
    def ratio_bits(self) -> float:
        """log2(q_0 / message): the sine's relative error, (2π·2^-ratio)² / 6, is then 2^-(precision + 1)."""
        return (self.precision_bits + 1 + math.log2(4 * math.pi**2 / 6)) / 2

    @property
    def first_bits(self) -> int:
        """The width of q_0. The message under it clears a coefficient's rounding, about √N / 4, by the precision."""
        return max(math.ceil(self.ratio_bits + self.precision_bits + self.log_n / 2 + 3), self.log_n + 12)

    @property
    def reduction_bits(self) -> int:
        """The width of each level above the user's. The reduction amplifies a slot's rounding, N / 6, some 2^7 times.

        A scale that is at least as wide sets the width instead. The user's levels can then stand in for these, so a
        bootstrap that restores fewer levels starts lower, and costs less.
        """
        needed = math.ceil(self.ratio_bits + self.precision_bits + self.log_n + 6)
        return max(needed, self.scale_bits) if group_size(self.scale_bits) <= group_size(needed) else needed

    @property
    def doublings(self) -> int:
        """The double-angle steps. One more leaves the cosine half as many periods to follow."""
        return 3 if self.precision_bits <= 17 else 4

    @property
    def reduction_levels(self) -> int:
        return COSINE_DEGREE.bit_length() + self.doublings

    @cached_property
    def stages(self) -> tuple[range, ...]:
        """The butterfly levels that each stage of a transform merges, shortest strides first."""
        bits = self.log_n - 1
        stops = [-(-bits * stage // _STAGES) for stage in range(_STAGES + 1)]
        return tuple(range(start, stop) for start, stop in pairwise(stops))

    @property
    def upper_levels(self) -> int:
        """The number of levels above the user's."""
        return self.reduction_levels + len(self.stages)

    @property
    def diagonal_bits(self) -> float:
        """The scale that the diagonals of slots-to-coefficients need."""
        return self.precision_bits + self.log_n / 2 + 6

    @property
    def to_coefficients_bits(self) -> tuple[float, ...]:
        """The width of each level below the user's. The first also takes the scale down to the message's."""
        message_bits = self.first_bits - self.ratio_bits + (self.log_n - 1) / 2
        first = self.diagonal_bits + max(self.scale_bits - message_bits, 0)
        rest = self.diagonal_bits
        needs = zip((first, *[rest] * (_STAGES - 1)), (_BOUND_BITS[0], *[_BOUND_BITS[1]] * (_STAGES - 1)), strict=True)
        return tuple(min(math.ceil(need + spare), group_size(need) * WIDEST_PRIME_BITS) for need, spare in needs)
