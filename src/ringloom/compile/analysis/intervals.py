"""Proven bounds on every element of every value, by interval arithmetic from the ranges that a client accepts."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.analysis.margins import widen
from ringloom.compile.analysis.runs import CalibrationRuns, Seen
from ringloom.compile.ops.one_hot import digits_of, table_of
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.ops.table import meaning_of
from ringloom.compile.tensor.chebyshev import Series
from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.emitter import Materials, constant_of, formula_of, material_of
from ringloom.compile.tensor.formula import Formula
from ringloom.compile.tensor.interval import UNBOUNDED, Interval
from ringloom.compile.tensor.values import shape_of, within
from ringloom.ir import get_attribute
from ringloom.ir.analysis.constants import rounds_of
from ringloom.ir.dialects import core, semantic, tensor
from ringloom.ir.rewriting import producer
from ringloom.ir.types import is_encrypted
from ringloom.support.bits import is_power_of_two

# After this many rounds without a fixed point, a bound that still moves is given up.
_ROUNDS = 2000
# A formula that turns more often than this gets one pair of bounds for all its elements.
_TURNING_POINTS = 32


def _between(low: float, high: float) -> Interval:
    return Interval(*torch.tensor([low, high], dtype=torch.float64))


_ANYTHING = _between(-UNBOUNDED, UNBOUNDED)


def prove(runs: CalibrationRuns, materials: Materials, seen: Mapping[SSAValue, Seen]) -> dict[SSAValue, Interval]:
    """Bounds over all rounds and calls. Public work is opaque, so the bounds on its results are only sampled."""
    public = {
        value: _between(*widen(each.lowest, each.highest)) for value, each in seen.items() if not is_encrypted(value)
    }
    if runs.request.proven and any(argument.public for argument in runs.signature.arguments):
        _add_corners(runs, public)
    prover = _Prover(materials, public)
    arguments, results, feedback = runs.signature.arguments, runs.signature.results, runs.request.feedback

    def call(inputs: Sequence[Interval]) -> list[Interval]:
        scaled = [Interval(low / a.unit, high / a.unit) for (low, high), a in zip(inputs, arguments, strict=True)]
        outputs, following = prover.block(runs.block, scaled), list(inputs)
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
    prover = _Prover(materials, known, means)
    prover.block(block, [known.get(argument, _ANYTHING) for argument in block.args])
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


def _iterate(
    step: Callable[[Sequence[Interval]], list[Interval]], state: list[Interval], rounds: int | None
) -> list[Interval]:
    """Bounds on the state after so many rounds, or after any number."""
    total = state
    for done in range(rounds or 2 * _ROUNDS):
        after = step(state)
        if all(old.contains(new) for old, new in zip(state, after, strict=True)):
            return total if rounds is None else after
        total = [old.hull(new) for old, new in zip(total, after, strict=True)]
        if done >= _ROUNDS:
            after = [old if old.contains(new) else _ANYTHING for old, new in zip(state, after, strict=True)]
            total = [old.hull(new) for old, new in zip(total, after, strict=True)]
        elif done >= 16 and is_power_of_two(done):
            # A state that creeps towards a limit never contains its successor, but a slightly wider one does.
            room = [(high - low) / 64 + (high.abs() + low.abs()) / 4096 for low, high in after]
            after = [Interval(low - extra, high + extra) for (low, high), extra in zip(after, room, strict=True)]
        state = total if rounds is None else after
    return state


class _Prover:
    def __init__(
        self,
        materials: Materials,
        public: Mapping[SSAValue, Interval],
        means: Mapping[SSAValue, SSAValue] | None = None,
    ) -> None:
        self.bounds: dict[SSAValue, Interval] = {}
        self._current: dict[SSAValue, Interval] = {}
        self._materials, self._public, self._means = materials, public, means or {}
        self._ranges: dict[Operation, Interval] = {}

    def block(self, block: Block, arguments: Sequence[Interval]) -> list[Interval]:
        for argument, interval in zip(block.args, arguments, strict=True):
            self._set(argument, interval)
        for op in list(block.ops)[:-1]:
            if op.regions or is_encrypted(op.results[0]):
                for result, interval in zip(op.results, self._operation(op), strict=True):
                    self._set(result, interval)
        assert block.last_op is not None
        return [self._get(operand) for operand in block.last_op.operands]

    def _set(self, value: SSAValue, interval: Interval) -> None:
        least, most = within(value) or (-UNBOUNDED, UNBOUNDED)
        if value in self._means:
            least, most = self._get(self._means[value]).extent
        interval = Interval(
            interval.low.nan_to_num(least).clamp(least, most), interval.high.nan_to_num(most).clamp(least, most)
        )
        self._current[value] = interval
        self.bounds[value] = self.bounds[value].hull(interval) if value in self.bounds else interval

    def _get(self, value: SSAValue) -> Interval:
        if is_encrypted(value):
            return self._current[value]
        if (constant := constant_of(value, self._materials)) is not None:
            return Interval(constant.double(), constant.double())
        return self._public.get(value) or _ANYTHING

    def _operation(self, op: Operation) -> list[Interval]:
        operands = [self._get(operand) for operand in op.operands]
        if op.regions:
            return self._control(op, operands)
        (low, high), shape = operands[0], shape_of(op.operands[0])
        match meaning_of(op):
            case core.Cast:
                return operands
            case semantic.Add if (other := _maximum_with(op)) is not None:
                return [Interval(*map(torch.maximum, self._get(other), operands[1]))]
            case semantic.Add:
                return [Interval(low + operands[1].low, high + operands[1].high)]
            case semantic.Subtract:
                return [Interval(low - operands[1].high, high - operands[1].low)]
            case semantic.Negate:
                return [Interval(-high, -low)]
            case semantic.Multiply if op.operands[0] is op.operands[1]:
                return [Interval(torch.maximum(low, -high).clamp_min(0) ** 2, operands[0].peaks ** 2)]
            case semantic.Multiply:
                corners = torch.stack(torch.broadcast_tensors(*(a * b for a in operands[0] for b in operands[1])))
                return [Interval(corners.amin(0), corners.amax(0))]
            case tensor.OneHotOp:
                digits = digits_of(op)
                ends = [torch.full((*shape, digits.size), end, dtype=torch.float64) for end in (0, 1) if digits.units]
                for end, bound in zip(ends, operands[0], strict=False):
                    end[..., digits.radix - 1] = bound / torch.tensor(digits.units).squeeze()
                return [Interval(*ends) if ends else _between(0, 1)]
            case tensor.LinearOp if (rows := self._rows_of_table(op)) is not None:
                return [rows]
            case tensor.LinearOp:
                linear = material_of(op, self._materials)
                middle = linear.apply_broadcast((low + high) / 2)
                radius = linear.map_values(torch.abs).apply_broadcast((high - low) / 2)
                return [Interval(middle - radius, middle + radius)]
            case tensor.FunctionOp:
                return [_image(formula_of(op), operands[0])]
            case tensor.SoftmaxOp:
                axis = get_attribute(op, "axis")
                logs = low.expand(shape).amin(axis, keepdim=True), high.expand(shape).logsumexp(axis, keepdim=True)
                return [_between(0, 1), Interval(*logs)]
            case tensor.NormalizeOp:
                root = math.sqrt(math.prod(shape[axis] for axis in get_attribute(op, "axes")))
                return [_between(-root, root), _between(0, (get_attribute(op, "epsilon") or UNBOUNDED**-2) ** -0.5)]
            case tensor.ContractOp:
                return [_contracted(op, operands)]
            case tensor.PolynomialOp:
                # Its operand has been scaled to lie in [−1, 1].
                if op not in self._ranges:
                    grid = torch.linspace(0, torch.pi, 8193).double().cos()
                    self._ranges[op] = Interval(*Series(coefficients_of(op, self._materials)).values(grid).aminmax())
                return [self._ranges[op]]
        return [_ANYTHING] * len(op.results)

    def _rows_of_table(self, op: Operation) -> Interval | None:
        """For a look-up, the least and the greatest entry in each column."""
        source, linear = producer(op.operands[0]), material_of(op, self._materials)
        if source is None or meaning_of(source) is not tensor.OneHotOp or (table := table_of(linear)) is None:
            return None
        if digits_of(source).bits:
            return None
        return Interval(*(table.scaled() * linear.gain).aminmax(dim=1))

    def _control(self, op: Operation, operands: list[Interval]) -> list[Interval]:
        first, last = op.regions[0].block, op.regions[-1].block
        if isinstance(op, scf.IfOp):
            return [a.hull(b) for a, b in zip(self.block(first, []), self.block(last, []), strict=True)]
        if isinstance(op, scf.ForOp):
            return _iterate(lambda state: self.block(first, [operands[0], *state]), operands[3:], rounds_of(op))
        return _iterate(lambda state: self.block(last, self.block(first, state)[1:]), operands, None)


def _contracted(op: Operation, operands: Sequence[Interval]) -> Interval:
    """Nguyen's product of interval matrices, which is exact for a term unless both its intervals contain zero."""
    parts = []
    for (low, high), value in zip(operands, op.operands, strict=True):
        middle, radius = (low + high) / 2, (high - low) / 2
        lean = middle.sign() * torch.minimum(middle.abs(), radius)
        each = (middle, lean, middle.abs(), lean.abs(), middle.abs() + radius)
        parts.append(torch.stack([part.expand(shape_of(value)) for part in each]))
    products = Contraction.of(op)(*parts)
    middle, radius = products[0] + products[1], products[4] - products[2] - products[3]
    return Interval(middle - radius, middle + radius)


def _maximum_with(op: Operation) -> SSAValue | None:
    """The x of relu(x − y) + y, which is the maximum of the two and has far closer bounds than its terms."""
    relu = op.operands[0].owner
    if not isinstance(relu, tensor.FunctionOp) or formula_of(relu) != Formula.of("relu"):
        return None
    difference = relu.operands[0].owner
    matches = isinstance(difference, semantic.Subtract) and difference.operands[1] is op.operands[1]
    return difference.operands[0] if isinstance(difference, Operation) and matches else None


def _image(formula: Formula, interval: Interval) -> Interval:
    """A formula takes its extremes at the ends of an interval, or where it turns inside. NaN does not count."""
    start, end = interval.extent
    even = torch.linspace(start, end, 2049, dtype=torch.float64)
    graded = torch.linspace(math.asinh(start), math.asinh(end), 2049, dtype=torch.float64).sinh()
    grid = torch.cat([even, graded, even.new_zeros(1)]).clamp(start, end).unique()
    if any(kind == "pole" and operand.min() <= 0 <= operand.max() for kind, operand in formula.singular_operands(grid)):
        return _ANYTHING
    values = formula(grid)
    direction = values.diff().sign()
    moving = direction.nonzero().flatten()
    turns = moving[1:][direction[moving].diff() != 0]
    if len(turns) > _TURNING_POINTS or values.isnan().any():
        defined = values[~values.isnan()]
        return Interval(defined.min(), defined.max()) if len(defined) else _ANYTHING
    ends = formula(interval.low), formula(interval.high)
    low, high = torch.minimum(*ends), torch.maximum(*ends)
    for index in turns.tolist():
        inside = (interval.low <= grid[index]) & (grid[index] <= interval.high)
        low, high = low.where(~inside, low.minimum(values[index])), high.where(~inside, high.maximum(values[index]))
    return Interval(low, high)
