"""Chooses the digits and special primes of hybrid key switching. Frozen: see `derivation`.

Few digits need a large P, and many digits need many transforms. The choice is the one of least cost, summed over all
depths, that the security table allows. The weights below define that choice, and are not for tuning.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from ringloom.ckks.parameters.released.primes import PRIME_WIDTHS
from ringloom.rns import primes_below

# P exceeds each digit by this much, which keeps the key's error below the rounding error of the division.
MARGIN_BITS = 4
# What one limb costs, in transforms: by the width of its prime, as a term of a basis conversion, and as part of a key.
_TRANSFORM_COSTS = dict(zip(PRIME_WIDTHS, (1.0, 1.15, 1.3), strict=True))
_CONVERSION_COST = 0.05
_KEY_COST = 0.4
_SLACK_BITS = 1e-3


@dataclass(frozen=True)
class DigitChoice:
    """The number of primes in each digit, from q_0 up, and the special primes."""

    sizes: tuple[int, ...]
    special_primes: tuple[int, ...]


def _partition(bits: Sequence[float], capacity: float) -> tuple[int, ...]:
    """Fills digits from q_0 up, which gives the fewest at every depth."""
    sizes, load = [0], 0.0
    for width in bits:
        if load + width > capacity + _SLACK_BITS:
            sizes.append(0)
            load = 0.0
        sizes[-1] += 1
        load += width
    return tuple(sizes)


def specials_needed(digit_bits: float, special_bits: Sequence[float]) -> int:
    """How many special primes, counted from the last, cover a digit with the margin; all of them if none do."""
    totals = accumulate(reversed(special_bits))
    wanted = digit_bits + MARGIN_BITS - _SLACK_BITS
    return next((count for count, total in enumerate(totals, 1) if total >= wanted), len(special_bits))


def _cost(bits: Sequence[float], sizes: tuple[int, ...], specials: int, width: float) -> float:
    """The cost of one key switch at each number of limbs."""
    special_cost = next(cost for limit, cost in _TRANSFORM_COSTS.items() if width <= limit)
    total, limbs, widest, squares = 0.0, 0, 0.0, 0
    for digits, size in enumerate(sizes, 1):
        load = 0.0
        for part in range(1, size + 1):
            load += bits[limbs]
            limbs += 1
            widest = max(widest, load)
            used = min(specials, math.ceil((widest + MARGIN_BITS) / width))
            conversions = limbs * (limbs + 3 * used) - squares - part * part
            total += (digits + 2) * (limbs + used * special_cost)
            total += _CONVERSION_COST * conversions + _KEY_COST * 2 * digits * (limbs + used)
        squares += size * size
    return total


def _candidates(bits: Sequence[float], room: float, margin: float) -> Iterator[tuple[tuple[int, ...], int, float]]:
    """Digit sizes, with a number and a width of special primes that cover them in `room` bits."""
    for specials in range(1, len(bits) + 2):
        for width in dict.fromkeys(min(limit, room / specials) for limit in _TRANSFORM_COSTS):
            capacity = specials * width - margin
            if capacity + _SLACK_BITS >= max(bits):
                yield _partition(bits, capacity), specials, width
        if specials * min(_TRANSFORM_COSTS) > min(room, sum(bits) + margin):
            return


def choose_digits(
    log_n: int, primes: Sequence[int], room: float, digits: int | None, strict: bool
) -> DigitChoice | None:
    """The cheapest choice with a P of at most `room` bits, and at most `digits` digits if that is given.

    Where the margin does not fit, P only matches the largest digit, unless `strict`: a bootstrap's precision needs it.
    """
    bits = [math.log2(q) for q in primes]
    for margin in (MARGIN_BITS,) if strict else (MARGIN_BITS, 0):
        options = [one for one in _candidates(bits, room, margin) if digits is None or len(one[0]) <= digits]
        if digits is not None and options:
            most = max(len(sizes) for sizes, _, _ in options)
            options = [one for one in options if len(one[0]) == most]
        for sizes, count, width in sorted(options, key=lambda one: _cost(bits, *one)):
            specials = tuple(islice(primes_below(int(2.0**width), log_n, frozenset(primes)), count))
            if len(specials) == count and sum(map(math.log2, specials)) > count * width - 1:
                return DigitChoice(sizes, specials[::-1])
    return None
