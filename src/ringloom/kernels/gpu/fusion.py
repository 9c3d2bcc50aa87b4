"""Bundles the steps of a launch into GPU kernels, so that what they share stays in registers.

A CPU runs a whole limb in its cache. A GPU spreads it over many programs, which meet only between kernels: at each
pass of a transform, and before a permuted load. Within those limits a step joins the kernel before it if it reads a
value that the kernel has at hand. So a basis conversion runs inside the first pass of its transform, a division's
correction inside the last, and both halves of a key product share one load of each digit.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ringloom.kernels import language as lang
from ringloom.kernels.gpu import kernel as gpu
from ringloom.kernels.plan import Launch
from ringloom.kernels.selection import Access, Dot, Form, Limb, Reciprocal, Round, Scratch, StepSource, Transform

# Limbs that one kernel may load. This bounds its registers and its compile time; a single step may exceed it.
_MAX_LOADS = 24
_MAX_STEPS = 6
# Limbs that the step before a pass may load. A thread has four times the words there, and soon 160 registers.
_MAX_PROLOGUE = 5
# Factors of a step that follows a pass. A longer one would make a rare kernel, and a transform is slow to compile.
_MAX_EPILOGUE = 4


@dataclass(frozen=True)
class Montgomery:
    """A constant times 2^64."""

    constant: lang.Constant


@dataclass(frozen=True)
class Twiddles:
    inverse: bool


Slot = Limb | Scratch | lang.Permutation | lang.Constant | Montgomery | Reciprocal | Twiddles


@dataclass(frozen=True)
class Fused:
    """A kernel, with what its record's slots hold. It may run once all kernels of lower `wave` in its launch have."""

    kernel: gpu.Kernel
    slots: tuple[Slot, ...]
    wave: int


@dataclass(frozen=True)
class _Step:
    instruction: Dot | Round | gpu.ButterflyPass
    destination: Limb | Scratch
    sources: tuple[StepSource, ...]

    @property
    def limbs(self) -> list[StepSource]:
        return [source for source in self.sources if source.access.form is not Form.SCALAR]

    @property
    def feeds_transform(self) -> bool:
        return isinstance(self.instruction, Dot) and self.instruction.result is not Form.RESIDUE


@dataclass
class _Bundle:
    steps: list[_Step] = field(default_factory=list)
    written: set[Hashable] = field(default_factory=set)
    loaded: set[StepSource] = field(default_factory=set)

    def loads(self, step: _Step) -> set[StepSource]:
        return {source for source in step.limbs if source.location not in self.written}

    def accepts(self, step: _Step) -> bool:
        last = self.steps[-1]
        if isinstance(step.instruction, gpu.ButterflyPass):
            return last.feeds_transform and len(last.limbs) <= _MAX_PROLOGUE
        if step.feeds_transform or any(x.by and x.location in self.written for x in step.limbs):
            return False
        if any(isinstance(other.instruction, gpu.ButterflyPass) for other in self.steps):
            transformed = {x.location for x in step.limbs if x.access.form is Form.TRANSFORMED}
            return transformed == {last.destination} and len(step.sources) <= _MAX_EPILOGUE
        related = any(x.location in self.written or x in self.loaded for x in step.limbs)
        return related and len(self.steps) < _MAX_STEPS and len(self.loaded | self.loads(step)) <= _MAX_LOADS

    def add(self, step: _Step) -> None:
        self.loaded |= self.loads(step)
        self.written.add(step.destination)
        self.steps.append(step)


def fuse(launch: Launch, log_n: int, tiling: gpu.Tiling) -> list[Fused]:
    bundles: list[_Bundle] = []
    for step in _steps(launch, log_n, tiling):
        if not bundles or not bundles[-1].accepts(step):
            bundles.append(_Bundle())
        bundles[-1].add(step)
    last_load: dict[Hashable, int] = {x.location: index for index, bundle in enumerate(bundles) for x in bundle.loaded}
    waves: dict[Hashable, int] = {}
    fused = []
    for index, bundle in enumerate(bundles):
        wave = 1 + max((waves.get(source.location, -1) for source in bundle.loaded), default=-1)
        waves.update(dict.fromkeys(bundle.written, wave))
        stored = {x for x in bundle.written if isinstance(x, Limb) or last_load.get(x, -1) > index}
        builder = _Builder()
        final = {step.destination: step for step in bundle.steps}
        for step in bundle.steps:
            builder.add(step, step.destination in stored and final[step.destination] is step)
        kernel = gpu.Kernel(log_n, tiling, tuple(builder.operations), len(gpu.PRIME_CONSTANTS) + len(builder.slots))
        fused.append(Fused(kernel, tuple(builder.slots), wave))
    return fused


def _steps(launch: Launch, log_n: int, tiling: gpu.Tiling) -> Iterator[_Step]:
    for step in launch.steps:
        if isinstance(step.instruction, Transform):
            itself = StepSource(step.destination, Access(Form.TRANSFORMED))
            for geometry in gpu.passes(log_n, tiling, step.instruction.inverse):
                yield _Step(geometry, step.destination, (itself,))
        else:
            assert isinstance(step.instruction, Dot | Round), "this device has no drawing lanes"
            yield _Step(step.instruction, step.destination, step.sources)


class _Builder:
    def __init__(self) -> None:
        self.operations: list[tuple[gpu.Sum | gpu.RoundedSum | gpu.Butterflies, int | None]] = []
        self.slots: dict[Slot, int] = {}
        self._registers: dict[Hashable, gpu.Register] = {}

    def add(self, step: _Step, stored: bool) -> None:
        operation: gpu.Sum | gpu.RoundedSum | gpu.Butterflies
        match step.instruction:
            case Dot():
                operation = self._sum(step.instruction, iter(step.sources))
            case Round():
                operands = [self._operand(source) for source in step.sources]
                operation = gpu.RoundedSum(tuple(zip(operands[::2], operands[1::2], strict=True)))
            case gpu.ButterflyPass(inverse=inverse) as geometry:
                operation = gpu.Butterflies(geometry, self._operand(step.sources[0]), self._slot(Twiddles(inverse)))
        self._registers[step.destination] = gpu.Register(len(self.operations))
        self.operations.append((operation, self._slot(step.destination) if stored else None))

    def _slot(self, content: Slot) -> int:
        return self.slots.setdefault(content, len(gpu.PRIME_CONSTANTS) + len(self.slots))

    def _operand(self, source: StepSource) -> gpu.Operand:
        if isinstance(source.location, lang.Constant | Reciprocal):
            return gpu.Literal(self._slot(source.location))
        if source.location in self._registers:
            return self._registers[source.location]
        return gpu.StoredLimb(self._slot(source.location), source.access, self._slot(source.by) if source.by else None)

    def _sum(self, dot: Dot, sources: Iterator[StepSource]) -> gpu.Sum:
        terms = [
            (negative, sorted((next(sources) for _ in factors), key=lambda x: isinstance(x.location, lang.Constant)))
            for negative, factors in dot.terms
        ]
        prescaled = all(isinstance(factors[1].location, lang.Constant) for _, factors in terms if len(factors) == 2)

        def operands(factors: list[StepSource]) -> tuple[gpu.Operand, ...]:
            if prescaled and len(factors) == 2 and isinstance(constant := factors[1].location, lang.Constant):
                return self._operand(factors[0]), gpu.Literal(self._slot(Montgomery(constant)))
            return tuple(map(self._operand, factors))

        return gpu.Sum(tuple((negative, operands(factors)) for negative, factors in terms), prescaled, dot.result)
