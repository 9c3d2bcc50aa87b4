"""What the renderers need of modular arithmetic on vectors.

Each value carries a bound in multiples of q, so that a reduction is emitted only where the next instruction needs it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ringloom.kernels import tables
from ringloom.kernels.cpu.emitter import LlvmEmitter
from ringloom.kernels.language import MAX_PRIME_BITS
from ringloom.kernels.selection import Form


@dataclass(frozen=True)
class Register:
    """A register whose magnitude is below `bound`·q, and which is at least `floor`·q when unsigned.

    A `dirty` one has garbage above bit 52, which products ignore. A `biased` one has a large multiple of q added,
    which its bound leaves out.
    """

    register: str
    bound: float
    dirty: bool = False
    floor: float = 0
    biased: bool = False


def envelope(values: Sequence[Register]) -> Register:
    """What is known of a register that may hold any of `values`."""
    (biased,) = {x.biased for x in values}
    return Register(
        "", max(x.bound for x in values), any(x.dirty for x in values), min(x.floor for x in values), biased
    )


@dataclass(frozen=True)
class Multiplicand:
    """An operand of a sum of products. `fetch` emits its load; a scalar's is called before the loop."""

    form: Form
    fetch: Callable[[], str]


Term = tuple[bool, Sequence[Multiplicand]]
# Loads the twiddles of one butterfly from the given plane of the twiddle table.
TwiddleLoader = Callable[[int], str]


class Arithmetic(ABC):
    """Emits arithmetic modulo a prime below 2^`bits`, whose `constants` stand at the address `record`."""

    # Transforms and sums are compiled for these prime sizes. A smaller one leaves more headroom, so it reduces less.
    prime_classes: tuple[int, ...]
    sum_classes: tuple[int, ...]
    reduced_bound: float
    input_bounds: tuple[float, float]  # what the forward and the inverse transform accept

    def __init__(self, out: LlvmEmitter, record: str, bits: int = MAX_PRIME_BITS) -> None:
        self.out, self.record, self.bits = out, record, bits
        self.headroom = 2.0 ** (52 - bits)
        self.q = self._constant(0)

    def _constant(self, index: int) -> str:
        return self.out.broadcast(self.out.address(self.record, index))

    @staticmethod
    @abstractmethod
    def constants(q: int) -> list[int]: ...

    @staticmethod
    @abstractmethod
    def twiddle_planes(twiddles: tables.Words, q: int, inverse: bool) -> list[tables.Words]: ...

    @abstractmethod
    def twiddle(self, load: TwiddleLoader, *, shared: bool) -> tuple[str, ...]:
        """The registers that `times_twiddle` takes. A `shared` twiddle is the same in every lane."""

    @abstractmethod
    def times_twiddle(self, x: Register, twiddle: tuple[str, ...]) -> Register: ...

    @abstractmethod
    def add(self, x: Register, y: Register) -> Register: ...

    @abstractmethod
    def subtract(self, x: Register, y: Register) -> Register: ...

    @abstractmethod
    def shrink(self, x: Register) -> Register:
        """The same residue within `reduced_bound`."""

    @abstractmethod
    def raised(self, values: list[Register], layers: int) -> list[Register]:
        """The same residues, readied for `layers` forward butterflies. The first takes an operand from each half."""

    def fit(self, x: Register, y: Register) -> tuple[Register, Register]:
        """The same residues, small enough to add and subtract."""
        while x.bound + y.bound > self.headroom:
            x, y = (self.shrink(x), y) if x.bound >= y.bound else (x, self.shrink(y))
        return x, y

    def butterfly(self, x: Register, y: Register, twiddle: tuple[str, ...]) -> tuple[Register, Register]:
        """(x + w·y, x - w·y)."""
        x, y = self.fit(x, self.times_twiddle(y, twiddle))
        return self.add(x, y), self.subtract(x, y)

    def inverse_butterfly(self, x: Register, y: Register, twiddle: tuple[str, ...]) -> tuple[Register, Register]:
        """(x + y, w·(x - y))."""
        x, y = self.fit(x, y)
        return self.add(x, y), self.times_twiddle(self.subtract(x, y), twiddle)

    @abstractmethod
    def transformed(self, x: Register) -> str:
        """The same residue as small as a factor of `dot` needs to be."""

    @abstractmethod
    def dot(self, terms: Sequence[Term], result: Form) -> Callable[[], str]:
        """Emits what a sum of products needs once, and returns the function that emits its loop body."""
