"""Chooses the storage scale of each value of a program, so that few multiplications by constants remain."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.analysis.runs import CalibrationRuns, survey
from ringloom.compile.tensor.contraction import Contraction, labelled_axes
from ringloom.compile.tensor.emitter import Materials, constant_of, material_of
from ringloom.compile.tensor.maps.blocks import Ones
from ringloom.compile.tensor.maps.compose import scales_in_place
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.scaling.factors import ONE, SCALABLE, carried_through, contracted, spread_over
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
from ringloom.compile.tensor.values import shape_of
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects.tensor import ContractOp, LinearOp, OneHotOp, PolynomialOp
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation

# The elements of the run on samples that finds the size of each value.
_WORK = 2**24
# A product or sum that is stored outside these sizes is scaled back, at the cost of a level.
_SMALLEST = 2.0**-10
_LARGEST = 2.0**12
# A product that a polynomial can raise for free is raised from below this size.
_SMALL_PRODUCT = 0.25
# The margins of ranges then lower it again, by up to this factor.
_MOST_LOWERED = 4
# The columns of a map's result get scales of their own if they are this far apart, in at least so many values.
_FAR_APART = 256
_ENOUGH_VALUES = 16
# The elements of a scale stay apart if they differ by more than this factor. Otherwise one number serves all.
_COLUMN_RATIO = 8
# A result's units are public. With weights behind them, they tell apart only elements that differ by this factor.
_PUBLIC_STEP = 256


class _Demand(NamedTuple):
    """An operand that has to be stored with a certain scale. One that does not get it costs a level."""

    urgent: bool
    op: Operation
    position: int
    scale: StorageScale


class ScaleAssignment:
    """`assign` gives each value a scale in terms of variables, and notes the demands. `solve` then meets those."""

    def __init__(self, compilation: Compilation) -> None:
        self._runs = CalibrationRuns(compilation)
        self.block = self._runs.block
        self._materials: Materials = compilation.material_bindings
        self._seen = survey(self._runs, _WORK)
        self._numbers = itertools.count()
        self._scales: dict[SSAValue, StorageScale] = {}
        self._depths: dict[SSAValue, int] = {}
        self._terms: dict[SSAValue, int] = {}
        self._raising: dict[SSAValue, Variable] = {}
        self._of_polynomials: set[Variable] = set()
        self._demands: list[_Demand] = []
        self._holds_weights = False  # whether a scale's elements may differ by the model's own factors
        request, signature = self._runs.request, self._runs.signature
        for position, (value, argument) in enumerate(zip(self.block.args, signature.arguments, strict=True)):
            if any(isinstance(use.operation, OneHotOp) for use in value.uses):
                self._scales[value], self._depths[value] = StorageScale(ONE), 0
            elif not argument.public:
                size = torch.maximum(argument.low.abs(), argument.high.abs())
                if position in request.feedback.values() and self._seen[value].peak > 0:
                    size = ONE * self._seen[value].peak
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
            return ONE
        sizes = peaks.reshape(-1, peaks.shape[-1]).amax(0)
        sizes = sizes.where(sizes > 1e-12 * sizes.max(), sizes.max())
        observations = self._seen[value].samples * peaks.numel() // len(sizes)
        return _profile(sizes) if observations >= _ENOUGH_VALUES and sizes.min() < sizes.max() / _FAR_APART else ONE

    def _free(
        self, value: SSAValue, profile: Tensor = ONE, accepts: Callable[[Tensor], bool] | None = None
    ) -> StorageScale:
        """A scale with a new variable, which stores the value at a size of 1 unless a demand decides otherwise."""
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
        if not isinstance(op, SCALABLE):
            # Nothing is known of how it scales, so it works on the values themselves.
            for index in (index for index, operand in enumerate(op.operands) if is_encrypted(operand)):
                self._demand(op, index, StorageScale(ONE), urgent=True)
            return StorageScale(ONE), 1
        result, given = op.results[0], self._scales[op.operands[0]]
        if isinstance(op, PolynomialOp):
            self._demand(op, 0, StorageScale(ONE), urgent=True)
            self._of_polynomials.update((scale := self._free(result)).powers)
            return scale, (len(material_of(op, self._materials)) - 1).bit_length()
        if isinstance(op, LinearOp):
            return self._scale_of_map(op, material_of(op, self._materials), given), 1
        if isinstance(op, semantic.Negate):
            return given * StorageScale(-ONE), 0
        if isinstance(op, ContractOp):
            return self._scale_of_contraction(op), 1
        other, cost = op.operands[1], 0
        if isinstance(op, semantic.Multiply):
            constant = constant_of(other, self._materials)
            self._holds_weights |= constant is not None and compact(constant).numel() > 1
            if is_encrypted(other):
                scale, cost = self._raised(result, given * self._scales[other]), 1
            elif constant is not None and is_one(constant):
                scale = given * StorageScale(ONE, {Variable(next(self._numbers), INVARIANT): 1})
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

    def _raised(self, product: SSAValue, scale: StorageScale) -> StorageScale:
        """A product that would be stored too small, as that of a value and its reciprocal is, with a larger factor.

        The polynomial that gives that factor can scale it for free.
        """
        stored = self._stored(product, (scale := scale.solved()).factor)
        for variable, power in sorted(scale.powers.items(), key=lambda item: -item[0].number):
            if stored < _SMALL_PRODUCT and power == 1 and variable in self._of_polynomials:
                step = nearest_power(torch.tensor(max(stored, _MOST_LOWERED / _LARGEST), dtype=torch.float64))
                rest = self._raising[product] = Variable(variable.number, exponent=variable.exponent)
                variable.solution = StorageScale(step, {rest: 1})
                return scale.solved()
        return scale

    def _common(self, value: SSAValue, sources: list[SSAValue]) -> StorageScale:
        """A free scale for a value that joins others, with the columns of the one whose columns differ most.

        Those must suit the value. The gains of a normalisation do not suit the sum that it goes into.
        """
        profile = max((_profile(self._scales[source].factor) for source in sources), key=_spread)
        if profile.numel() > 1 and (seen := self._seen.get(value)) and seen.peaks.any():
            shape = (1,) * (seen.peaks.dim() - profile.dim()) + tuple(profile.shape)
            along = [axis for axis, size in enumerate(shape) if size == 1]
            peaks = seen.peaks.amax(along, keepdim=True) if along else seen.peaks
            profile = ONE if _spread(peaks / profile) > _spread(peaks) else profile
        return self._free(value, profile, lambda _: True)

    def _scale_of_map(self, op: Operation, linear: LinearMap, given: StorageScale) -> StorageScale:
        result = op.results[0]
        for variable in given.powers:
            variable.restrict(lambda tensor: scales_in_place(linear, tensor, outputs=False))
        if linear.has_weights or linear.gain == 0:
            self._holds_weights = True
            if not scales_in_place(linear, given.factor, outputs=False):
                return self._free(result, _profile(spread_over(linear, given.factor.abs())[0]))
            columns = self._columns(result)
            profile = columns if scales_in_place(linear, columns, outputs=True) else ONE
            return self._free(result, profile, lambda tensor: scales_in_place(linear, tensor, outputs=True))
        carried = carried_through(linear, given.factor)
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
        """The scale of an operand has to be the same along the summed axes, and along all if they are sheared."""
        contraction, scales = Contraction.of(op), []
        for index, term in enumerate((contraction.left, contraction.right)):
            value, scale = op.operands[index], self._scales[op.operands[index]]
            axes = labelled_axes(shape_of(value), term)
            summed = [axes[label] for label in (term if contraction.sheared else contraction.summed)]
            even = compact(scale.factor.expand(shape_of(value)).abs().amax(summed, keepdim=True))
            if scale.factor.numel() > 1 and not is_one(scale.factor / even):
                self._demand(op, index, scale := self._free(value, _profile(even)), urgent=True)
            else:
                for variable in scale.powers:
                    variable.restrict(None)
            scales.append(scale)
        factor = contracted(op, [scale.factor for scale in scales])
        if not _SMALLEST <= self._stored(op.results[0], factor) <= _LARGEST:
            return self._free(op.results[0], _profile(factor), lambda _: True)
        return StorageScale(factor, (StorageScale(ONE, scales[0].powers) * StorageScale(ONE, scales[1].powers)).powers)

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
        for product, variable in self._raising.items():
            # Demands on its other factor may have lowered it again.
            if (scale := self._scales[product].solved()).powers.get(variable) == 1:
                stored = min(max(self._stored(product, scale.factor), 1 / _MOST_LOWERED), 1.0)
                variable.solution = StorageScale(nearest_power(torch.tensor(stored, dtype=torch.float64)))
        balance([(scale, self._stored(x, scale.solved().factor)) for x, scale in self._scales.items()])

        def unit(scale: StorageScale) -> Tensor:
            return nearest_power(scale.solved().factor)

        arguments = tuple(
            argument if argument.public else replace(argument, unit=unit(self._scales[value]))
            for value, argument in zip(self.block.args, signature.arguments, strict=True)
        )
        results = tuple(replace(result, unit=unit(fixed[index])) for index, result in enumerate(signature.results))
        return replace(signature, arguments=arguments, results=results)

    def solution(self) -> tuple[dict[SSAValue, Tensor], dict[tuple[Operation, int], Tensor]]:
        """After `solve`: the scale of each value, and that which each operand with a demand has to have."""
        factors = {value: scale.solved().factor for value, scale in self._scales.items()}
        wanted = {(demand.op, demand.position): demand.scale.solved().factor for demand in self._demands}
        return factors, wanted


def _profile(factor: Tensor) -> Tensor:
    """A scale's sizes as powers of two, or just 1 if they are all alike."""
    sizes = factor.abs()
    return compact(nearest_power(sizes / sizes.max())) if sizes.max() > _COLUMN_RATIO * sizes.min() else ONE


def _spread(sizes: Tensor) -> float:
    return (sizes.max() / sizes[sizes > 0].min()).item()


def _coarse_profile(sizes: Tensor) -> Tensor:
    """Sizes over the largest, rounded up to powers of `_PUBLIC_STEP`."""
    return compact(_PUBLIC_STEP ** ((sizes / sizes.max()).log2() / math.log2(_PUBLIC_STEP)).ceil())


def _powers_of_two(size: Tensor) -> Tensor:
    size = size.where(size > 0, size.max()) if size.max() > 0 else ONE
    return compact(nearest_power(size if size.max() > _COLUMN_RATIO * size.min() else size.max()))
