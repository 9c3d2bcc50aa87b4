"""The price of work on a machine, and the ratios that follow from it for choices made before the primes are known."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cache, lru_cache
from itertools import islice
from numbers import Real
from statistics import geometric_mean
from typing import NamedTuple

from ringloom.ckks.costs.measuring import fit, timings
from ringloom.ckks.costs.tally import REFERENCE_LOG_N, Tally
from ringloom.ckks.parameters.config import Switching
from ringloom.kernels import Device, open_device
from ringloom.support.arrays import Place
from ringloom.support.errors import InputError

# Ratios are those of a circuit of middling size: N = 2^15, and 16 primes in four digits under five special primes.
_TYPICAL_LOG_N = 15
_TYPICAL_SWITCHING = Switching(
    modulus=range(5, 21), basis=range(21), digits=tuple(range(row, row + 4) for row in range(5, 21, 4)), factor=1
)
# No machine comes near either end, and between them no sum or ratio of prices overflows.
_LEAST_SECONDS = 1e-15
_MOST_SECONDS = 1e3
# The `timings` but for the last, as calls are a negligible part of long work.
_KINDS = 4


@dataclass(frozen=True)
class CostModel:
    """Seconds on one thread, for one limb at N = 2^16, and for one call into the kernels.

    A `transform` is an NTT, a `product` a multiply-accumulate on a limb in cache, and a `transfer` one limb to or from
    memory. The defaults are fixed, so that a model gets the same plan on every machine.
    """

    transform: float = 80e-6
    product: float = 5.5e-6
    transfer: float = 24e-6
    call: float = 30e-6

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            # Only transforms cannot be free: every ratio has a key switch below the line.
            least = _LEAST_SECONDS if name == "transform" else 0
            if isinstance(price, bool) or not isinstance(price, Real) or not least <= float(price) <= _MOST_SECONDS:
                raise InputError(
                    f"A cost model's {name} is a number of seconds from {least:g} to {_MOST_SECONDS:g}, not {price!r}. "
                    "CostModel.measure() gives those of this machine."
                )

    @classmethod
    def measure(cls, device: Place = "cpu") -> "CostModel":
        """The prices on this machine's "cpu", "cuda" or "cuda:INDEX". It takes about a second."""
        return cls(*fit(list(timings(open_device(device), _TYPICAL_LOG_N)), astuple(DEFAULT_COSTS)))

    def scaled(self, factor: float) -> "CostModel":
        """The model of a machine on which everything takes `factor` times as long."""
        return CostModel(*(price * factor for price in astuple(self)))

    def seconds(self, work: Tally) -> float:
        """The time that the transforms, products, transfers and calls of a tally take."""
        transforms, products, transfers, calls = work.amounts
        return transforms * self.transform + products * self.product + transfers * self.transfer + calls * self.call


DEFAULT_COSTS = CostModel()


class Ratios(NamedTuple):
    """What the steps of a typical circuit take, in units of one rotation.

    A rotation is a `decomposition`, a `baby_step` (its key product) and a `division`, by P or by P and a level at once.
    A plaintext takes a `product` in each use. Its `reading` and `encoding` are those of one that fills the ring.
    """

    decomposition: float
    baby_step: float
    division: float
    addition: float
    multiplication: float
    product: float
    reading: float
    encoding: float

    def polynomial(self, degree: int) -> float:
        """By baby and giant steps, with about √(2d) + log d multiplications."""
        return self.multiplication * (math.sqrt(2 * degree) + math.log2(max(degree, 1)))


@lru_cache(maxsize=16)
def ratios_of(model: CostModel) -> Ratios:
    switching = _TYPICAL_SWITCHING
    wide, narrow = len(switching.basis), len(switching.modulus)

    def seconds(count: Callable[[Tally], object]) -> float:
        count(work := Tally(_TYPICAL_LOG_N))
        return model.seconds(work)

    decomposition = seconds(lambda work: work.count_decomposition(switching))
    baby_step = seconds(lambda work: work.count_key_product(switching))
    division = seconds(lambda work: work.count_division(wide, narrow, 2))
    rotation = decomposition + baby_step + division
    return Ratios(
        decomposition / rotation,
        baby_step / rotation,
        division / rotation,
        addition=seconds(lambda work: work.count_elementwise(narrow, 6)) / rotation,
        multiplication=1 + seconds(lambda work: work.count_elementwise(narrow, 7, 8)) / rotation,
        product=seconds(lambda work: work.count_diagonals(wide, 1, 0)) / rotation,
        reading=seconds(lambda work: work.count_diagonals(wide, 0, 1)) / rotation,
        encoding=seconds(lambda work: work.count_encoding(wide)) / rotation,
    )


@cache
def slowdown(device: Device, is_large: bool, is_long: bool) -> float:
    """The time of work on a device, over that under the default model.

    Whether a limb of a large ring fits a core's cache differs between machines, so that ring is timed by itself.
    A key switch stands for a short call. For a long one it is worth a second to time each kind of work.
    """
    timed = islice(timings(device, REFERENCE_LOG_N if is_large else _TYPICAL_LOG_N), _KINDS if is_long else 1)
    return geometric_mean(each.seconds / DEFAULT_COSTS.seconds(each.work) for each in timed)
