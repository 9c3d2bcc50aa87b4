"""Derives the chain that the arguments of `CkksConfig` stand for.

This is frozen, with `primes`, `digits`, `bootstrap_levels` and the security table: files of format 1 state only the
arguments, and a program that names them expects its saved keys to fit. No cost model may enter here. A better choice
of primes belongs in a new argument, or in a chain given to `config.with_chain`.
"""

import math
from typing import TYPE_CHECKING

from ringloom.ckks.parameters.chain import Chain, Level, check_security
from ringloom.ckks.parameters.released.digits import choose_digits, specials_needed
from ringloom.ckks.parameters.released.primes import PrimeSupply, group_size, nominal
from ringloom.ckks.parameters.security import modulus_limit
from ringloom.support.errors import SecurityError

if TYPE_CHECKING:
    from ringloom.ckks.parameters.config import CkksConfig

# Usable primes are plentiful from this many bits above N.
_PLENTY_BITS = 8


def derive(config: "CkksConfig") -> Chain:
    """Reads only the arguments of `config`."""
    bootstraps = config.bootstrap_levels is not None
    limit = modulus_limit(config.log_n, config.security)
    if bootstraps:
        modulus_limit(config.log_n, config.security, sparse=True)
    if sum(config.widths) > limit:
        raise _too_large(config)
    start, (*widths, first_bits) = -config.depths[0], config.widths
    above, below = widths[:start], widths[start + config.max_depth :]

    supply = PrimeSupply(config.log_n)
    groups, scales = supply.levels(config.scale_bits, tuple(widths[start : start + config.max_depth]))
    # The bootstrap tracks its own scales, so its groups need only be near their size.
    upper, lower = ([supply.group(nominal(bits), group_size(bits)) for bits in part] for part in (above, below))
    scales = [nominal(bits) for bits in above] + scales + scales[-1:] * len(below)

    # P has to cover the widest prime. Where little room is left for it, one more prime makes those of q_0 narrower.
    groups = [*upper, *groups, *lower, ()]
    least = group_size(first_bits)
    for size in (least, least + 1) if first_bits / (least + 1) >= config.log_n + _PLENTY_BITS else (least,):
        groups[-1] = supply.group_below(first_bits, size)
        primes = tuple(q for group in reversed(groups) for q in group)
        room = limit - sum(map(math.log2, primes)) - 1e-6
        if choice := choose_digits(config.log_n, primes, room, config.digits, strict=bootstraps):
            break
    else:
        raise _too_large(config)

    chain = _with_specials(choice.special_primes, list(zip(groups, scales, strict=True)), choice.sizes)
    check_security(chain, config)
    return chain


def _with_specials(
    special_primes: tuple[int, ...], levels: list[tuple[tuple[int, ...], float]], digits: tuple[int, ...]
) -> Chain:
    """Gives each level as few special primes as cover its widest digit."""
    whole = Chain(special_primes, tuple(Level(*level, len(special_primes)) for level in levels), digits)
    bits = [math.log2(p) for p in special_primes]
    counts = (specials_needed(whole.widest_digit(basis), bits) for basis in whole.bases)
    return Chain(special_primes, tuple(Level(*level, n) for level, n in zip(levels, counts, strict=True)), digits)


def _too_large(config: "CkksConfig") -> SecurityError:
    return SecurityError(
        f"{config} needs about {sum(config.widths):.0f} bits for Q and more for the special primes, but "
        f"{config.security}-bit security allows {modulus_limit(config.log_n, config.security)} in all. Use a larger "
        "log_n, or less depth or scale" + (", or more digits." if config.digits else ".")
    )
