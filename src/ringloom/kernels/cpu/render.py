"""Renders a step as a function (record, operands, count) over `count` words.

`record` holds the prime's constants. `operands` holds addresses: the destination's, then each source's. A permuted
source has three: the whole limb, the source index of each vector, and the patterns of lanes. Each further sum of a
gang adds its destination, and its sources but for the first factors.

The address of a mirrored or packed source is that of its whole limb. A function that has one, and a draw, take two
more arguments: the position of its first word, and N.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial, reduce

from ringloom.kernels.cpu.arithmetic import Multiplicand, arithmetic_of, to_double, to_word
from ringloom.kernels.cpu.drawing import draw
from ringloom.kernels.cpu.emitter import ENTRY, LINE_WORDS, LlvmEmitter
from ringloom.kernels.cpu.targets import Target
from ringloom.kernels.language import MAX_PRIME_BITS, MIN_LOG_N
from ringloom.kernels.selection import Access, Dot, Draw, Form, Instruction, Round, Transform

# A record's constants are followed by the function and the table of the forward transform, then of the inverse.
RECORD_CONSTANTS = 6
RECORD_WORDS = RECORD_CONSTANTS + 4
# Words by which a prefetch runs ahead. Past some number of streams memory is saturated, and prefetches only cost.
LOOKAHEAD = 192
_PREFETCHED_STREAMS = 10
# A gang does more arithmetic for each word, so it prefetches all its streams, and not as far.
_GANG_LOOKAHEAD = 64
_LONG_SUM = 6  # terms


def render_step(target: Target, instruction: Instruction, bits: int = MAX_PRIME_BITS, gang: int = 1) -> str:
    """For primes below 2^`bits`. The function computes a `gang` of so many sums."""
    out = LlvmEmitter(target)
    parameters = "ptr noalias %record, ptr noalias %operands, i64 %count"
    terms = instruction.terms if isinstance(instruction, Dot) else ()
    if isinstance(instruction, Draw) or any(x.is_compact for _, factors in terms for x in factors):
        parameters += ", i64 %position, i64 %n"
    with out.function(ENTRY, parameters):
        match instruction:
            case Dot():
                _dot(_Loop(out, _interleave(target, instruction)), instruction, bits, gang)
            case Draw():
                draw(out, bits)
            case Round():
                _round(_Loop(out, target.interleave), instruction)
            case Transform(inverse):
                function, table = (out.pointer("%record", RECORD_CONSTANTS + 2 * inverse + k) for k in (0, 1))
                out.line(f"call void {function}(ptr %record, ptr {out.pointer('%operands', 0)}, ptr {table}, i64 1)")
    return out.text()


def _interleave(target: Target, dot: Dot) -> int:
    """A long sum does little but wait for its running total, so it takes more vectors at once.

    In doubles that pays for a basis conversion, and in integers for products with plaintexts. Mirrored ones leave too
    few registers for it.
    """
    form = Form.CANONICAL if target.floating else Form.RESIDUE
    is_long = sum(factors[0].form is form and not factors[-1].mirrored for _, factors in dot.terms) >= _LONG_SUM
    return min(target.interleave * (1 + is_long), (1 << MIN_LOG_N) // target.lanes)


def _is_stream(access: Access) -> bool:
    return access.form is Form.RESIDUE and not access.repeat and not access.permuted


class _Loop:
    """The operands of a loop over words, taken in order."""

    def __init__(self, out: LlvmEmitter, interleave: int) -> None:
        self.narrow, self.out, self.taken, self.index = out, out.widened(interleave), 0, ""
        self._destinations, self.prefetches, self.lookahead = [self._next()], False, LOOKAHEAD

    def add_destination(self) -> None:
        self._destinations.append(self._next())

    def _next(self) -> str:
        self.taken += 1
        return self.out.pointer("%operands", self.taken - 1)

    def factor(self, access: Access) -> Multiplicand:
        base = self._next()
        if access.form is Form.SCALAR:
            scalar = self.out.broadcast(base)
            return Multiplicand(access.form, lambda: scalar)
        return Multiplicand(
            access.form, cache(partial(self._load, access, base, *(self._next() for _ in range(2 * access.permuted))))
        )

    def _load(self, access: Access, base: str, *permutation: str) -> str:
        out = self.out
        words = self._gather(base, *permutation) if permutation else self._read(access, base)
        if access.bits:
            shift, count = access.bits
            words = out.integer("and", out.integer("lshr", words, shift), (1 << count) - 1)
        return words

    def _read(self, access: Access, base: str) -> str:
        out, kind = self.out, "i32" if access.packed else "i64"
        index = self._position if access.is_compact else self.index
        index, direction, is_backward = self._mirror if access.mirrored else (index, 1, None)
        address = out.value(
            f"getelementptr inbounds {kind}, ptr {base}, i64 {out.scalar('lshr', index, access.repeat)}"
        )
        if self.prefetches and _is_stream(access):
            self._prefetch(address, out.lanes >> access.packed, direction)
        words = out.load_lanes(address, [lane >> access.repeat for lane in range(out.lanes)], access.packed)
        if is_backward:
            reverse = out.shuffle(words, "poison", range(out.lanes)[::-1])
            words = out.value(f"select <{out.lanes} x i1> {is_backward}, {out.vector} {reverse}, {out.vector} {words}")
        return words

    @cached_property
    def _position(self) -> str:
        return self.out.scalar("add", "%position", self.index)

    @cached_property
    def _mirror(self) -> tuple[str, str, str]:
        """Where this vector lies in the first half of a palindrome, the direction as ±1, and whether that is −1."""
        out, position = self.out, self._position
        opposite = out.scalar("sub", out.scalar("sub", "%n", out.lanes), position)
        index = out.value(f"call i64 @llvm.umin.i64(i64 {position}, i64 {opposite})")
        sign = out.scalar("ashr", out.scalar("sub", opposite, position), 63)
        # A condition for each lane, because LLVM would branch on a single one.
        is_backward = out.value(f"icmp slt {out.vector} {out.spread(sign)}, zeroinitializer")
        return index, out.scalar("or", sign, 1), is_backward

    def _gather(self, base: str, indices: str, patterns: str) -> str:
        out, blocks = self.narrow, []
        first = out.scalar("udiv", self.index, out.lanes)
        for vector in range(self.out.lanes // out.lanes):
            source = out.value(f"load i64, ptr {out.address(indices, first, vector)}")
            pattern = out.scalar("mul", out.scalar("and", source, out.lanes - 1), out.lanes)
            block = out.address(base, out.scalar("and", source, -out.lanes))
            blocks.append(out.gather_block(block, out.address(patterns, pattern)))
            if vector * out.lanes % LINE_WORDS == 0:
                later = out.address(indices, first, vector + LOOKAHEAD // out.lanes)
                out.prefetch(base, out.value(f"load i64, ptr {later}"))
        return out.concatenate(blocks)

    def _prefetch(self, address: str, words: int, direction: int | str = 1) -> None:
        for offset in range(self.lookahead, self.lookahead + words, LINE_WORDS):
            self.out.prefetch(address, offset if direction == 1 else self.out.scalar("mul", direction, offset))

    def run(self, *bodies: Callable[[], str]) -> None:
        with self.out.loop("%count", self.out.lanes) as self.index:
            for destination, value in zip(self._destinations, [body() for body in bodies], strict=True):
                address = self.out.address(destination, self.index)
                self._prefetch(address, self.out.lanes)
                self.out.store(value, address)


def _dot(loop: _Loop, dot: Dot, bits: int, gang: int) -> None:
    streams = sum(_is_stream(access) for _, factors in dot.terms for access in factors)
    loop.prefetches = loop.out.lanes >= 4 and (gang > 1 or streams <= _PREFETCHED_STREAMS)
    loop.lookahead = _GANG_LOOKAHEAD if gang > 1 else LOOKAHEAD
    terms = [(negative, [loop.factor(access) for access in factors]) for negative, factors in dot.terms]
    field = arithmetic_of(loop.out.target)(loop.out, "%record", bits)
    bodies = [field.dot(terms, dot.result)]
    for _ in range(gang - 1):
        loop.add_destination()
        own = [
            (negative, [*first[:-1], loop.factor(factors[-1])])
            for (negative, first), (_, factors) in zip(terms, dot.terms, strict=True)
        ]
        bodies.append(field.dot(own, dot.result))
    loop.run(*bodies)


def _round(loop: _Loop, instruction: Round) -> None:
    out = loop.out
    pairs = [
        (loop.factor(Access(instruction.form)), loop.factor(Access(Form.SCALAR))) for _ in range(instruction.count)
    ]

    def double(word: Multiplicand) -> str:
        return word.fetch() if word.form is Form.CANONICAL else to_double(out, word.fetch())

    def body() -> str:
        products = (out.floating("fmul", double(word), by.fetch()) for word, by in pairs)
        return to_word(out, reduce(partial(out.floating, "fadd"), products))

    loop.run(body)
