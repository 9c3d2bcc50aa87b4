"""Runs a program on the request's samples, through every step of its feedback, in pieces that fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from ringloom.compile.tensor.evaluate import Evaluator, Functions, Watch
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.settling import LONG_LOOP, Settler
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import shape_of
from ringloom.errors import PlanningError
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.dialects import core
from ringloom.ir.locations import source_of
from ringloom.ir.rewriting import producer
from ringloom.pipeline import Compilation

# Counts of tensor elements, summed over a program's values: for one piece, and for all the samples of a survey.
_PIECE, _SURVEY = 2**23, 2**28
_ASSUMED_ROUNDS = 16
# With public control flow the samples run one by one.
_SINGLE_SAMPLES = 64


class Trials:
    def __init__(self, compilation: Compilation) -> None:
        if Request not in compilation.workspace:
            raise PlanningError(
                "the tensor passes need a compilation from capture_circuit, whose workspace has the samples"
            )
        self.request: Request = compilation.workspace[Request]
        self.signature: Signature = compilation.workspace[Signature]
        self.evaluator = Evaluator(compilation.program, compilation.material_bindings)
        self.block = self.evaluator.block
        self.calls = self.request.steps + 1 if self.request.feedback else 1
        self.work = _work(self.block) * self.calls
        self._branches = any(isinstance(op, scf.IfOp | scf.WhileOp) for op in self.block.walk())
        if any(isinstance(op, scf.ForOp) and (rounds_of(op) or 0) >= LONG_LOOP for op in self.block.walk()):
            plain, settler = self.evaluator, Settler(compilation.program, compilation.material_bindings)
            self.evaluator = settler
            for numbers in self.pieces():
                self.run(numbers)
            self.evaluator, plain.shortened = plain, settler.needed

    def pieces(self, work: int = _SURVEY, most: int = 2**20, least: int = 1, fewest: int = 1) -> Iterator[Tensor]:
        """The numbers of as many evenly spread samples as `work` allows, and of `fewest` whatever they cost.

        They repeat to make up `least`, if the work allows that.
        """
        total = len(self.request.samples[0])
        count = max(
            min(total, fewest),
            min(max(total, least), work // self.work, _SINGLE_SAMPLES if self._branches else most, most),
        )
        numbers = torch.arange(count) * total // count
        return iter(numbers.split(1 if self._branches else max(1, _PIECE // self.work)))

    def run(self, numbers: Tensor, watch: Watch | None = None, functions: Functions | None = None) -> list[Tensor]:
        """Each result in the user's units, of shape [samples, calls, *shape].

        From call to call, every other sample keeps the inputs that are not fed back, and the rest move on to new ones.
        """
        fed: dict[int, Tensor] = {}
        calls = []
        for call in range(self.calls):
            chosen = (numbers + call * (1 - numbers % 2)) % len(self.request.samples[0])
            inputs = [
                (fed[position] if position in fed else samples[chosen]) / argument.unit
                for position, (samples, argument) in enumerate(
                    zip(self.request.samples, self.signature.arguments, strict=True)
                )
            ]
            results = zip(self.evaluator.run(inputs, watch, functions), self.signature.results, strict=True)
            calls.append([value * result.unit for value, result in results])
            fed = {position: calls[-1][output] for output, position in self.request.feedback.items()}
        return [torch.stack(values, 1) for values in zip(*calls, strict=True)]


def _work(block: Block) -> int:
    total = sum(math.prod(shape_of(argument)) for argument in block.args)
    for op in block.ops:
        if not isinstance(op, core.MaterialRef):
            rounds = (rounds_of(op) if isinstance(op, scf.ForOp) else None) or _ASSUMED_ROUNDS
            rounds = 1 if isinstance(op, scf.IfOp) else rounds
            total += sum(math.prod(shape_of(result)) for result in op.results)
            total += rounds * sum(_work(region.block) for region in op.regions)
    return total


@dataclass(frozen=True, eq=False)
class Seen:
    """What a value was on the samples: its least and greatest element in each, and each element's greatest size."""

    lowest: Tensor
    highest: Tensor
    peaks: Tensor

    @property
    def low(self) -> float:
        return self.lowest.min().item()

    @property
    def high(self) -> float:
        return self.highest.max().item()

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def survey(trials: Trials, work: int = _SURVEY) -> dict[SSAValue, Seen]:
    """What each value is on the samples. A value in a branch that no sample takes has no entry."""
    seen: dict[SSAValue, Seen] = {}
    extremes: dict[SSAValue, tuple[Tensor, Tensor]] = {}

    def watch(value: SSAValue, tensor: Tensor) -> Tensor:
        if (known := extremes.get(value)) is None:
            extremes[value] = tensor, tensor
        else:
            extremes[value] = torch.minimum(known[0], tensor), torch.maximum(known[1], tensor)
        return tensor

    for numbers in trials.pieces(work):
        extremes.clear()
        trials.run(numbers, watch)
        for value, (least, most) in extremes.items():
            least, most = least.double(), most.double()
            lowest, highest = least.reshape(len(least), -1).amin(1), most.reshape(len(most), -1).amax(1)
            peaks = torch.maximum(-least.amin(0), most.amax(0))
            if not (lowest.isfinite() & highest.isfinite()).all():
                raise PlanningError(_not_finite(value, trials.request.proven))
            if (before := seen.get(value)) is not None:
                lowest, highest = torch.cat([before.lowest, lowest]), torch.cat([before.highest, highest])
                peaks = torch.maximum(before.peaks, peaks)
            seen[value] = Seen(lowest, highest, peaks)
    return seen


def _not_finite(value: SSAValue, proven: bool) -> str:
    op = producer(value) or value.owner.parent_op()
    place = f"{source_of(op)}: " if op is not None and str(source_of(op)) else ""
    inputs, remedy = (
        ("inputs from the ranges", "narrow the ranges") if proven else ("the calibration inputs", "check them")
    )
    return f"{place}this step gives NaN or infinity on {inputs}, in the clear too; {remedy}, or clamp its operand"
