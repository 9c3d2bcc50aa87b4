"""The parameters of CKKS: what a user writes, and the primes, scales and digits that follow from it."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from numbers import Integral
from typing import NamedTuple

from ringloom.ckks.bootstrap_levels import BootstrapLevels
from ringloom.ckks.chain import PrimeSupply, group_size, nominal
from ringloom.ckks.digits import choose_digits, specials_needed
from ringloom.ckks.security import modulus_limit
from ringloom.errors import InputError, SecurityError, StateError
from ringloom.rns import Ring

MAX_DEPTH = 200
_LIMITS = {
    "log_n": (4, 17),
    "max_depth": (0, MAX_DEPTH),
    "scale_bits": (20, 100),
    "first_bits": (20, 400),
    "digits": (1, 2 * MAX_DEPTH),
    "precision_bits": (4, 26),
}
_SPARE_BITS = 10
# Usable primes are plentiful from this many bits above N.
_PLENTY_BITS = 8


class Switching(NamedTuple):
    """A key switch at one depth: Q·P, Q, and the digits within Q.

    A key always holds P·s' for the whole of P. A ciphertext of few limbs needs only the last special primes, and is
    first multiplied by `factor`, the inverse of the others.
    """

    basis: range
    modulus: range
    digits: tuple[range, ...]
    factor: int


class _Chain(NamedTuple):
    """`stops`, `groups` and `scales` have an entry for each depth, the bootstrap's own included, from the top."""

    ring: Ring
    specials: int
    digits: tuple[range, ...]
    stops: tuple[int, ...]
    groups: tuple[int, ...]
    scales: tuple[float, ...]
    top_depth: int


@dataclass(frozen=True)
class CkksConfig:
    """CKKS parameters, checked once against the security table.

    N is 2^log_n, and a ciphertext has N/2 slots. It can be rescaled `max_depth` times, each time by a group of primes
    of `scale_bits` bits. `security` is 128, 192 or 256; `None` allows toy rings for tests.

    For experts: `first_bits` is the width of the modulus that is left at the last depth (10 more than the scale unless
    given), `level_bits` the width of each level's group, and `digits` the largest number of digits in a key.
    `precision_bits` adds the levels of a bootstrap, which `max_depth` does not count: see `for_bootstrapping`.
    """

    log_n: int
    max_depth: int
    scale_bits: int = 40
    security: int | None = 128
    _: KW_ONLY
    first_bits: int | None = None
    level_bits: tuple[int, ...] | None = None
    digits: int | None = None
    precision_bits: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            value = getattr(self, name)
            if value is not None or name in ("log_n", "max_depth", "scale_bits"):
                object.__setattr__(self, name, _integer(name, value, low, high))
        if self.level_bits is not None:
            if not isinstance(self.level_bits, tuple | list) or len(self.level_bits) != self.max_depth:
                raise InputError(f"level_bits needs a width for each of the {self.max_depth} levels.")
            widths = tuple(_integer("each of level_bits", bits, 16, 150) for bits in self.level_bits)
            object.__setattr__(self, "level_bits", widths)
        if self.first_bits is not None and self.precision_bits is not None:
            raise InputError("A configuration that bootstraps chooses its own first modulus. Leave first_bits out.")
        modulus_limit(self.log_n, self.security)
        object.__setattr__(self, "_chain", _derive(self))

    @classmethod
    def for_bootstrapping(
        cls,
        log_n: int = 16,
        precision_bits: int = 16,
        security: int | None = 128,
        *,
        scale_bits: int | None = None,
        max_depth: int | None = None,
    ) -> "CkksConfig":
        """Parameters whose bootstrap keeps `precision_bits` bits on average, as a share of its `bound`.

        Unless told, the scale is 2^40, or more if the precision needs it. There are 12 levels to spend, or 8 above
        20 bits of precision, or as many as the security table leaves if that is fewer.
        """
        _integer("precision_bits", precision_bits, *_LIMITS["precision_bits"])
        _integer("log_n", log_n, *_LIMITS["log_n"])
        scale_bits = max(40, precision_bits + log_n) if scale_bits is None else scale_bits
        config = cls(log_n, 1 if max_depth is None else max_depth, scale_bits, security, precision_bits=precision_bits)
        for depth in range(12 if precision_bits <= 20 else 8, 1, -1) if max_depth is None else ():
            try:
                return replace(config, max_depth=depth)
            except SecurityError:
                continue
        return config

    @property
    def _derived(self) -> _Chain:
        chain: _Chain = self.__dict__["_chain"]
        return chain

    @property
    def n(self) -> int:
        """The degree of the ring."""
        return 1 << self.log_n

    @property
    def slots(self) -> int:
        """The number of values in a ciphertext."""
        return self.n // 2

    @property
    def ring(self) -> Ring:
        """The special primes, then those of Q."""
        return self._derived.ring

    @property
    def primes(self) -> tuple[int, ...]:
        """The primes of Q, from q_0 up. A rescale drops from the end."""
        return self.ring.moduli[self._derived.specials :]

    @property
    def special_primes(self) -> tuple[int, ...]:
        """The primes of P, which only keys have."""
        return self.ring.moduli[: self._derived.specials]

    @property
    def modulus_bits(self) -> int:
        """The width of Q·P, which the security table bounds."""
        return math.prod(self.ring.moduli).bit_length()

    @property
    def scale(self) -> float:
        """The scale of a fresh ciphertext."""
        return self.scale_at(0)

    @cached_property
    def bootstrap_levels(self) -> BootstrapLevels | None:
        """The levels of a bootstrap, if these parameters have them."""
        return (
            None if self.precision_bits is None else BootstrapLevels(self.log_n, self.precision_bits, self.scale_bits)
        )

    @property
    def depths(self) -> range:
        """0 to `max_depth`, and with a bootstrap its own depths as well, both before and after those."""
        chain = self._derived
        return range(chain.top_depth, chain.top_depth + len(chain.stops))

    def _index(self, depth: int) -> int:
        try:
            return self.depths.index(depth)
        except ValueError:
            raise StateError(f"{self} has no depth {depth!r}.") from None

    def basis(self, depth: int) -> range:
        """The positions in `ring.moduli` of a ciphertext's limbs."""
        return range(self._derived.specials, self._derived.stops[self._index(depth)])

    def modulus(self, depth: int) -> int:
        """Q at a depth."""
        return self.ring.product(self.basis(depth))

    def group(self, depth: int) -> int:
        """The product of the primes that a rescale from `depth` drops."""
        return self._derived.groups[self._index(depth)]

    def scale_at(self, depth: int) -> float:
        """The usual scale at a depth: what products of values at their usual scales come to, once rescaled."""
        return self._derived.scales[self._index(depth)]

    def plaintext_scale(self, depth: int) -> float:
        """The scale of a plaintext factor that leads from one usual scale to the next."""
        if depth >= self.max_depth:
            return self.scale_at(depth)
        scale = self.scale_at(depth + 1) / self.scale_at(depth) * self.group(depth)
        return self.scale_at(depth) if math.isclose(scale, self.scale_at(depth), rel_tol=1e-15) else scale

    def switching(self, depth: int) -> Switching:
        """The key switch at a depth. A key made for one depth serves all deeper ones."""
        return self._switchings[self._index(depth)]

    @cached_property
    def _switchings(self) -> tuple[Switching, ...]:
        chain, bits = self._derived, [math.log2(q) for q in self.ring.moduli]
        found = []
        for stop in chain.stops:
            modulus = range(chain.specials, stop)
            digits = tuple(range(digit.start, min(digit.stop, stop)) for digit in chain.digits if digit.start < stop)
            widest = max(sum(bits[digit.start : digit.stop]) for digit in digits)
            start = chain.specials - specials_needed(widest, bits[: chain.specials])
            factor = pow(chain.ring.product(range(start)), -1, chain.ring.product(modulus))
            found.append(Switching(range(start, stop), modulus, digits, factor))
        return tuple(found)

    def __repr__(self) -> str:
        options = ("first_bits", "level_bits", "digits", "precision_bits")
        names = ("log_n", "max_depth", "scale_bits", "security", *(n for n in options if getattr(self, n) is not None))
        return f"CkksConfig({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


def _integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, not {value!r}.")
    return int(value)


def _too_large(config: CkksConfig, bits: float) -> SecurityError:
    return SecurityError(
        f"{config} needs about {bits:.0f} bits for Q and more for the special primes, but {config.security}-bit "
        f"security allows {modulus_limit(config.log_n, config.security)} in all. Use a larger log_n, or less depth "
        "or scale" + (", or more digits." if config.digits else ".")
    )


@lru_cache(maxsize=512)
def _derive(config: CkksConfig) -> _Chain:
    levels, limit = config.bootstrap_levels, modulus_limit(config.log_n, config.security)
    level_bits = config.level_bits or (config.scale_bits,) * config.max_depth
    first_bits = levels.first_bits if levels else config.first_bits or config.scale_bits + _SPARE_BITS
    above = (levels.reduction_bits,) * (levels.reduction_levels + len(levels.stages)) if levels else ()
    below = levels.to_coefficients_bits if levels else ()
    sparse_limit = modulus_limit(config.log_n, config.security, sparse=True) if levels else math.inf
    if (total := first_bits + sum(level_bits + above + below)) > limit:
        raise _too_large(config, total)

    supply = PrimeSupply(config.log_n)
    groups, scales = supply.levels(config.scale_bits, level_bits)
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
        if choice := choose_digits(config.log_n, primes, room, config.digits, strict=levels is not None):
            break
    else:
        raise _too_large(config, total)
    specials = len(choice.special_primes)
    edges = list(accumulate(choice.sizes, initial=specials))
    stops = tuple(accumulate(map(len, reversed(groups)), initial=specials))[:0:-1]
    ring = Ring(config.log_n, choice.special_primes + primes)
    first = math.log2(math.prod(groups[-1]))
    used = specials_needed(first, [math.log2(p) for p in choice.special_primes])
    if math.log2(ring.product(range(specials - used, stops[-1]))) > sparse_limit:
        raise SecurityError(f"{config} would expose its sparse secret over {sparse_limit} bits. Use a larger log_n.")
    digits = tuple(range(start, stop) for start, stop in pairwise(edges))
    return _Chain(ring, specials, digits, stops, tuple(map(math.prod, groups)), tuple(scales), -len(above))
