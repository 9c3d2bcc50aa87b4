"""Proven bounds on every element of every value, by interval arithmetic from the ranges that a client accepts."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.analysis.depths import known_rounds
from ringloom.compile.analysis.margins import widen
from ringloom.compile.analysis.runs import CalibrationRuns, Seen
from ringloom.compile.analysis.walker import Round, Walker
from ringloom.compile.ops.table import meaning_of, tensor_operation
from ringloom.compile.tensor.emitter import Materials, constant_of, formula_of
from ringloom.compile.tensor.formula import Formula
from ringloom.compile.tensor.interval import ANYTHING, UNBOUNDED, Interval, between
from ringloom.compile.tensor.values import within
from ringloom.ir.dialects import semantic, tensor
from ringloom.ir.types import is_encrypted
from ringloom.support.bits import is_power_of_two

# After this many rounds without a fixed point, a bound that still moves is given up.
_ROUNDS = 2000


def prove(runs: CalibrationRuns, materials: Materials, seen: Mapping[SSAValue, Seen]) -> dict[SSAValue, Interval]:
    """Bounds over all rounds and calls. Public work is opaque, so the bounds on its results are only sampled."""
    public = {
        value: between(*widen(each.lowest, each.highest)) for value, each in seen.items() if not is_encrypted(value)
    }
    if runs.request.proven and any(argument.public for argument in runs.signature.arguments):
        _add_corners(runs, public)
    prover = _Prover(materials, public, {})
    arguments, results, feedback = runs.signature.arguments, runs.signature.results, runs.request.feedback

    def call(inputs: list[Interval]) -> list[Interval]:
        scaled = [Interval(low / a.unit, high / a.unit) for (low, high), a in zip(inputs, arguments, strict=True)]
        outputs, following = prover.walk(runs.block, scaled), list(inputs)
        for output, position in feedback.items():
            following[position] = Interval(*(bound * results[output].unit for bound in outputs[output]))
        return following

    _iterate(call, [Interval(*argument.ends) for argument in arguments], runs.request.calls)
    return prover.bounds


def bounds_from_ranges(
    block: Block,
    materials: Materials,
    known: Mapping[SSAValue, Interval],
    means: Mapping[SSAValue, SSAValue] | None = None,
) -> dict[SSAValue, Interval]:
    """Bounds on a function's values in one call, from the `known` ones of its arguments and of public values.

    Those that are not known are unbounded. Each of the `means` lies between the least and the greatest element of the
    value that it maps to.
    """
    prover = _Prover(materials, known, means or {})
    prover.walk(block, [known.get(argument, ANYTHING) for argument in block.args])
    return prover.bounds


def _add_corners(runs: CalibrationRuns, public: dict[SSAValue, Interval]) -> None:
    """Widens the bounds by the runs with all inputs lowest and highest, where sums reach what no random sample does.

    A public Boolean may be true where no sample has it so. Further runs set each to false or true by a bit of its
    number, so that any two meet in all four ways. Those in a `while` stay, as it has to end.
    """
    booleans: dict[SSAValue, int] = {}

    def watch(bit: int | None, side: int, value: SSAValue, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.bool and value.owner.parent_op() in outside_while:
            number = booleans.setdefault(value, len(booleans))
            tensor = tensor if bit is None else torch.full_like(tensor, (number >> bit) & 1 != side)
        if value in public and len(finite := tensor[tensor.isfinite()].double()):
            public[value] = public[value].hull(Interval(finite.min(), finite.max()))
        return tensor

    outside_while = {runs.block.parent_op(), *runs.block.walk()}
    outside_while -= {op for loop in runs.block.walk() if isinstance(loop, scf.WhileOp) for op in loop.walk()}
    for side in range(2):
        corner = [(each.ends[side].expand(each.shape) / each.unit)[None] for each in runs.signature.arguments]
        runs.evaluator.run(corner, partial(watch, None, side))
        for bit, flip in itertools.product(range(len(booleans).bit_length() + 1 if booleans else 0), range(2)):
            # Booleans that contradict each other can make an index that no input does.
            with suppress(IndexError, RuntimeError):
                runs.evaluator.run(corner, partial(watch, bit, flip))


def _iterate(step: Round[Interval], state: list[Interval], rounds: int | None) -> list[Interval]:
    """Bounds on the state after so many rounds, or after any number."""
    total = state
    for done in range(rounds or 2 * _ROUNDS):
        after = step(state)
        if all(old.contains(new) for old, new in zip(state, after, strict=True)):
            return total if rounds is None else after
        total = [old.hull(new) for old, new in zip(total, after, strict=True)]
        if done >= _ROUNDS:
            after = [old if old.contains(new) else ANYTHING for old, new in zip(state, after, strict=True)]
            total = [old.hull(new) for old, new in zip(total, after, strict=True)]
        elif done >= 16 and is_power_of_two(done):
            # A state that creeps towards a limit never contains its successor, but a slightly wider one does.
            room = [(high - low) / 64 + (high.abs() + low.abs()) / 4096 for low, high in after]
            after = [Interval(low - extra, high + extra) for (low, high), extra in zip(after, room, strict=True)]
        state = total if rounds is None else after
    return state


class _Prover(Walker[Interval]):
    """`bounds` covers all the facts that a value has had."""

    def __init__(
        self, materials: Materials, public: Mapping[SSAValue, Interval], means: Mapping[SSAValue, SSAValue]
    ) -> None:
        super().__init__()
        self.bounds: dict[SSAValue, Interval] = {}
        self._materials, self._public, self._means = materials, public, means
        self._operation = cache(partial(tensor_operation, materials=materials))

    def initial(self, value: SSAValue) -> Interval:
        if (constant := constant_of(value, self._materials)) is not None:
            return Interval(constant.double(), constant.double())
        return self._public.get(value) or ANYTHING

    def visit(self, op: Operation) -> None:
        if op.regions or is_encrypted(op.results[0]):
            super().visit(op)

    def transfer(self, op: Operation, facts: Sequence[Interval]) -> list[Interval]:
        if meaning_of(op) is semantic.Add and (other := _maximum_with(op)) is not None:
            return [Interval(*map(torch.maximum, self.fact_of(other), facts[1]))]
        return self._operation(op).bounds(*facts)

    def define(self, value: SSAValue, fact: Interval) -> None:
        least, most = within(value) or (-UNBOUNDED, UNBOUNDED)
        if value in self._means:
            least, most = self.fact_of(self._means[value]).extent
        fact = Interval(fact.low.nan_to_num(least).clamp(least, most), fact.high.nan_to_num(most).clamp(least, most))
        if is_encrypted(value):
            self.facts[value] = fact
        self.bounds[value] = self.bounds[value].hull(fact) if value in self.bounds else fact

    def join(self, a: Interval, b: Interval) -> Interval:
        return a.hull(b)

    def repeat(self, loop: Operation, state: list[Interval], advance: Round[Interval]) -> list[Interval]:
        return _iterate(advance, state, known_rounds(loop))


def _maximum_with(op: Operation) -> SSAValue | None:
    """The x of relu(x − y) + y, which is the maximum of the two and has far closer bounds than its terms."""
    relu = op.operands[0].owner
    if not isinstance(relu, tensor.FunctionOp) or formula_of(relu) != Formula.of("relu"):
        return None
    difference = relu.operands[0].owner
    matches = isinstance(difference, semantic.Subtract) and difference.operands[1] is op.operands[1]
    return difference.operands[0] if isinstance(difference, Operation) and matches else None
