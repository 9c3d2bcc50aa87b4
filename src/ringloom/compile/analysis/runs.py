"""Runs a program on samples, through every step of its feedback, in pieces that fit in memory."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from ringloom.compile.analysis.convergence import LONG_LOOP, ConvergenceFinder
from ringloom.compile.analysis.depths import times_run
from ringloom.compile.analysis.evaluate import Evaluator, Functions, Watch
from ringloom.compile.analysis.margins import ENOUGH_SAMPLES
from ringloom.compile.ops.one_hot import LONG_ONE_HOT
from ringloom.compile.tensor import records
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.interval import UNBOUNDED
from ringloom.compile.tensor.request import Calibration, Request, Samples
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import shape_of, values_of
from ringloom.ir import Program
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.dialects import core, logical, semantic
from ringloom.ir.dialects.tensor import LinearOp, OneHotOp
from ringloom.ir.locations import source_of
from ringloom.ir.rewriting import definer, producer
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation
from ringloom.support.errors import PlanningError
from ringloom.support.progress import announce

# Work is counted in tensor elements, summed over a program's values. One piece holds this many, 64 MB of float64.
_PIECE = 2**23
# No one value of a piece has more. A larger one leaves the processor's cache, and takes fresh pages from the system.
_LARGEST_VALUE = 2**19
# From this work on, a program with a loose tolerance runs its weights in single precision.
_LARGE = 2**22
SURVEY_WORK = 2**26
"""The work allowed for a run on the samples that only chooses between algorithms."""
# The samples that go through all the steps of feedback take this much between them.
_CHAINS = 2**28
# The work of a loop whose length is not known counts so many rounds.
_ASSUMED_ROUNDS = 16
# With public control flow the samples run one by one, so a search takes no more than these.
_SINGLE_SAMPLES = 64
# A sum below this share of its terms is within some hundred roundings of float64.
_RESIDUE = 1e-13
CHAINED = 2
"""The first so many samples go through all the steps of feedback, whatever that costs."""


class CalibrationRuns:
    """The program of a compilation, or another that stands for it, on the compilation's typical samples."""

    def __init__(self, compilation: Compilation, program: Program | None = None, materials: Materials | None = None):
        if program is None:
            program, materials = compilation.program, compilation.material_bindings
        elif not materials:
            materials = {}
        self.request, self.signature = records.read(compilation, Request), records.read(compilation, Signature)
        self.calibration = records.read(compilation, Calibration)
        self.samples = self.calibration.typical
        self.shares = torch.zeros(len(self.samples), dtype=torch.float64)
        """After a `survey`, the share of the allowed error by which the program misses each sample."""
        self.materials, self.evaluator = materials, Evaluator(program, materials)
        self.block = self.evaluator.block
        self._load = Load.of(self.block)
        self.work, self.branches = self._load.work * self.request.calls, self._load.branches
        self.evaluator.single = self.work > _LARGE and self.request.is_loose
        if any(isinstance(op, scf.ForOp) and (rounds_of(op) or 0) >= LONG_LOOP for op in self.block.walk()):
            plain, finder = self.evaluator, ConvergenceFinder(program, materials)
            self.evaluator = finder
            for runs in self.with_extremes():
                for numbers, calls in runs.every():
                    runs.run(numbers, calls=calls)
            self.evaluator, plain.shortened = plain, finder.needed

    @property
    def is_undersampled(self) -> bool:
        """Whether the samples say little about where in its interval a value will lie."""
        return self.request.proven or len(self.samples) < ENOUGH_SAMPLES

    def on(self, samples: Samples) -> Self:
        other = copy.copy(self)
        other.samples, other.shares = samples, torch.zeros(len(samples), dtype=torch.float64)
        return other

    def with_extremes(self) -> list[Self]:
        """These runs, and those on the extreme samples if there are any."""
        return [self, self.on(self.calibration.extremes)] if self.calibration.extremes else [self]

    def pieces(self, work: int, most: int = 2**20, least: int = 1, fewest: int = 1) -> Iterator[Tensor]:
        """The numbers of as many evenly spread samples as `work` allows, and of `fewest` whatever they cost.

        They repeat to make up `least`, if the work allows that. Once a survey has shown which samples errors move
        most, it takes those.
        """
        total = len(self.samples)
        count = max(
            min(total, fewest),
            min(max(total, least), work // self.work, _SINGLE_SAMPLES if self.branches else most, most),
        )
        if count < total and self.shares.any():
            return self.split(self.shares.argsort(descending=True, stable=True)[:count])
        return self.split(torch.arange(count) * total // count)

    def split(self, numbers: Tensor, calls: int | None = None, copies: int = 1) -> Iterator[Tensor]:
        """Pieces that fit in memory when so many `copies` of each sample run side by side."""
        return iter(numbers.split(self._load.samples(calls or self.request.calls, copies)) if len(numbers) else ())

    def every(self) -> Iterator[tuple[Tensor, int]]:
        """All the samples, and the calls to make on each piece. Only some go on through the steps of feedback."""
        numbers, calls = torch.arange(len(self.samples)), self.request.calls
        chained = (numbers < CHAINED) | torch.isin(numbers, torch.cat(list(self.pieces(_CHAINS)))) | (calls == 1)
        yield from ((piece, calls) for piece in self.split(numbers[chained]))
        yield from ((piece, 1) for piece in self.split(numbers[~chained], 1))

    def run(
        self, numbers: Tensor, watch: Watch | None = None, functions: Functions | None = None, calls: int | None = None
    ) -> list[Tensor]:
        """Each result in the user's units, of shape [samples, calls, *shape]."""
        fed: dict[int, Tensor] = {}
        done = []
        for call in range(calls or self.request.calls):
            announce()
            chosen = following(numbers, call, len(self.samples))
            inputs = [
                fed[at] / argument.unit if at in fed else x.index_select(0, chosen).double().div_(argument.unit)
                for at, (x, argument) in enumerate(zip(self.samples.inputs, self.signature.arguments, strict=True))
            ]
            # A guard's evidence comes last, and is left out.
            results = zip(self.evaluator.run(inputs, watch, functions), self.signature.results, strict=False)
            done.append([value * result.unit for value, result in results])
            fed = {position: done[-1][output] for output, position in self.request.feedback.items()}
        return [torch.stack(values, 1) for values in zip(*done, strict=True)]

    def observe(
        self,
        pieces: Iterable[Tensor],
        values: Set[SSAValue],
        keep: Callable[[Tensor], Tensor],
        functions: Functions | None = None,
    ) -> dict[SSAValue, Tensor]:
        """The rows that `keep` makes of each of the `values`, each time that a run on the `pieces` computes it."""
        found: dict[SSAValue, list[Tensor]] = {}

        def watch(value: SSAValue, x: Tensor) -> Tensor:
            if value in values:
                found.setdefault(value, []).append(keep(x))
            return x

        for numbers in pieces:
            self.run(numbers, watch, functions)
        return {value: torch.cat(parts) for value, parts in found.items()}

    def errors(self, numbers: Tensor, results: list[Tensor]) -> list[Tensor]:
        """How far what `run` gave lies from the function's results, as [samples, *shape]. NaN counts as infinite."""
        errors = []
        for got, known in zip(results, self.samples.results, strict=True):
            got = got[:, [0, -1]] if got.shape[1] > 1 else got
            expected = known[numbers, : got.shape[1]]
            errors.append((got - expected).abs().nan_to_num(math.inf, math.inf).where(~expected.isnan(), 0).amax(1))
        return errors


def by_rows(x: Tensor, rows: int) -> Tensor:
    """A value as [observations, elements]. If its first axis has so many `rows`, each is an observation."""
    return x.reshape(len(x) * (rows if x.shape[1:2] == (rows,) else 1), -1)


def following(numbers: Tensor, call: int, total: int) -> Tensor:
    """The samples whose inputs a later call takes where nothing is fed back.

    An odd-numbered sample keeps its own inputs. An even-numbered one moves on by one sample with each call.
    """
    return (numbers + call * (1 - numbers % 2)) % total


class Load(NamedTuple):
    """What one call on one sample takes: its `work`, and the elements of its `largest` value."""

    work: int
    largest: int
    branches: bool

    @classmethod
    def of(cls, block: Block) -> Self:
        branches = any(isinstance(op, scf.IfOp | scf.WhileOp) for op in block.walk())
        return cls(work_of(block), max(map(_elements, values_of(block))), branches)

    def samples(self, calls: int = 1, copies: int = 1) -> int:
        """How many samples make a piece, if each goes through so many `calls` in so many `copies`."""
        fitting = min(_PIECE // (self.work * calls), _LARGEST_VALUE // (self.largest * copies))
        return 1 if self.branches else max(fitting, 1)


def work_of(block: Block) -> int:
    return sum(_elements(value) * times_run(definer(value), _ASSUMED_ROUNDS) for value in values_of(block))


def _elements(value: SSAValue) -> int:
    """Those that each sample adds. A constant has none."""
    op, shape = value.owner, shape_of(value)
    if isinstance(op, OneHotOp | logical.OneHot) and value.has_one_use():
        # A look-up reads one row of its table, and not the whole one-hot tensor.
        return math.prod(shape_of(op.operands[0])) * min(shape[-1], LONG_ONE_HOT)
    return 0 if isinstance(op, core.MaterialRef) else math.prod(shape)


@dataclass(frozen=True, eq=False)
class Seen:
    """What a value was on the samples: its least and greatest element in each, and each element's greatest size."""

    lowest: Tensor
    highest: Tensor
    peaks: Tensor
    samples: int

    @property
    def low(self) -> float:
        return self.lowest.min().item()

    @property
    def high(self) -> float:
        return self.highest.max().item()

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def survey(runs: CalibrationRuns, work: int | None = None, zeros: Set[SSAValue] = frozenset()) -> dict[SSAValue, Seen]:
    """What each value is on all the samples, or as many as `work` allows. A branch that none takes has no entries.

    A sum whose terms cancel counts as zero, as `zeros` do: what rounding leaves of it is no size to scale it by.
    """
    seen: dict[SSAValue, Seen] = {}
    parts: dict[SSAValue, Seen] = {}
    # Independent rows are samples of their own.
    rows = 1 if runs.request.proven else runs.signature.row_count

    def watch(value: SSAValue, tensor: Tensor) -> Tensor:
        tensor = torch.zeros_like(tensor) if value in zeros else tensor
        # A public mask may hold −∞, which shows only if it reaches encrypted data.
        x = tensor.double() if is_encrypted(value) else tensor.double().clamp_min(-UNBOUNDED)
        by_group = by_rows(x, rows)
        ends = by_group.amin(1), by_group.amax(1), x.abs().amax(0) if len(x) > 1 else x[0].abs()
        if (known := parts.get(value)) is not None:
            ends = known.lowest.minimum(ends[0]), known.highest.maximum(ends[1]), known.peaks.maximum(ends[2])
        parts[value] = Seen(*ends, len(ends[0]) * len(x) // len(by_group))
        return tensor

    for numbers, calls in runs.every() if work is None else ((piece, None) for piece in runs.pieces(work)):
        parts.clear()
        results = runs.run(numbers, watch, calls=calls)
        if runs.samples.results:
            shares = zip(runs.errors(numbers, results), runs.signature.results, strict=True)
            runs.shares[numbers] = torch.stack([(e / y.allowed).reshape(len(e), -1).amax(1) for e, y in shares]).amax(0)
        for value, part in parts.items():
            if not (part.lowest.isfinite() & part.highest.isfinite()).all():
                raise PlanningError(_not_finite(value, runs.request.proven))
            if (before := seen.get(value)) is not None:
                ends = torch.cat([before.lowest, part.lowest]), torch.cat([before.highest, part.highest])
                part = Seen(
                    *ends, torch.maximum(before.peaks, part.peaks, out=part.peaks), before.samples + part.samples
                )
            seen[value] = part
    cancelled = {value for value in seen if _cancels(value, seen, runs.materials)}
    return survey(runs, work, zeros | cancelled) if cancelled else seen


def _cancels(value: SSAValue, seen: Mapping[SSAValue, Seen], materials: Materials) -> bool:
    if not isinstance(op := value.owner, semantic.Add | semantic.Subtract | LinearOp) or op.operands[0] not in seen:
        return False
    peak, terms = seen[value].peak, seen[op.operands[0]].peaks
    if isinstance(op, LinearOp) and peak < _RESIDUE * terms.max():
        terms = material_of(op, materials).map_values(torch.abs).apply(terms)
    return 0 < peak < _RESIDUE * terms.max().item()


def _not_finite(value: SSAValue, proven: bool) -> str:
    op = producer(value) or value.owner.parent_op()
    place = f"{source_of(op)}: " if op is not None and str(source_of(op)) else ""
    inputs, remedy = (
        ("inputs from the ranges", "narrow the ranges") if proven else ("the calibration inputs", "check them")
    )
    return f"{place}this step gives NaN or infinity on {inputs}, in the clear too; {remedy}, or clamp its operand"
