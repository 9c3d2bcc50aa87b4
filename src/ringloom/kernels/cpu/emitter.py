"""Writes LLVM IR for vectors of 64-bit words."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ringloom.kernels.cpu.targets import Target

# The compiler gives the function of this name a name of its own.
ENTRY = "@entry"
LINE_WORDS = 8  # in a cache line


class LlvmEmitter:
    """Collects the text of one module. Every value is a vector of i64, and floating-point instructions cast it."""

    def __init__(self, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.vector = f"<{self.lanes} x i64>"
        self._doubles = f"<{self.lanes} x double>"
        self._lines: list[str] = []

    def widened(self, count: int) -> "LlvmEmitter":
        """Writes to the same module in vectors of `count` registers, whose instructions then alternate."""
        wide = LlvmEmitter(replace(self.target, lanes=self.lanes * count))
        wide._lines = self._lines
        return wide

    def in_registers(self, intrinsic: str, lanes: int, *arguments: str) -> str:
        """Calls an intrinsic that exists only for vectors of so many `lanes`."""
        if lanes == self.lanes:
            return self.call(intrinsic, *arguments)
        narrow = LlvmEmitter(replace(self.target, lanes=lanes))
        narrow._lines = self._lines
        parts = (
            [self.shuffle(x, "poison", range(at, at + lanes)) for x in arguments] for at in range(0, self.lanes, lanes)
        )
        return narrow.concatenate([narrow.call(intrinsic, *part) for part in parts])

    def concatenate(self, vectors: Sequence[str]) -> str:
        lanes = self.lanes
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors, lanes = [self.shuffle(a, b, range(2 * lanes), f"<{lanes} x i64>") for a, b in pairs], 2 * lanes
        return vectors[0]

    def text(self) -> str:
        return "\n".join(self._lines)

    def line(self, text: str) -> None:
        self._lines.append(text)

    def value(self, text: str) -> str:
        name = f"%v{len(self._lines)}"
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def function(self, name: str, parameters: str) -> Iterator[None]:
        linkage = "" if name == ENTRY else "internal "
        # Without a frame pointer, LLVM spills vectors to unaligned places.
        attributes = 'nounwind "frame-pointer"="all" "min-legal-vector-width"="512"'
        self.line(f"define {linkage}void {name}({parameters}) {attributes} {{")
        yield
        self.line("ret void }")

    @contextmanager
    def loop(self, stop: int | str, step: int) -> Iterator[str]:
        """Runs its body for 0, step, ... below `stop`, which must be positive. The body may not branch."""
        tag = f"loop{len(self._lines)}"
        self.line(f"br label %{tag}.before\n{tag}.before:\nbr label %{tag}\n{tag}:")
        index = self.value(f"phi i64 [0, %{tag}.before], [%{tag}.next, %{tag}]")
        yield index
        self.line(f"%{tag}.next = add nuw nsw i64 {index}, {step}")
        self.line(f"br i1 {self.value(f'icmp ult i64 %{tag}.next, {stop}')}, label %{tag}, label %{tag}.after")
        self.line(f"{tag}.after:")

    def scalar(self, opcode: str, a: str | int, b: str | int) -> str:
        return self.value(f"{opcode} i64 {a}, {b}")

    def address(self, base: str, *offsets: str | int) -> str:
        for offset in offsets:
            base = self.value(f"getelementptr inbounds i64, ptr {base}, i64 {offset}")
        return base

    def pointer(self, base: str, index: int) -> str:
        return self.value(f"load ptr, ptr {self.address(base, index)}")

    def load(self, address: str) -> str:
        return self.value(f"load {self.vector}, ptr {address}, align 8")

    def load_lanes(self, address: str, lanes: Sequence[int], packed: bool = False) -> str:
        """A vector whose lane i is the word `lanes[i]` past an address, or if `packed`, that value of 32 bits."""
        count = max(lanes) + 1
        kind = f"<{count} x i64>"
        if packed:
            values = self.value(f"load <{count} x i32>, ptr {address}, align 4")
            loaded = self.value(f"zext <{count} x i32> {values} to {kind}")
        else:
            loaded = self.value(f"load {kind}, ptr {address}, align 8")
        return self.shuffle(loaded, "poison", lanes, kind)

    def broadcast(self, address: str) -> str:
        return self.load_lanes(address, [0] * self.lanes)

    def spread(self, scalar: str) -> str:
        first = self.value(f"insertelement {self.vector} poison, i64 {scalar}, i32 0")
        return self.shuffle(first, "poison", [0] * self.lanes)

    def store(self, value: str, address: str) -> None:
        self.line(f"store {self.vector} {value}, ptr {address}, align 8")

    def prefetch(self, base: str, offset: str | int) -> None:
        address = self.value(f"getelementptr i64, ptr {base}, i64 {offset}")
        self.line(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 3, i32 1)")

    def shuffle(self, a: str, b: str, lanes: Sequence[int], kind: str | None = None) -> str:
        mask, kind = ", ".join(f"i32 {lane}" for lane in lanes), kind or self.vector
        return self.value(f"shufflevector {kind} {a}, {kind} {b}, <{len(lanes)} x i32> <{mask}>")

    def gather_block(self, block: str, pattern: str) -> str:
        """A vector whose lane i is word `pattern[i]` of a block; the pattern is as `lane_pattern` wrote it."""
        if self.lanes == 8 and "avx512f" in self.target.features:
            return self.call("x86.avx512.permvar.di.512", self.load(block), self.load(pattern))
        if self.target.name == "avx2":
            halves = [self.value(f"load <8 x i32>, ptr {address}, align 8") for address in (block, pattern)]
            moved = self.value(f"call <8 x i32> @llvm.x86.avx2.permd(<8 x i32> {halves[0]}, <8 x i32> {halves[1]})")
            return self.value(f"bitcast <8 x i32> {moved} to {self.vector}")
        result = "poison"
        for lane in range(self.lanes):
            index = self.value(f"load i64, ptr {self.address(pattern, lane)}")
            word = self.value(f"load i64, ptr {self.address(block, index)}")
            result = self.value(f"insertelement {self.vector} {result}, i64 {word}, i32 {lane}")
        return result

    @staticmethod
    def splat(word: int) -> str:
        return f"splat (i64 {word})"

    def integer(self, opcode: str, a: str, b: str | int) -> str:
        return self.value(f"{opcode} {self.vector} {a}, {self.splat(b) if isinstance(b, int) else b}")

    def call(self, intrinsic: str, *arguments: str) -> str:
        return self.value(f"call {self.vector} @llvm.{intrinsic}({', '.join(f'{self.vector} {x}' for x in arguments)})")

    def floating(self, opcode: str, *arguments: str) -> str:
        """fadd, fsub, fmul, fneg, fma or roundeven, on the doubles whose bits the arguments hold."""
        kind = self._doubles
        doubles = [self.value(f"bitcast {self.vector} {x} to {kind}") for x in arguments]
        if opcode in ("fma", "roundeven"):
            operands = ", ".join(f"{kind} {x}" for x in doubles)
            result = self.value(f"call {kind} @llvm.{opcode}.v{self.lanes}f64({operands})")
        else:
            result = self.value(f"{opcode} {kind} {', '.join(doubles)}")
        return self.value(f"bitcast {kind} {result} to {self.vector}")


def lane_pattern(target: Target, lane: int) -> int:
    """The word that makes `gather_block` pick a lane. AVX2 moves 32-bit halves, so there it names two."""
    return 2 * lane + ((2 * lane + 1) << 32) if target.name == "avx2" else lane
