"""Instruction selection: turns the expressions of one kernel into a few steps that every renderer knows.

Sums of products become multiply-accumulate steps with one reduction, and an automorphism folds into its reader's load.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ringloom.kernels import language as lang
from ringloom.support.bits import floor_log2

# Of one step: enough for a basis conversion, and few enough for the registers and the prefetcher.
MAX_TERMS = 16
_PARTIAL_SUMS = 4


class Form(StrEnum):
    """What the words at an address hold."""

    RESIDUE = "residue"  # integers in [0, q)
    SCALAR = "scalar"  # one residue for the whole limb
    WORD = "word"  # integers below 2^50
    CANONICAL = "canonical"  # a word as a double, for the renderers that compute in those
    TRANSFORM_INPUT = "transform input"  # in the renderer's own representation, like the next two
    INVERSE_INPUT = "inverse input"
    TRANSFORMED = "transformed"


# A long sum makes and hashes thousands of accesses, limbs and sources, which is much faster with tuples.
class Access(NamedTuple):
    """How a step reads one operand. Each stored value serves 2^`repeat` positions.

    `bits` is as in `Word`, and `mirrored` and `packed` are as in `Buffer`.
    """

    form: Form
    repeat: int = 0
    permuted: bool = False
    bits: tuple[int, int] | None = None
    mirrored: bool = False
    packed: bool = False

    @property
    def is_compact(self) -> bool:
        return self.mirrored or self.packed


@dataclass(frozen=True)
class Dot:
    """The sum of terms, each (negative, one or two factors). Its sources are the factors, in order."""

    terms: tuple[tuple[bool, tuple[Access, ...]], ...]
    result: Form

    @property
    def first_factors(self) -> tuple[bool, ...]:
        """For each source, whether it is the first of a product."""
        return tuple(at == 0 < len(factors) - 1 for _, factors in self.terms for at in range(len(factors)))


@dataclass(frozen=True)
class Round:
    """A `Quotient` of `count` words. Its sources alternate between a word and a `Reciprocal`."""

    count: int
    form: Form = Form.WORD


@dataclass(frozen=True)
class Transform:
    """An NTT of the step's destination, in place."""

    inverse: bool


@dataclass(frozen=True)
class Draw:
    """The residues of a `Uniform`. Its sources are what that is drawn from, and the constants 1 and 2^32."""


Instruction = Dot | Round | Transform | Draw


class Limb(NamedTuple):
    """A limb in a buffer: that of a fixed `row`, or of the kernel's own when that is None."""

    buffer: lang.Buffer
    part: int
    row: int | None = None


@dataclass(frozen=True, eq=False)
class Scratch:
    """A limb that lives only inside the kernel."""


@dataclass(frozen=True)
class Reciprocal:
    """The float64 1 / divisor."""

    divisor: int


Location = Limb | Scratch | lang.Constant | Reciprocal


class StepSource(NamedTuple):
    location: Location
    access: Access
    by: lang.Permutation | None = None


@dataclass(frozen=True)
class KernelStep:
    """One instruction over a limb. Equal instructions share machine code."""

    instruction: Instruction
    destination: Limb | Scratch
    sources: tuple[StepSource, ...] = ()

    @property
    def locations(self) -> tuple[Location, ...]:
        return (self.destination, *(source.location for source in self.sources))


# A stage is one transform, or steps that may run tile by tile: none reads another position of what the stage writes.
Stage = tuple[KernelStep, ...]
_Term = tuple[bool, tuple[lang.Expression, ...]]
_ARITHMETIC = (lang.Add, lang.Negate, lang.Multiply)


def select(stores: Sequence[tuple[Limb, lang.Expression]], n: int) -> tuple[Stage, ...]:
    """The stages that write each expression to its limb, for limbs of n words."""
    return _Selector(stores, n).stages()


class _Selector:
    def __init__(self, stores: Sequence[tuple[Limb, lang.Expression]], n: int) -> None:
        self.stores, self.n = stores, n
        self.order = lang.postorder(value for _, value in stores)
        self.uses = Counter(operand for node in self.order for operand in node.operands)
        self.uses.update(value for _, value in stores)
        self.homes = {value: limb for limb, value in stores}
        self.ready: dict[lang.Expression, StepSource] = {}
        self.done: list[list[KernelStep]] = [[]]

    def stages(self) -> tuple[Stage, ...]:
        # Each transform directly follows the steps that feed it, while their limb is still in cache. All the rest
        # then shares one last stage.
        for node in self.order:
            if isinstance(node, lang.Ntt | lang.InverseNtt):
                self._transform(node)
        for limb, value in self.stores:
            source = self._source(value)
            if source.location != limb:
                self._dot([(False, (source,))], limb)
        return tuple(tuple(stage) for stage in self.done if stage)

    def _transform(self, node: lang.Ntt | lang.InverseNtt) -> None:
        inverse, value, scratch = isinstance(node, lang.InverseNtt), node.value, Scratch()
        terms = self._terms(value) if self._absorbed(value) else [(False, (value,))]
        form = Form.INVERSE_INPUT if inverse else Form.TRANSFORM_INPUT
        self._dot([(negative, tuple(map(self._source, factors))) for negative, factors in terms], scratch, form)
        self.done += [[KernelStep(Transform(inverse), scratch)], []]
        self.ready[node] = StepSource(scratch, Access(Form.TRANSFORMED))

    def _absorbed(self, node: lang.Expression) -> bool:
        return isinstance(node, _ARITHMETIC) and self.uses[node] == 1

    def _terms(self, root: lang.Expression) -> list[_Term]:
        """`root` as a signed sum of products, through every node that nothing else uses."""
        terms: list[_Term] = []
        stack = [(False, root)]
        while stack:
            negative, node = stack.pop()
            if node is not root and not self._absorbed(node):
                terms.append((negative, (node,)))
            elif isinstance(node, lang.Multiply):
                terms.append((negative, node.operands))
            else:
                stack.extend((negative ^ isinstance(node, lang.Negate), x) for x in reversed(node.operands))
        return terms

    def _source(self, root: lang.Expression) -> StepSource:
        stack = [root]
        while stack:
            node = stack[-1]
            if node in self.ready:
                stack.pop()
                continue
            terms = self._terms(node) if isinstance(node, _ARITHMETIC) else [(False, node.operands)]
            if missing := [x for _, factors in terms for x in factors if x not in self.ready]:
                stack.extend(reversed(missing))
            else:
                self.ready[node] = self._emit(node, [(s, tuple(self.ready[x] for x in xs)) for s, xs in terms])
        return self.ready[root]

    def _emit(self, node: lang.Expression, terms: list[tuple[bool, tuple[StepSource, ...]]]) -> StepSource:
        match node:
            case lang.Constant():
                return StepSource(node, Access(Form.SCALAR))
            case lang.Load(buffer, part):
                access = Access(Form.RESIDUE, self._repeat(buffer), mirrored=buffer.mirrored, packed=buffer.packed)
                return StepSource(Limb(buffer, part), Access(Form.SCALAR) if buffer.width == 1 else access)
            case lang.Word(buffer, part, row, bits):
                return StepSource(Limb(buffer, part, row), Access(Form.WORD, self._repeat(buffer), bits=bits))
            case lang.Uniform(buffer, part):
                limb, sources = Scratch(), (StepSource(Limb(buffer, part), Access(Form.SCALAR)), *terms[0][1])
                self.done[-1].append(KernelStep(Draw(), limb, sources))
                return StepSource(limb, Access(Form.RESIDUE))
            case lang.Permute():
                return self._permute(terms[0][1][0], node.by)
            case lang.Quotient():
                reciprocals = (StepSource(Reciprocal(d), Access(Form.SCALAR)) for d in node.divisors)
                sources = tuple(x for pair in zip(terms[0][1], reciprocals, strict=True) for x in pair)
                self.done[-1].append(KernelStep(Round(len(node.words)), self.homes[node], sources))
                return StepSource(self.homes[node], Access(Form.WORD))
        return self._dot(terms, self.homes.get(node) or Scratch())

    def _repeat(self, buffer: lang.Buffer) -> int:
        return floor_log2(self.n // buffer.width) - buffer.mirrored - buffer.packed

    def _permute(self, source: StepSource, by: lang.Permutation) -> StepSource:
        if source.access.form is Form.SCALAR:
            return source
        if source.access.permuted or source.access.repeat or source.access.is_compact:
            source = self._dot([(False, (source,))], Scratch())
        if any(step.destination == source.location for step in self.done[-1]):
            self.done.append([])
        return StepSource(source.location, source.access._replace(permuted=True), by)

    def _dot(
        self, terms: list[tuple[bool, tuple[StepSource, ...]]], destination: Limb | Scratch, form: Form = Form.RESIDUE
    ) -> StepSource:
        # Narrow factors stream nothing from memory, so a step with those has room for twice the terms, and the last
        # one for the sums of the steps before it.
        is_narrow = any(x.access.repeat for x in terms[len(terms) // 2][1])
        while len(terms) > MAX_TERMS + _PARTIAL_SUMS * is_narrow:
            size = min(MAX_TERMS if is_narrow else MAX_TERMS // 2, (len(terms) + 1) // 2)
            terms = [*terms[size:], (False, (self._dot(terms[:size], Scratch()),))]
        # In a fixed order, sums that differ only in the order of their terms share machine code.
        terms = sorted(terms, key=lambda term: (term[0], [x.access.form for x in term[1]]))
        instruction = Dot(tuple((negative, tuple(x.access for x in factors)) for negative, factors in terms), form)
        self.done[-1].append(KernelStep(instruction, destination, tuple(x for _, factors in terms for x in factors)))
        return StepSource(destination, Access(Form.RESIDUE))
