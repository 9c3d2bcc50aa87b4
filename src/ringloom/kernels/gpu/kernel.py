"""What one GPU kernel computes, apart from where its operands lie. Equal descriptions share machine code.

A kernel runs once for each *job*: one limb of one batch entry. A job's *record* is a run of 64-bit words: the prime's
constants, then one *slot* for each address or literal that the kernel uses.
"""

from dataclasses import dataclass

from ringloom.kernels.selection import Access, Form

# The head of a record. `radix` is 2^64 mod q, and `lift` is a multiple of q above every unreduced word.
PRIME_CONSTANTS = ("q", "q_inverse", "barrett", "radix", "radix_quotient", "lift")


def prime_constants(q: int) -> tuple[int, ...]:
    radix = (1 << 64) % q
    return q, pow(q, -1, 1 << 64), (1 << 64) // q, radix, (radix << 64) // q, ((1 << 56) // q + 1) * q


@dataclass(frozen=True)
class Tiling:
    """How much one Triton program takes on. Tiles are given as logarithms of their words."""

    tile: int = 9
    transform_tile: int = 11
    register_layers: int = 3  # of a transform, between two exchanges among threads
    block: int = 0  # programs smaller than this take several jobs; only the interpreter's lockstep allows that


# The interpreter pays for each instruction and not for each word, so it gets few, large programs.
INTERPRETER_TILING = Tiling(17, 17, 1, 17)


@dataclass(frozen=True)
class StoredLimb:
    """The limb whose address is in `slot`, read through the indices whose address is in `permutation`."""

    slot: int
    access: Access
    permutation: int | None = None


@dataclass(frozen=True)
class Literal:
    """The word in `slot` itself."""

    slot: int


@dataclass(frozen=True)
class Register:
    """The result of an earlier operation of the same kernel."""

    index: int


Operand = StoredLimb | Literal | Register


@dataclass(frozen=True)
class Sum:
    """Terms (negative, one or two factors). When `prescaled`, one literal of each product is already times 2^64."""

    terms: tuple[tuple[bool, tuple[Operand, ...]], ...]
    prescaled: bool
    result: Form


@dataclass(frozen=True)
class RoundedSum:
    """round(Σ word·reciprocal), for pairs of a word and the bits of a float64."""

    pairs: tuple[tuple[Operand, Operand], ...]


@dataclass(frozen=True)
class ButterflyPass:
    """The butterfly layers `layers` of a transform. Layer 0 joins the two halves of a limb."""

    layers: range
    inverse: bool


@dataclass(frozen=True)
class Butterflies:
    """A pass over `value`, with the twiddle table whose address is in `twiddles`."""

    geometry: ButterflyPass
    value: Operand
    twiddles: int


@dataclass(frozen=True)
class Kernel:
    """Operations over one tile of a limb, each with the slot of its destination if its result has to reach memory."""

    log_n: int
    tiling: Tiling
    operations: tuple[tuple[Sum | RoundedSum | Butterflies, int | None], ...]
    record_words: int

    @property
    def geometry(self) -> ButterflyPass | None:
        return next((x.geometry for x, _ in self.operations if isinstance(x, Butterflies)), None)

    @property
    def log_tile(self) -> int:
        return min(self.log_n, self.tiling.transform_tile if self.geometry else self.tiling.tile)

    @property
    def warps(self) -> int:
        """A thread holds one group of butterflies, or two words of anything else."""
        log_words = self.tiling.register_layers if self.geometry else 1
        return 1 << max(0, self.log_tile - log_words - 5)


def passes(log_n: int, tiling: Tiling, inverse: bool) -> list[ButterflyPass]:
    """One pass where a limb fits a tile. Otherwise columns, wide enough for whole cache lines, and then rows."""
    if log_n <= tiling.transform_tile:
        return [ButterflyPass(range(log_n), inverse)]
    upper = max(log_n - tiling.transform_tile, min(6, log_n - 9))
    both = [ButterflyPass(range(upper), inverse), ButterflyPass(range(upper, log_n), inverse)]
    return both[::-1] if inverse else both
