"""Removes multiplications by constants, each of which would cost a level, and brings every value near a size of 1."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor
from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.tensor import records
from ringloom.compile.tensor.contraction import Contraction, labelled_axes
from ringloom.compile.tensor.emitter import Emitter, Materials, Traced, constant_of, material_of
from ringloom.compile.tensor.maps.blocks import Ones
from ringloom.compile.tensor.maps.compose import scale_inputs, scale_outputs, scales_in_place
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.ranges.runs import CalibrationRuns, survey
from ringloom.compile.tensor.scaling.merging import has_weights, merge_linear_maps
from ringloom.compile.tensor.scaling.storage import (
    GAIN,
    INPUT,
    INVARIANT,
    StorageScale,
    Variable,
    balance,
    equate,
    is_one,
    nearest_power,
)
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import shape_of, within
from ringloom.ir import get_attribute
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import ContractOp, LinearOp, OneHotOp, PolynomialOp
from ringloom.ir.rewriting import producer
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, RewritePass, Rewriter

Scaled = TypeVar("Scaled", Traced, Tensor)

_WORK = 2**24
# A product or sum that is stored outside these sizes is scaled back, at the cost of a level.
_SMALLEST, _LARGEST = 2.0**-10, 2.0**12
# Columns this far apart get scales of their own.
_COLUMN_RATIO, _FAR_APART, _ENOUGH_VALUES = 8, 256, 16
# A result's units are public. With weights behind them, they tell apart only elements that differ by this factor.
_PUBLIC_STEP = 256
_ONE = torch.ones((), dtype=torch.float64)
_SCALABLE = (PolynomialOp, LinearOp, ContractOp, semantic.Add, semantic.Subtract, semantic.Multiply, semantic.Negate)


@dataclass(frozen=True)
class FoldScalesPass(RewritePass):
    """Removes products with constant factors, each of which would take a level.

    A factor moves into the weights or coefficients of a neighbour, or into the units of the inputs and results.
    """

    name: ClassVar[str] = "fold-scales"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        _offer_invariants(compilation)
        folder = _Folder(compilation)
        folder.assign(folder.block)
        records.write(compilation, folder.solve())
        rewriter.changed(folder.rewrite())
        merge_linear_maps(compilation)


def _offer_invariants(compilation: Compilation) -> None:
    """Multiplies by 1, before a loop, each value from outside that its body multiplies by.

    A factor that the body cannot lose otherwise ends up there, and costs a level once and not in every round.
    """
    for loop in [op for op in compilation.program.walk() if isinstance(op, scf.ForOp | scf.WhileOp)]:
        emitter = Emitter.before(loop, compilation.material_bindings)
        for op in loop.regions[-1].block.ops:
            if isinstance(op, semantic.Multiply | ContractOp) and all(map(is_encrypted, op.operands)):
                for index, value in enumerate(op.operands):
                    if not loop.is_ancestor(value.owner):
                        op.operands[index] = emitter.builder.emit(
                            semantic.Multiply, value, emitter.unwrap(_ONE), type=value.type
                        )


class _Demand(NamedTuple):
    """An operand that has to be stored with a certain scale. One that does not get it costs a level."""

    urgent: bool
    op: Operation
    position: int
    scale: StorageScale


class _Folder:
    def __init__(self, compilation: Compilation) -> None:
        self._runs = CalibrationRuns(compilation)
        self.block = self._runs.block
        self._materials: Materials = compilation.material_bindings
        self._seen = survey(self._runs, _WORK)
        self._numbers = itertools.count()
        self._scales: dict[SSAValue, StorageScale] = {}
        self._depths: dict[SSAValue, int] = {}
        self._terms: dict[SSAValue, int] = {}
        self._demands: list[_Demand] = []
        self._holds_weights = False  # whether a scale's elements may differ by the model's own factors
        request, signature = self._runs.request, self._runs.signature
        for position, (value, argument) in enumerate(zip(self.block.args, signature.arguments, strict=True)):
            if any(isinstance(use.operation, OneHotOp) for use in value.uses):
                self._scales[value], self._depths[value] = StorageScale(_ONE), 0
            elif not argument.public:
                size = torch.maximum(argument.low.abs(), argument.high.abs())
                if position in request.feedback.values() and self._seen[value].peak > 0:
                    size = _ONE * self._seen[value].peak
                # Rounding down keeps products from shrinking, as typical values lie well inside a range.
                unit = request.earlier.arguments[position].unit if request.earlier else _powers_of_two(size * 0.71)
                powers = {} if request.earlier else {Variable(position, INPUT): 1}
                self._scales[value], self._depths[value] = StorageScale(unit, powers), 0

    def _stored(self, value: SSAValue, factor: Tensor) -> float:
        """The largest element of a value as it would be stored; 1 for one that the samples leave at zero."""
        seen = self._seen.get(value)
        return ((seen.peaks / factor.abs()).max().item() if seen else 0.0) or 1.0

    def _columns(self, value: SSAValue) -> Tensor:
        """The sizes of a table's columns, if they are far apart."""
        if value not in self._seen or (peaks := self._seen[value].peaks).dim() not in (1, 2) or not peaks.any():
            return _ONE
        sizes = peaks.reshape(-1, peaks.shape[-1]).amax(0)
        sizes = sizes.where(sizes > 1e-12 * sizes.max(), sizes.max())
        observations = self._seen[value].samples * peaks.numel() // len(sizes)
        return _profile(sizes) if observations >= _ENOUGH_VALUES and sizes.min() < sizes.max() / _FAR_APART else _ONE

    def _free(
        self, value: SSAValue, profile: Tensor = _ONE, accepts: Callable[[Tensor], bool] | None = None
    ) -> StorageScale:
        return StorageScale(profile * self._stored(value, profile), {Variable(next(self._numbers), accepts=accepts): 1})

    def _demand(self, op: Operation, index: int, scale: StorageScale, urgent: bool = False) -> None:
        self._demands.append(_Demand(urgent, op, index, scale))

    def assign(self, block: Block) -> None:
        for op in block.ops:
            if op.regions:
                self._assign_regions(op)
            elif op.results and is_encrypted(result := op.results[0]):
                scale, cost = self._scale(op)
                self._scales[result] = scale
                self._depths[result] = cost + max(self._depths.get(operand, 0) for operand in op.operands)
                for variable, power in scale.powers.items():
                    variable.exponent = max(variable.exponent, abs(power))

    def _scale(self, op: Operation) -> tuple[StorageScale, int]:
        """The scale of an operation's result, and the depth that it adds."""
        if not isinstance(op, _SCALABLE):
            # Nothing is known of how it scales, so it works on the values themselves.
            for index in (index for index, operand in enumerate(op.operands) if is_encrypted(operand)):
                self._demand(op, index, StorageScale(_ONE), urgent=True)
            return StorageScale(_ONE), 1
        result, given = op.results[0], self._scales[op.operands[0]]
        if isinstance(op, PolynomialOp):
            self._demand(op, 0, StorageScale(_ONE), urgent=True)
            return self._free(result), (len(material_of(op, self._materials)) - 1).bit_length()
        if isinstance(op, LinearOp):
            return self._scale_of_map(op, material_of(op, self._materials), given), 1
        if isinstance(op, semantic.Negate):
            return given * StorageScale(-_ONE), 0
        if isinstance(op, ContractOp):
            return self._scale_of_contraction(op), 1
        other, cost = op.operands[1], 0
        if isinstance(op, semantic.Multiply):
            constant = constant_of(other, self._materials)
            self._holds_weights |= constant is not None and compact(constant).numel() > 1
            if is_encrypted(other):
                scale, cost = given * self._scales[other], 1
            elif constant is not None and is_one(constant):
                scale = given * StorageScale(_ONE, {Variable(next(self._numbers), INVARIANT): 1})
            elif constant is not None and constant.all():
                scale = given * StorageScale(constant)
            else:
                return self._free(result, _profile(given.factor), lambda _: True), 1
            usable = _SMALLEST <= self._stored(result, scale.factor) <= _LARGEST
            return (scale, cost) if usable else (self._free(result, _profile(scale.factor), lambda _: True), cost + 1)
        if not is_encrypted(other):
            self._terms[result] = self._terms.get(op.operands[0], 1)
            usable = self._stored(result, given.factor) <= _LARGEST
            return (given, 0) if usable else (self._free(result, accepts=lambda _: True), 1)
        # A tie goes to the longer sum, which would else be scaled anew, a level deeper, for every term.
        ranks = [(self._depths[x], self._terms.get(x, 1)) for x in op.operands]
        self._terms[result] = ranks[0][1] + ranks[1][1]
        order = sorted(range(2), key=ranks.__getitem__, reverse=True)
        scale = self._common(result, [op.operands[index] for index in order])
        for index in order:
            self._demand(op, index, scale)
        return scale, 0

    def _common(self, value: SSAValue, sources: list[SSAValue]) -> StorageScale:
        """A free scale for a value that joins others, with the columns of the one whose columns differ most."""
        profiles = [_profile(self._scales[source].factor) for source in sources]
        return self._free(value, max(profiles, key=lambda each: (each.max() / each.min()).item()), lambda _: True)

    def _scale_of_map(self, op: Operation, linear: LinearMap, given: StorageScale) -> StorageScale:
        result = op.results[0]
        for variable in given.powers:
            variable.restrict(lambda tensor: scales_in_place(linear, tensor, outputs=False))
        if has_weights(linear) or linear.gain == 0:
            self._holds_weights = True
            if not scales_in_place(linear, given.factor, outputs=False):
                return self._free(result, _profile(_spread(linear, given.factor.abs())[0]))
            columns = self._columns(result)
            profile = columns if scales_in_place(linear, columns, outputs=True) else _ONE
            return self._free(result, profile, lambda tensor: scales_in_place(linear, tensor, outputs=True))
        carried = _carried(linear, given.factor)
        if carried is None:
            return self._free(result)
        if not _SMALLEST <= self._stored(result, carried * linear.gain) <= _LARGEST:
            return self._free(result, _profile(carried))
        # Only a number passes through a map whatever the map is.
        for variable in given.powers:
            variable.restrict(None)
        sums = any(isinstance(factor.block, Ones) and not factor.outputs for factor in linear.factors)
        masks = sums or linear.count < math.prod(linear.output_shape)
        return StorageScale(
            carried * linear.gain, given.powers | ({Variable(next(self._numbers), GAIN): 1} if masks else {})
        )

    def _scale_of_contraction(self, op: Operation) -> StorageScale:
        """The scale of an operand has to be the same along the summed axes."""
        contraction, scales = Contraction.of(op), []
        for index, term in enumerate((contraction.left, contraction.right)):
            value, scale = op.operands[index], self._scales[op.operands[index]]
            summed = [labelled_axes(shape_of(value), term)[label] for label in contraction.summed]
            even = compact(scale.factor.expand(shape_of(value)).abs().amax(summed, keepdim=True))
            if scale.factor.numel() > 1 and not is_one(scale.factor / even):
                self._demand(op, index, scale := self._free(value, _profile(even)), urgent=True)
            else:
                for variable in scale.powers:
                    variable.restrict(None)
            scales.append(scale)
        factor = _contracted(op, [scale.factor for scale in scales])
        if not _SMALLEST <= self._stored(op.results[0], factor) <= _LARGEST:
            return self._free(op.results[0], _profile(factor), lambda _: True)
        return StorageScale(
            factor, (StorageScale(_ONE, scales[0].powers) * StorageScale(_ONE, scales[1].powers)).powers
        )

    def _assign_regions(self, op: Operation) -> None:
        """Each value that a loop carries, or that branches give, has one scale wherever it stands."""
        blocks = [region.block for region in op.regions]
        count = len(op.results)
        ends = [block.last_op for block in blocks if block.last_op is not None]
        scales = {}
        for index, result in enumerate(op.results):
            if is_encrypted(result):
                carried = [] if isinstance(op, scf.IfOp) else [block.args[index - count] for block in blocks]
                entering = [op.operands[index - count]] if carried else []
                scales[index] = self._common(carried[0], entering) if carried else self._free(result)
                if carried and self._stored(result, scales[index].factor) > 1:
                    scales[index] = self._common(result, entering)
                for value in (result, *carried):
                    self._scales[value], self._depths[value] = scales[index], 0
        for block in blocks:
            self.assign(block)
        for owner in ends if isinstance(op, scf.IfOp) else (*ends, op):
            for index, scale in scales.items():
                self._demand(owner, len(owner.operands) - count + index, scale)
        depth = max(self._depths.get(operand, 0) for owner in (op, *ends) for operand in owner.operands)
        self._depths |= dict.fromkeys(op.results, depth)

    def solve(self) -> Signature:
        """Meets as many demands as it can, and then gives each result the unit that is nearest its scale."""
        request, signature, end = self._runs.request, self._runs.signature, self.block.last_op
        assert isinstance(end, func.ReturnOp)
        fixed = {output: self._scales[self.block.args[position]] for output, position in request.feedback.items()}
        fixed |= {
            index: StorageScale(result.unit)
            for index, result in enumerate(request.earlier.results if request.earlier else ())
        }
        for index, scale in fixed.items():
            self._demand(end, index, scale, urgent=True)
        for demand in sorted(self._demands, key=lambda each: not each.urgent):
            equate(self._scales[demand.op.operands[demand.position]], demand.scale, demand.op.parent is not self.block)
        for index, value in enumerate(end.operands):
            if index not in fixed:
                sizes = self._scales[value].solved().factor.abs()
                telling = self._holds_weights and not is_one(sizes / sizes.max())
                if telling or not is_one(sizes / nearest_power(sizes)):
                    profile = _coarse_profile(sizes) if telling else _profile(sizes)
                    sizes = profile * self._stored(value, profile)
                if sizes.numel() > 1:
                    # An element that is all but zero may still be off by the allowed error, which has to fit its slot.
                    sizes = sizes.maximum(signature.results[index].allowed / _PUBLIC_STEP)
                fixed[index] = StorageScale(compact(nearest_power(sizes)))
                equate(self._scales[value], fixed[index])
                self._demand(end, index, fixed[index])
        balance([(scale, self._stored(x, scale.solved().factor)) for x, scale in self._scales.items()])

        def unit(scale: StorageScale) -> Tensor:
            return nearest_power(scale.solved().factor)

        arguments = tuple(
            argument if argument.public else replace(argument, unit=unit(self._scales[value]))
            for value, argument in zip(self.block.args, signature.arguments, strict=True)
        )
        results = tuple(replace(result, unit=unit(fixed[index])) for index, result in enumerate(signature.results))
        return replace(signature, arguments=arguments, results=results)

    def rewrite(self) -> int:
        """Writes each operation anew on stored values, and returns how many multiplications by constants are gone."""
        factors = {value: scale.solved().factor for value, scale in self._scales.items()}
        wanted = {(demand.op, demand.position): demand.scale.solved().factor for demand in self._demands}
        stored: dict[SSAValue, SSAValue] = {}
        folded = 0
        for op in list(self.block.walk()):
            emitter = Emitter.before(op, self._materials)
            operands: list[Any] = [emitter.wrap(stored.get(operand, operand)) for operand in op.operands]
            given = [factors.get(operand, _ONE) for operand in op.operands]
            for index, operand in enumerate(operands):
                if (op, index) in wanted:
                    source = producer(op.operands[index]) if op.results == () else None
                    emitter.builder.location = (source or op).location
                    operands[index], given[index] = _times(operand, given[index] / wanted[op, index]), wanted[op, index]
            if not isinstance(op, _SCALABLE) or not is_encrypted(op.results[0]):
                op.operands = [
                    new.value if isinstance(new, Traced) else old
                    for new, old in zip(operands, op.operands, strict=True)
                ]
                continue
            factor = factors[op.results[0]]
            result = self._restated(op, operands, given, factor)
            if (bounds := within(op.results[0])) and result.value.owner is op.prev_op:
                ends = torch.stack([bound / factor for bound in bounds])
                result.within(ends.min().item(), ends.max().item())
            folded += isinstance(op, semantic.Multiply) and result is operands[0]
            stored[op.results[0]] = result.value
        return folded

    def _restated(self, op: Operation, operands: list[Any], given: list[Tensor], factor: Tensor) -> Traced:
        x = operands[0]
        assert isinstance(x, Traced)
        if isinstance(op, PolynomialOp):
            return x.polynomial(material_of(op, self._materials) / factor, get_attribute(op, "margin"))
        if isinstance(op, LinearOp):
            linear = material_of(op, self._materials)
            if (carried := _carried(linear, given[0])) is not None:
                before, after = _ONE, compact(carried / factor)
            else:
                before, after = given[0], 1 / factor
            if not scales_in_place(linear, before, outputs=False):
                x, before = x * before, _ONE
            linear = scale_inputs(linear, before)
            if not scales_in_place(linear, after, outputs=True):
                return _times(x.linear(linear), after)
            linear = scale_outputs(linear, after)
            return x.linear(replace(linear, gain=1.0) if is_one(_ONE * linear.gain) else linear)
        if isinstance(op, semantic.Negate):
            return _times(x, -given[0] / factor)
        y = operands[1]
        if isinstance(op, ContractOp):
            return _times(x.contract(y, op.get("equation"), shape_of(op.result)), _contracted(op, given) / factor)
        if isinstance(op, semantic.Multiply):
            ratio = given[0] * given[1] / factor
            if isinstance(y, Tensor):
                return _times(x, y * ratio)
            return _times(x * y, ratio) if y.encrypted else x * _times(y, ratio)
        x, y = _times(x, given[0] / factor), _times(y, given[1] / factor)
        return x + y if isinstance(op, semantic.Add) else x - y


def _times(x: Scaled, factor: Tensor) -> Scaled:
    whole = factor.round()
    return x if is_one(factor) else x * (whole if whole.all() and is_one(factor / whole) else factor)


def _contracted(op: Operation, factors: list[Tensor]) -> Tensor:
    """The scale of a contraction, from those of its operands."""
    if all(factor.numel() == 1 for factor in factors):
        return factors[0] * factors[1]
    contraction = Contraction.of(op)
    total = contraction(*(factor.expand(shape_of(x)) for factor, x in zip(factors, op.operands, strict=True)))
    return compact(total[0] / math.prod(contraction.lengths(contraction.summed)))


def _profile(factor: Tensor) -> Tensor:
    """A scale's sizes as powers of two, or just 1 if they are all alike."""
    sizes = factor.abs()
    return compact(nearest_power(sizes / sizes.max())) if sizes.max() > _COLUMN_RATIO * sizes.min() else _ONE


def _coarse_profile(sizes: Tensor) -> Tensor:
    """Sizes over the largest, rounded up to powers of `_PUBLIC_STEP`."""
    return compact(_PUBLIC_STEP ** ((sizes / sizes.max()).log2() / math.log2(_PUBLIC_STEP)).ceil())


def _powers_of_two(size: Tensor) -> Tensor:
    size = size.where(size > 0, size.max()) if size.max() > 0 else _ONE
    return compact(nearest_power(size if size.max() > _COLUMN_RATIO * size.min() else size.max()))


def _spread(linear: LinearMap, factor: Tensor) -> tuple[Tensor, bool]:
    """For each output, the mean of `factor` over the inputs that it reads; and whether those agree for every output."""
    shape = (1,) * (len(linear.input_shape) - factor.dim()) + tuple(factor.shape)
    # The factors along which the scale is constant play no part, so a million rows cost nothing here.
    active = [f for f in linear.factors if any(shape[axis] > 1 for axis in f.inputs)]
    before = tuple(size if any(a in f.inputs for f in active) else 1 for a, size in enumerate(linear.input_shape))
    after = tuple(size if any(a in f.outputs for f in active) else 1 for a, size in enumerate(linear.output_shape))
    part = LinearMap(before, after, tuple(active)).map_values(torch.abs)
    values, weight = factor.reshape(shape).expand(before), part.apply(factor.new_ones(before))
    mean = (part.apply(values) / weight).where(weight > 0, factor.abs().max())
    return compact(mean), is_one((part.apply(values**2) / weight / mean**2)[weight > 0])


def _carried(linear: LinearMap, factor: Tensor) -> Tensor | None:
    """The g with linear(factor · x) = g · linear(x), if there is one."""
    mean, exact = (factor, True) if factor.numel() == 1 else _spread(linear, factor)
    return mean if exact else None
