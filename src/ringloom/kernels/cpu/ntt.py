"""Renders the negacyclic NTT and its inverse, in place on one limb.

Cooley-Tukey forward and Gentleman-Sande back, with the twist merged into the twiddles (Longa and Naehrig 2016).
A pass holds several butterfly layers in registers, and passes recurse depth first so that a block stays in cache.
The layers inside a vector run on pairs of vectors, each after a perfect shuffle (Pease 1968). One more shuffle
restores the plain bit-reversed order, which is therefore the same for every lane width.
"""

from dataclasses import astuple, dataclass, replace
from functools import partial

from ringloom.kernels.cpu.arithmetic import Arithmetic, Register, arithmetic_of, envelope
from ringloom.kernels.cpu.emitter import ENTRY, LINE_WORDS, LlvmEmitter
from ringloom.kernels.cpu.targets import Target
from ringloom.support.bits import floor_log2

_PARAMETERS = "ptr noalias %record, ptr noalias %x, ptr noalias %twiddles, i64 %node"
# About as many leaves, and words of the outermost pass, as run while memory answers.
_LEAVES_AHEAD, _WORDS_AHEAD = 6, 64


@dataclass(frozen=True)
class NttSchedule:
    """How many butterfly layers run between whole vectors: in each pass, and in the innermost one."""

    pass_layers: int = 3
    leaf_layers: int = 4


SCHEDULES = {astuple(each): each for each in (NttSchedule(), NttSchedule(3, 2), NttSchedule(2, 3), NttSchedule(2, 2))}


def render_ntt(target: Target, log_n: int, bits: int, inverse: bool, schedule: NttSchedule) -> str:
    """A function (record, limb, twiddles, 1). `twiddles` holds the planes of the table, N words each."""
    return _Renderer(target, log_n, bits, inverse, schedule).render()


class _Renderer:
    def __init__(self, target: Target, log_n: int, bits: int, inverse: bool, schedule: NttSchedule) -> None:
        self.out, self.log_n, self.bits, self.inverse = LlvmEmitter(target), log_n, bits, inverse
        self.lane_layers = floor_log2(target.lanes)
        leaf = min(log_n, self.lane_layers + schedule.leaf_layers)
        # (log of the block size, layers between whole vectors), from the leaf outwards.
        self.passes = [(leaf, leaf - self.lane_layers)]
        while (size := self.passes[-1][0]) < log_n:
            layers = min(schedule.pass_layers, log_n - size)
            self.passes.append((size + layers, layers))

    def render(self) -> str:
        known = Register("", arithmetic_of(self.out.target).input_bounds[self.inverse])
        for size, layers in self.passes if self.inverse else reversed(self.passes):
            with self.out.function(self._name(size), _PARAMETERS):
                emit = self._leaf if size == self.passes[0][0] else self._pass
                known = emit(size, layers, known)
        return self.out.text()

    def _name(self, size: int) -> str:
        return ENTRY if size == self.log_n else f"@block{size}"

    def _arithmetic(self, out: LlvmEmitter) -> Arithmetic:
        return arithmetic_of(out.target)(out, "%record", self.bits)

    def _pass(self, size: int, layers: int, known: Register) -> Register:
        stride = 1 << (size - layers)
        out = self.out.widened(min(self.out.target.interleave, stride // self.out.lanes))
        if self.inverse:
            self._recurse(size, layers)
        field = self._arithmetic(out)
        twiddles = self._shared_twiddles(field, layers)
        with out.loop(stride, out.lanes) as index:
            addresses = [out.address("%x", index, stride * k) for k in range(1 << layers)]
            values = self._load(field, addresses, known, size)
            for address in addresses if size == self.log_n else ():
                out.prefetch(address, _WORDS_AHEAD)
            self._vector_layers(field, values, twiddles)
            known = self._store(field, values, addresses, last=self.inverse and size == self.log_n)
        if not self.inverse:
            self._recurse(size, layers)
        return known

    def _recurse(self, size: int, layers: int) -> None:
        out, smaller = self.out, size - layers
        first = out.scalar("shl", "%node", layers)
        with out.loop(1 << layers, 1) as child:
            block, node = out.address("%x", out.scalar("shl", child, smaller)), out.scalar("add", first, child)
            out.line(f"call void {self._name(smaller)}(ptr %record, ptr {block}, ptr %twiddles, i64 {node})")

    def _leaf(self, size: int, layers: int, known: Register) -> Register:
        out, field = self.out, self._arithmetic(self.out)
        addresses = [out.address("%x", out.lanes * k) for k in range(1 << layers)]
        values = self._load(field, addresses, known, size)
        self._prefetch_twiddles(size)
        if self.inverse:
            self._lane_layers(field, values, layers)
        self._vector_layers(field, values, self._shared_twiddles(field, layers))
        if not self.inverse:
            self._lane_layers(field, values, layers)
        return self._store(field, values, addresses, last=not self.inverse or size == self.log_n)

    def _prefetch_twiddles(self, layers: int) -> None:
        """Those of a later leaf. A table is as large as a limb, and each of its layers is a stream of its own."""
        out = self.out
        later = out.scalar("add", "%node", _LEAVES_AHEAD)
        for layer in range(floor_log2(LINE_WORDS) - 1, layers):
            first, is_shared = out.scalar("shl", later, layer), layer < layers - self.lane_layers
            for plane in range(2 if is_shared and not out.target.floating else 1):
                for offset in range(0, 1 << layer, LINE_WORDS):
                    out.prefetch("%twiddles", out.scalar("add", first, offset + (plane << self.log_n)))

    def _load(self, field: Arithmetic, addresses: list[str], known: Register, size: int) -> list[Register]:
        values = [replace(known, register=field.out.load(address)) for address in addresses]
        if size == self.log_n and not self.inverse:
            values = field.raised(values, self.log_n)
        return values

    def _store(self, field: Arithmetic, values: list[Register], addresses: list[str], *, last: bool) -> Register:
        if self.inverse and not last:
            # Sums double at each layer. Reducing the few largest lets the next pass run without any reduction.
            limit = max(field.reduced_bound, field.headroom / 8)
            values = [field.shrink(x) if x.bound > limit else x for x in values]
        for value, address in zip(values, addresses, strict=True):
            field.out.store(field.transformed(value) if last else value.register, address)
        return envelope(values)

    def _twiddle(self, field: Arithmetic, layer: int, first: int, count: int) -> tuple[str, ...]:
        """`count` twiddles from number `first` of those `layer` layers below %node, repeated across the lanes."""
        out = field.out
        address = out.address("%twiddles", out.scalar("shl", "%node", layer), first)
        lanes = [lane % count for lane in range(out.lanes)]
        return field.twiddle(
            lambda plane: out.load_lanes(out.address(address, plane << self.log_n), lanes), shared=count == 1
        )

    def _shared_twiddles(self, field: Arithmetic, layers: int) -> list[list[tuple[str, ...]]]:
        return [[self._twiddle(field, layer, k, 1) for k in range(1 << layer)] for layer in range(layers)]

    def _vector_layers(self, field: Arithmetic, values: list[Register], twiddles: list[list[tuple[str, ...]]]) -> None:
        for layer in reversed(twiddles) if self.inverse else twiddles:
            half = len(values) // len(layer) // 2
            for group, twiddle in enumerate(layer):
                for i in range(2 * half * group, 2 * half * group + half):
                    values[i], values[i + half] = self._butterfly(field, values[i], values[i + half], twiddle)

    def _lane_layers(self, field: Arithmetic, values: list[Register], above: int) -> None:
        if not self.lane_layers:
            return
        pairs = [self._shuffle(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
        for layer in reversed(range(self.lane_layers)) if self.inverse else range(self.lane_layers):
            count = 2 << layer
            twiddle = partial(self._twiddle, field, above + layer)
            pairs = [self._butterfly(field, *pair, twiddle(k * count, count)) for k, pair in enumerate(pairs)]
            pairs = [self._shuffle(*pair) for pair in pairs]
        values[:] = [value for pair in pairs for value in pair]

    def _shuffle(self, a: Register, b: Register) -> tuple[Register, Register]:
        """Interleaves two vectors; for the inverse, undoes that."""
        lanes = self.out.lanes
        if self.inverse:
            order = [*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)]
        else:
            order = [lane + side for lane in range(lanes) for side in (0, lanes)]
        mixed = envelope((a, b))
        low, high = (self.out.shuffle(a.register, b.register, half) for half in (order[:lanes], order[lanes:]))
        return replace(mixed, register=low), replace(mixed, register=high)

    def _butterfly(
        self, field: Arithmetic, x: Register, y: Register, twiddle: tuple[str, ...]
    ) -> tuple[Register, Register]:
        return (field.inverse_butterfly if self.inverse else field.butterfly)(x, y, twiddle)
