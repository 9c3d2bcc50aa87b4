"""How much of the tolerance a plan's noise takes, from the sensitivities alone, and how much room values need.

A *share* is TAIL deviations of the noise in the worst element of a result, over the error that approximation has left
that element. A plan meets its tolerance when its share is at most 1. Shares of independent sources add as squares.
"""

import math

from ringloom.ckks import CkksConfig
from ringloom.ckks.keys.flooding import hiding_factor
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Result, Signature

# A slot's noise is a product of two Gaussians, one from the key, so its tails are heavier than a Gaussian's.
TAIL = 7.0
SPARE_BITS = 10
"""In the modulus of a result, above its largest value: a wrong result then shows as a huge one."""
FLOODING_SHARE = 0.75
# Magnified noise stays at this share of the tolerance, where a program still responds to it in proportion.
_MAGNIFIED_SHARE = 2.0**-12


def rounding_deviation(log_n: int) -> float:
    """In the real part of a slot at scale 1, from one rescale or key switch: √(N/2 · 1/12 · 2N/3)."""
    return 2.0**log_n / 6


def headroom_bits(bound: float) -> int:
    """The bits above the scale that a result within ±bound needs in its modulus."""
    return max(math.ceil(math.log2(bound)) + SPARE_BITS, 2)


def lowest_level(config: CkksConfig, bound: float) -> int:
    """The lowest level with that room, to within the half bit by which primes miss their size; or one too high."""
    for level in range(config.max_depth + 1):
        depth = config.max_depth - level
        if math.log2(config.modulus(depth) / config.scale_at(depth)) + 0.5 >= headroom_bits(bound):
            return level
    return config.max_depth + 1


def result_bound(result: Result) -> float:
    """A power of two above the result's slots. An all-zero result still holds its error."""
    return power_of_two_above(((result.magnitude + result.allowed) / result.unit).max().item())


def result_bounds(signature: Signature, request: Request) -> tuple[float, ...]:
    return tuple(result.bound or result_bound(result) for result in (request.earlier or signature).results)


def flooding_factor(results: tuple[Result, ...]) -> float:
    """By how much the flooding has to exceed TAIL deviations of the noise of each element."""
    return hiding_factor(sum(math.prod(result.shape) for result in results))


def magnification(strictness: float) -> float:
    """The factor on noise that has to be so many times below the tolerance, under which a float64 still shows it."""
    return power_of_two_above(max(strictness * _MAGNIFIED_SHARE, 1))


def power_of_two_above(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(value, 2.0**-200)))
