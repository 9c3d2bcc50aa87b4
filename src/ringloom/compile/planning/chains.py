"""The planner's own chains for bootstrapping: each level is as wide as the rounding that it has to bear.

The modular reduction magnifies its roundings unevenly: that of the cosine's first square some 140 times, and that of
the last doubling not at all. So its primes are graded, which leaves more of the modulus for levels and special primes.
Slots-to-coefficients keeps one level to itself. Its other stages run on the model's own levels, which serve the model
and its guard wherever no bootstrap needs them.
"""

import math
from typing import NamedTuple

from ringloom.ckks import CkksConfig
from ringloom.ckks.parameters.released.bootstrap_levels import BootstrapLevels
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.support.errors import InputError, SecurityError

# How much narrower each level of the reduction is than the widest, from the top. A search for the least sum of widths
# at a given `bootstrap.noise` gave these. The last serves a fourth doubling.
_GRADES = (5, 0, 1, 5, 4, 5, 7, 9, 10)
# The noise is then that of levels which are all this much narrower than the widest.
_MEAN_GRADE = 3
# A level that would pass the widest prime by no more than this makes do with one.
_DOUBTFUL_BITS = 2
# Usable primes are plentiful from this many bits above N.
_PLENTY_BITS = 11
# With its two special primes, a wider q_0 would pass the bound on the key under the sparse secret.
_WIDEST_FIRST_BITS = 58
# The lowest of the model's levels has room for a result of this many bits above the scale.
_HEADROOM_BITS = 12


class Shape(NamedTuple):
    """`levels` of `scale_bits` for the model, under a reduction whose widest level has `sine_bits`.

    Coefficients-to-slots has so many `stages` after the one on small keys, and slots-to-coefficients has `own_levels`.
    """

    log_n: int
    levels: int
    scale_bits: int
    sine_bits: int
    stages: int = 3
    own_levels: int = 1

    def config(self, security: int | None) -> CkksConfig | None:
        """None if the security table or the ring's primes have no room for it."""
        log_n, scale, widest = self.log_n, self.scale_bits, self.sine_bits

        def width(bits: float) -> int:
            whole = max(math.ceil(bits), log_n + _PLENTY_BITS)
            return min(whole, MAX_PRIME_BITS) if whole <= MAX_PRIME_BITS + _DOUBTFUL_BITS else whole

        # What a bootstrap keeps with no correction, which is all that `engine.bootstrap` asks of these parameters.
        options = (BootstrapLevels(log_n, precision, 0) for precision in range(26, 4, -1))
        usual = next(
            (each for each in options if each.reduction_bits <= widest - _MEAN_GRADE), BootstrapLevels(log_n, 4, 0)
        )
        # A diagonal's rounding and a coefficient's are about N and √N times smaller than a rescale's in a slot.
        diagonal, first = width(widest - log_n + 1), min(width(widest - log_n / 2 - 6.5), _WIDEST_FIRST_BITS)
        upper = (*[diagonal] * self.stages, *(width(widest - grade) for grade in _GRADES[: usual.reduction_levels]))
        last = width(max(diagonal - 2, usual.diagonal_bits, scale + _HEADROOM_BITS - first))
        lower = (*[max(scale, last)] * (self.own_levels - 1), last, first)
        try:
            return CkksConfig(
                log_n,
                self.levels,
                scale,
                security,
                precision_bits=usual.precision_bits,
                upper_bits=upper,
                lower_bits=lower,
            )
        except (SecurityError, InputError):
            return None
