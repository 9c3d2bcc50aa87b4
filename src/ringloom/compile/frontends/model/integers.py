"""The ranges of integers: what an input that serves as an index or a mask accepts, and whether one could wrap."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Block, Operation, SSAValue

from ringloom.compile.analysis.intervals import bounds_from_ranges
from ringloom.compile.frontends.model.pieces import Pieces, numbered, pieces_of
from ringloom.compile.ops.table import tensor_operation
from ringloom.compile.tensor.emitter import Materials, Traced, constant_of, material_of
from ringloom.compile.tensor.interval import UNBOUNDED, Interval, between
from ringloom.compile.tensor.maps.blocks import Identity, Ones, Sparse
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.signature import Argument
from ringloom.ir.dialects import semantic
from ringloom.ir.dialects import torch as calls
from ringloom.ir.dialects.tensor import LinearOp
from ringloom.support.errors import CaptureError, InputError, PlanningError

Wrapping = dict[SSAValue, tuple[torch.dtype, str]]
"""Encrypted values that could outgrow their integer dtype, each with that dtype and the call that made it."""

# The `ignore_index` of a loss that was given none.
_DEFAULT_IGNORED = -100


class Origin(NamedTuple):
    """A value is the elements of input `position` at the row-major `places`, plus `offset`."""

    position: int
    places: Tensor
    offset: Tensor


class Indices:
    """Collects the bounds within which PyTorch accepts the elements of inputs that serve as indices or labels.

    `seen` has the samples of the inputs whose ranges are only guessed from those.
    """

    def __init__(self, inputs: Sequence[Traced], arguments: Sequence[Argument], seen: Mapping[int, Tensor]) -> None:
        self._positions = {value.value: position for position, value in enumerate(inputs)}
        self._arguments, self._seen = arguments, seen
        self._valid: dict[int, tuple[Tensor, Tensor]] = {}

    def note(self, indices: object, count: int, ignored: int | None = None, least: int = 0) -> None:
        """Records that `indices` lie from `least` to below `count`, unless they are `ignored`."""
        if not isinstance(indices, Traced) or (origin := self.origin(indices)) is None:
            return
        ends = [least, count - 1, *([ignored] if ignored is not None and self.may_equal(indices, ignored) else [])]
        size = math.prod(self._arguments[origin.position].shape)
        everything = torch.full((size,), math.inf, dtype=torch.float64)
        low, high = self._valid.get(origin.position, (-everything, everything))
        places, offset = origin.places.flatten(), origin.offset.flatten()
        self._valid[origin.position] = (
            low.scatter_reduce(0, places, min(ends) - offset, "amax"),
            high.scatter_reduce(0, places, max(ends) - offset, "amin"),
        )

    def may_equal(self, labels: Traced, ignored: int) -> bool:
        """Whether labels may take a loss's `ignore_index`. The default counts only if the inputs' range reaches it."""
        if ignored != _DEFAULT_IGNORED or (origin := self.origin(labels)) is None:
            return True
        argument = self._arguments[origin.position]
        return bool((argument.low.expand(argument.shape).flatten()[origin.places] + origin.offset <= ignored).any())

    def span(self, indices: Traced, count: int, signed: bool) -> range:
        """The values that indices into `count` entries may take. `signed` ones count from the end if negative."""
        least = -count if signed else 0
        if (origin := self.origin(indices)) is None:
            low, high = whole_range(indices) or (least, count - 1)
            return range(max(low, least), min(high + 1, count)) or range(count)
        argument, seen = self._arguments[origin.position], self._seen.get(origin.position)
        lows = argument.ends[0].expand(argument.shape) if seen is None else seen.amin(0)
        least = least if (lows.flatten()[origin.places] + origin.offset < 0).any() else 0
        self.note(indices, count, least=least)
        return range(least, count)

    def accepted(self, given: Collection[int], flags: Collection[int]) -> tuple[Argument, ...]:
        """The arguments, accepting every valid index and no other. A range that was `given` only narrows.

        The inputs at `flags` accept only zeros and ones, so floats among them become Booleans.
        """
        arguments = list(self._arguments)
        for position in flags:
            if arguments[position].dtype.is_floating_point:
                low, high = between(0, 1)
                arguments[position] = replace(arguments[position], dtype=torch.bool, low=low, high=high)
        for position, valid in self._valid.items():
            argument = arguments[position]
            low, high = (bound.reshape(argument.shape) for bound in valid)
            kept = low.isinf() | (position in given or position in flags)
            low, high = low.where(~kept, low.maximum(argument.low)), high.where(~kept, high.minimum(argument.high))
            if (low > high).any():
                raise InputError(f"input {position} serves as an index, and its range holds no valid one")
            arguments[position] = replace(argument, low=compact(low), high=compact(high))
        return tuple(arguments)

    def argument(self, position: int) -> Argument:
        return self._arguments[position]

    def pieces(self, x: Traced) -> Pieces | None:
        return pieces_of(x.value, list(self._positions), x.emitter.materials)

    def origin(self, x: Traced) -> Origin | None:
        """The elements of an input of integers that x is, but for rearrangement and a constant offset; or None."""
        if (position := self._positions.get(x.value)) is not None:
            is_whole = not self._arguments[position].dtype.is_floating_point
            return Origin(position, numbered(x), torch.zeros(x.shape, dtype=torch.float64)) if is_whole else None
        op, materials = x.value.owner, x.emitter.materials
        if not isinstance(op, LinearOp | semantic.Add | calls.Call) or not op.operands:
            return None
        if (origin := self.origin(Traced(x.emitter, op.operands[0]))) is None:
            return None
        if isinstance(op, LinearOp):
            move, places = material_of(op, materials).apply, origin.places.double()
            moved = move(places)
            # Only where a row of the map is a single 1 does it commute with squaring.
            if not ((move(torch.ones_like(places)) == 1).all() and torch.equal(move(places**2), moved**2)):
                return None
            return Origin(origin.position, moved.long(), move(origin.offset))
        if isinstance(op, semantic.Add):
            constant = constant_of(op.operands[1], materials)
            return None if constant is None else origin._replace(offset=origin.offset + constant)
        return origin if _is_conversion(op) else None


def whole_range(x: Traced) -> tuple[int, int] | None:
    """Bounds on x, if it follows from zeros and ones by sums and products with whole numbers.

    The program then relies on the `flags` among those.
    """
    emitter, waiting = x.emitter, [x.value]
    known: dict[SSAValue, Interval] = {}
    while waiting:
        value, op = waiting[-1], waiting[-1].owner
        if value in emitter.binary or value in emitter.flags:
            known[waiting.pop()] = between(0, 1)
        elif (constant := constant_of(value, emitter.materials)) is not None and _is_whole(constant):
            known[waiting.pop()] = Interval(constant.double(), constant.double())
        elif not isinstance(op, Operation) or not _keeps_whole(op, emitter.materials):
            return None
        elif unknown := [each for each in op.operands if each not in known]:
            waiting.append(unknown[0])
        else:
            (known[waiting.pop()],) = tensor_operation(op, emitter.materials).bounds(*map(known.get, op.operands))
    low, high = known[x.value].extent
    if not -UNBOUNDED < low <= high < UNBOUNDED:
        return None
    emitter.flags.update(dict.fromkeys(emitter.flags.keys() & known.keys(), True))
    return round(low), round(high)


def _is_whole(constant: Tensor) -> bool:
    return bool((constant.double() % 1 == 0).all())


def _keeps_whole(op: Operation, materials: Materials) -> bool:
    if not isinstance(op, LinearOp):
        return isinstance(op, semantic.Add | semantic.Subtract | semantic.Multiply)
    linear = material_of(op, materials)
    weighted = [factor.block for factor in linear.factors if not isinstance(factor.block, Identity | Ones)]
    return linear.gain % 1 == 0 and all(_is_whole(b.values if isinstance(b, Sparse) else b.scaled()) for b in weighted)


def _is_conversion(op: Operation) -> bool:
    return isinstance(op, calls.Call) and op.get(calls.TARGET) == "aten._to_copy.default"


def refuse_wrapping(wrapping: Wrapping, block: Block, materials: Materials, arguments: Sequence[Argument]) -> None:
    """PyTorch wraps an integer that outgrows its dtype, and CKKS cannot. So the ranges must prove that none does.

    For `int64`, a value on which they prove no bound at all passes, as public work is opaque to the proof.
    """
    if not wrapping:
        return
    known: dict[SSAValue, Interval] = {v: Interval(*a.ends) for v, a in zip(block.args, arguments, strict=True)}
    for op in block.ops:
        if _is_conversion(op) and (source := op.operands[0]) in known:
            keeps = source in block.args or calls.call_arguments(op, op.operands)[1].get("dtype") == torch.float64
            known |= {op.results[0]: known[source]} if keeps else {}
    bounds = bounds_from_ranges(block, materials, known)
    for value, (dtype, call) in wrapping.items():
        limits = torch.iinfo(dtype)
        low, high = bounds[value].extent if value in bounds else (0, 0)
        if limits.min - 1 < low and high < limits.max + 1:
            continue
        if dtype != torch.int64:
            raise CaptureError(
                f"{call} may leave the range of {dtype}, where PyTorch wraps around and encrypted data cannot; "
                "convert the operands to int64 or float first, or narrow the ranges"
            )
        if (size := max(-low, high)) < math.sqrt(UNBOUNDED):
            raise PlanningError(
                f"{call} may reach {size:.3g} on accepted inputs, and so overflow {dtype}. Convert the operands to "
                "float first and return a float if a near value will do, or narrow the ranges."
            )
