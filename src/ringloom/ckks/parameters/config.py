"""The parameters of CKKS: what a user writes, and the primes, scales and digits that follow from it."""

import math
import zlib
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from ringloom.ckks.parameters.chain import Chain, check_chain
from ringloom.ckks.parameters.released.bootstrap_levels import BootstrapLevels
from ringloom.ckks.parameters.released.derivation import derive
from ringloom.ckks.parameters.security import modulus_limit
from ringloom.rns import Ring
from ringloom.support.errors import InputError, SecurityError, StateError

MAX_DEPTH = 200
MAX_PARTIES = 32
_LIMITS = {
    "log_n": (4, 17),
    "max_depth": (0, MAX_DEPTH),
    "scale_bits": (20, 100),
    "first_bits": (20, 400),
    "digits": (1, 2 * MAX_DEPTH),
    "precision_bits": (4, 26),
    "parties": (2, MAX_PARTIES),
}
# By default the last modulus holds values up to 2^10 at the usual scale.
_SPARE_BITS = 10


class Switching(NamedTuple):
    """A key switch at one depth: Q·P, Q, and the digits within Q.

    A key always holds P·s' for the whole of P. A ciphertext of few limbs needs only the last special primes, and is
    first multiplied by `factor`, the inverse of the others.
    """

    basis: range
    modulus: range
    digits: tuple[range, ...]
    factor: int


@dataclass(frozen=True)
class CkksConfig:
    """CKKS parameters, checked once against the security table.

    N is 2^log_n, and a ciphertext has N/2 slots. It can be rescaled `max_depth` times, each time by a group of primes
    of `scale_bits` bits. `security` is 128, 192 or 256; `None` allows toy rings for tests.

    For experts: `first_bits` is the width of the modulus that is left at the last depth (10 more than the scale unless
    given), `level_bits` the width of each level's group, and `digits` the largest number of digits in a key.
    `precision_bits` adds the levels of a bootstrap, which `max_depth` does not count: see `for_bootstrapping`.
    `build` sets `parties` where the secret is a sum of so many ternary ones, which makes all noise larger. It sets
    `upper_bits` and `lower_bits` to give a bootstrap's own levels other widths, above and below the rest, from the top.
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
    parties: int | None = None
    upper_bits: tuple[int, ...] | None = None
    lower_bits: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self._check_arguments()
        self.__dict__["chain"] = _derived(self._arguments)

    def _check_arguments(self) -> None:
        for name, (low, high) in _LIMITS.items():
            value = getattr(self, name)
            if value is not None or name in ("log_n", "max_depth", "scale_bits"):
                object.__setattr__(self, name, _integer(name, value, low, high))
        for name, counts in (("level_bits", (self.max_depth,) * 2), ("upper_bits", (9, 16)), ("lower_bits", (2, 4))):
            if (given := getattr(self, name)) is not None:
                if not isinstance(given, tuple | list) or not counts[0] <= len(given) <= counts[1]:
                    levels = " to ".join(map(str, dict.fromkeys(counts)))
                    raise InputError(f"{name} needs a width for each of the {levels} levels.")
                object.__setattr__(self, name, tuple(_integer(f"each of {name}", bits, 16, 150) for bits in given))
        if (self.upper_bits or self.lower_bits) and not (self.upper_bits and self.lower_bits and self.precision_bits):
            raise InputError("upper_bits and lower_bits go together, and with precision_bits.")
        if self.first_bits is not None and self.precision_bits is not None:
            raise InputError("A configuration that bootstraps chooses its own first modulus. Leave first_bits out.")
        if self.parties is not None and self.precision_bits is not None:
            raise InputError("Several parties cannot make the keys of a bootstrap. Leave precision_bits out.")
        modulus_limit(self.log_n, self.security)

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

    @cached_property
    def _arguments(self) -> tuple[tuple[str, object], ...]:
        """Without the keywords that are None, so that a new one changes nothing for those who leave it out."""
        values = ((field, getattr(self, field.name)) for field in fields(CkksConfig))
        return tuple((field.name, value) for field, value in values if value is not None or not field.kw_only)

    @property
    def call(self) -> str:
        """The constructor's call, as text. It is part of an interface's identity."""
        return f"CkksConfig({', '.join(f'{name}={value}' for name, value in self._arguments)})"

    @property
    def chain(self) -> Chain:
        """The primes, levels and digits."""
        chain: Chain = self.__dict__["chain"]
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
    def holders(self) -> int:
        """The number of parties that hold the secret together, which is 1 for a single client."""
        return self.parties or 1

    @cached_property
    def ring(self) -> Ring:
        """The special primes, then those of Q."""
        return Ring(self.log_n, self.chain.moduli)

    @property
    def primes(self) -> tuple[int, ...]:
        """The primes of Q, from q_0 up. A rescale drops from the end."""
        return self.chain.moduli[len(self.special_primes) :]

    @property
    def special_primes(self) -> tuple[int, ...]:
        """The primes of P, which only keys have."""
        return self.chain.special_primes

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
    def widths(self) -> tuple[float, ...]:
        """The bits that the arguments ask of each depth's primes. The last are those of q_0."""
        own = self.level_bits or (self.scale_bits,) * self.max_depth
        if (levels := self.bootstrap_levels) is None:
            return *own, self.first_bits or self.scale_bits + _SPARE_BITS
        upper = self.upper_bits or (levels.reduction_bits,) * levels.upper_levels
        lower: tuple[float, ...] = self.lower_bits or (*levels.to_coefficients_bits, levels.first_bits)
        return *upper, *own, *lower

    @cached_property
    def depths(self) -> range:
        """0 to `max_depth`, and with a bootstrap its own depths as well, both before and after those."""
        top = -(len(self.upper_bits or ()) or self.bootstrap_levels.upper_levels) if self.bootstrap_levels else 0
        return range(top, top + len(self.widths))

    def _index(self, depth: int) -> int:
        try:
            return self.depths.index(depth)
        except ValueError:
            raise StateError(f"{self} has no depth {depth!r}.") from None

    def basis(self, depth: int) -> range:
        """The positions in `ring.moduli` of a ciphertext's limbs."""
        return self.chain.bases[self._index(depth)]

    def modulus(self, depth: int) -> int:
        """Q at a depth."""
        return self.ring.product(self.basis(depth))

    def group(self, depth: int) -> int:
        """The product of the primes that a rescale from `depth` drops."""
        return self.chain.groups[self._index(depth)]

    def scale_at(self, depth: int) -> float:
        """The usual scale at a depth: what products of values at their usual scales come to, once rescaled."""
        return self.chain.levels[self._index(depth)].scale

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
        found = []
        for level, modulus in zip(self.chain.levels, self.chain.bases, strict=True):
            start = modulus.start - level.specials
            factor = pow(self.ring.product(range(start)), -1, self.ring.product(modulus))
            found.append(Switching(range(start, modulus.stop), modulus, self.chain.digits_within(modulus), factor))
        return tuple(found)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CkksConfig):
            return NotImplemented
        return (self._arguments, self.chain) == (other._arguments, other.chain)

    def __repr__(self) -> str:
        """Tells apart parameters that differ only in their primes."""
        with suppress(InputError, SecurityError):
            if "chain" not in self.__dict__ or self.chain == _derived(self._arguments):
                return self.call
        return f"{self.call} with its own primes ({zlib.crc32(repr(self.chain).encode()):08x})"


def _integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, not {value!r}.")
    return int(value)


def with_chain(chain: Chain, **arguments: Any) -> CkksConfig:
    """Parameters with the given primes, in place of those that `arguments` derive. Both are checked.

    `dataclasses.replace` makes new arguments, so its result has derived primes again.
    """
    config = _without_chain(arguments)
    config._check_arguments()
    check_chain(chain, config)
    config.__dict__["chain"] = chain
    return config


def _without_chain(arguments: dict[str, Any]) -> CkksConfig:
    config = object.__new__(CkksConfig)
    config.__dict__.update(arguments)
    return config


@lru_cache(maxsize=512)
def _derived(arguments: tuple[tuple[str, object], ...]) -> Chain:
    return derive(_without_chain(dict(arguments)))
