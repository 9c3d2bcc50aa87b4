"""Any linear map between any two layouts: what it would cost, and the steps that do it.

A route has up to four steps:

1. If the map sums along an axis: add ciphertexts, then rotate and add once for each of the axis's slot bits.
2. If weights or masks are needed: multiply by diagonals, for one level. Otherwise move whole ciphertexts, for none.
3. If the result has a shorter period than the input: fold, with one rotation for each halving.
4. If the map broadcasts along an axis: rotate and add once for each slot bit where the input is not copied already.

Baby and giant steps are the low and the high bits of a shift, so layers of like size share their keys. Evenly spaced
giant steps run by Horner's rule and need one key between them, except in a matrix of 2^22 entries or more, whose steps
ranks can then share out.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from ringloom.ckks.block_matrix import count_rotations
from ringloom.ckks.layout import IndexBit, Integers, Layout, width
from ringloom.compile.packing import costs
from ringloom.compile.packing.axes import split_view, trimmed
from ringloom.compile.packing.diagonals import Diagonals, Submatrix
from ringloom.compile.packing.entries import SAMPLE_SIZE, count_entries, has_only_ones, sample_entries, structure
from ringloom.compile.packing.gathers import after_gather
from ringloom.compile.packing.products import identity_map
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.reduction import Reduction, reduce_map
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.maps.blocks import Ones, Sparse
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.support.errors import PlanningError

# Past so many steps of rotating and adding, diagonals may be cheaper, as many ciphertexts then share their rotations.
_MANY_DOUBLINGS = 24
# Past so many ciphertexts from each one, a second level costs less than it saves.
_MANY_PIECES = 32


@dataclass(frozen=True, eq=False)
class Route:
    """A reduction whose core is `matrices`, for one level, or `moves` of whole ciphertexts: (output, input, shift)."""

    reduction: Reduction
    matrices: tuple[Submatrix, ...]
    moves: tuple[tuple[int, int, int], ...]

    @property
    def gain(self) -> float:
        """The factor that is still to be applied to the result."""
        return 1.0 if self.matrices else self.reduction.core.gain

    def follow(self, inputs: Sequence[Part], recipe: Recipe, partial: int = 0) -> list[Part]:
        """The ciphertexts of the result, less `gain`. Unused slots must be zero in `inputs`.

        `partial` is a mask of slot bits in which the result has copies. They may then differ, and their mean is right.
        """
        reduction = self.reduction

        def rotate_and_add(x: Part, shifts: Sequence[int], left_out: int) -> Part:
            for shift in shifts:
                x = recipe.add(x, x if abs(shift) & left_out else recipe.rotate(x, shift))
            return x

        def run_core(sources: list[list[int]]) -> dict[int, Part]:
            @cache
            def source(number: int, shift: int) -> Part:
                if shift:
                    return recipe.rotate(source(number, 0), shift)
                total = reduce(recipe.add, (inputs[each] for each in sources[number]))
                # Below the source's period, the core reads the whole sum from one slot.
                return rotate_and_add(total, reduction.sums, partial & -reduction.source.period)

            results: dict[int, Part] = {}
            for piece in self.matrices:
                transformed = recipe.transform([source(number, 0) for number in piece.inputs], piece.matrix)
                results.update(zip(piece.outputs, transformed, strict=True))
            for output, number, shift in self.moves:
                moved = source(number, shift)
                results[output] = recipe.add(results[output], moved) if output in results else moved
            return results

        outputs: dict[int, Part] = {}
        for sources, targets in zip(reduction.inputs.tolist(), reduction.outputs.tolist(), strict=True):
            for number, x in run_core(sources).items():
                outputs |= dict.fromkeys(
                    targets[number], rotate_and_add(x, reduction.folds + reduction.spreads, partial)
                )
        if missing := set(range(reduction.outputs.size)) - set(outputs):
            outputs |= dict.fromkeys(missing, recipe.zero(inputs[0]))
        return [outputs[number] for number in range(len(outputs))]


# Planning packs one model for several rings, and most of its layouts come out the same.
_ROUTES: WeakKeyDictionary[LinearMap, dict[Hashable, Route]] = WeakKeyDictionary()


class Router:
    """Routes maps for one ring, and remembers its estimates."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.gathered = cache(after_gather)
        self._structure = cache(structure)
        self._estimates: dict[Hashable, tuple[float, bool]] = {}

    def cost(self, linear: LinearMap, source: Layout, target: Layout, may_overflow: bool = False) -> float:
        """An estimate from a sample of the entries, in rotations. An overflow needs a mask unless it is allowed."""
        if stops := self.detour(linear, source, target):
            return self._cost_through(linear, [source, *stops, target])
        return self._choose(linear, source, target, may_overflow)[0]

    def detour(self, linear: LinearMap, source: Layout, target: Layout) -> list[Layout]:
        """Layouts to pass through, for a map that takes a tensor apart and fills the slots with its pieces.

        The map itself leads to the first of them. One that permutes the elements is best done while they lie close.
        """
        if target.count < _MANY_PIECES * source.count or source.gather:
            return []
        if linear is identity_map(source.shape):
            return _halfway(source, target)
        if not (linear.is_gather and linear.count == math.prod(source.shape) == math.prod(target.shape)):
            return []
        dense = _without_copies(target)
        stops = [dense, *_halfway(dense, target)]
        is_cheaper = (
            self._cost_through(linear, [source, *stops, target]) < self._choose(linear, source, target, False)[0]
        )
        return stops if is_cheaper else []

    def _cost_through(self, linear: LinearMap, layouts: Sequence[Layout]) -> float:
        maps = [linear] + [identity_map(layouts[-1].shape)] * (len(layouts) - 2)
        return sum(self._choose(each, *ends, False)[0] for each, ends in zip(maps, pairwise(layouts), strict=True))

    def spreads(self, linear: LinearMap, source: Layout, target: Layout, may_overflow: bool = False) -> bool:
        """Whether it is cheaper to broadcast by rotating and adding than by diagonals."""
        return self._choose(linear, source, target, may_overflow)[1]

    def route(self, linear: LinearMap, source: Layout, target: Layout, broadcast: bool = True) -> Route:
        plain = self.without_gather(linear, source)
        if plain is None:
            raise PlanningError(
                "The interface's encrypted inputs leave out elements that this model reads. Build without `interface=`."
            )
        known = _ROUTES.setdefault(linear, {})
        key = (source, target, broadcast, self.keys.ratios if self.keys.available is None else self.keys)
        if key not in known:
            known[key] = self._assemble(reduce_map(*plain, target, broadcast))
        return known[key]

    def without_gather(self, linear: LinearMap, source: Layout) -> tuple[LinearMap, Layout] | None:
        """The map and the layout of the gathered tensor, or None if the gather drops what the map reads."""
        if not source.gather:
            return linear, source
        gathered = self.gathered(linear, source.gather)
        return (gathered, replace(source, shape=gathered.input_shape, gather=())) if gathered else None

    def _assemble(self, reduction: Reduction) -> Route:
        diagonals = Diagonals(reduction)
        terms = diagonals.terms(diagonals.labels(), self.keys)
        if not diagonals.moves_whole_ciphertexts(terms):
            return Route(reduction, tuple(diagonals.matrices(terms)), ())
        columns = (terms.outputs.tolist(), terms.inputs.tolist(), diagonals.whole_shifts(terms).tolist())
        return Route(reduction, (), tuple(zip(*columns, strict=True)))

    def _choose(self, linear: LinearMap, source: Layout, target: Layout, may_overflow: bool) -> tuple[float, bool]:
        """The cost, and whether to broadcast by rotate-and-add."""
        key = (self._structure(linear), source, target, may_overflow)
        if key not in self._estimates:
            best = (math.inf, True)
            if plain := self.without_gather(linear, source):
                reduction = reduce_map(*plain, target)
                needs_mask = reduction.overflows and not may_overflow
                copies = max(1.0, math.prod(plain[1].shape) / math.prod(source.shape))
                best = (self._estimate(reduction, needs_mask, copies), True)
                if needs_mask or (reduction.doublings > _MANY_DOUBLINGS and not linear.has_weights):
                    unspread = reduce_map(*plain, target, broadcast=False)
                    best = min(best, (self._estimate(unspread, False, copies), False))
            self._estimates[key] = best
        return self._estimates[key]

    def _estimate(self, reduction: Reduction, needs_mask: bool, copies: float) -> float:
        """A gather makes `copies` of each element. They cost as inputs, but no earlier work grows with their level."""
        core = reduction.core
        diagonals = Diagonals(reduction)
        ratios = self.keys.ratios
        groups, inputs, merged = reduction.inputs.shape
        outputs = reduction.outputs.shape[1]
        labels, hits = np.unique(diagonals.locate(sample_entries(core)), return_counts=True)
        terms, entries = diagonals.terms(labels, self.keys), count_entries(core)
        products = len(labels) if entries <= SAMPLE_SIZE else min(entries, _estimate_distinct(hits))

        work = inputs * ratios.addition * (merged - 1) + reduction.doublings
        if diagonals.moves_whole_ciphertexts(terms):
            shifts = diagonals.whole_shifts(terms)
            work += count_rotations(terms.inputs, shifts) + ratios.addition * (products - outputs)
            levels = int(needs_mask or not float(core.gain).is_integer())
        else:
            giants = np.unique(terms.giants)
            shifts = np.concatenate([terms.babies, np.diff(giants, prepend=0) if diagonals.is_chained else giants])
            work += ratios.baby_step * count_rotations(terms.inputs, terms.babies)
            work += ratios.decomposition * len(np.unique(terms.inputs[terms.babies != 0]))
            work += count_rotations(terms.outputs, terms.giants) + ratios.division * outputs
            diagonal = ratios.encoding + ratios.reading + costs.KEEPING_A_DIAGONAL
            distinct = min(products, 2 * max(inputs, outputs)) if _shares_masks(core) else products
            work += products * ratios.product + distinct * diagonal * reduction.diagonal_period / self.keys.slots
            levels = 1 + needs_mask
        shifts = np.unique(
            np.concatenate([shifts, np.array(reduction.sums + reduction.folds + reduction.spreads, int)])
        )
        work += costs.LEVEL_PER_CIPHERTEXT * levels * max(inputs / copies, outputs)
        once = costs.LEVEL * levels + self.keys.cost(shifts[shifts != 0]) + costs.ENTRY * entries
        return groups * work + once


def _shares_masks(core: LinearMap) -> bool:
    """The masks of a sum or a broadcast are the same few for every pair of ciphertexts, unless a skew mixes axes."""
    is_spread = any(isinstance(factor.block, Ones) and factor.block.count > 1 for factor in core.factors)
    is_skewed = any(isinstance(factor.block, Sparse) and len(factor.inputs) > 1 for factor in core.factors)
    return is_spread and not is_skewed and has_only_ones(core)


def _without_copies(layout: Layout) -> Layout:
    """The layout with its copies' slot bits given to the index bits that number its ciphertexts, as far as those go."""
    every = (IndexBit(axis, place) for axis, size in enumerate(layout.view) for place in range(width(size)))
    outer = (bit for bit in every if bit not in layout.bits)
    return replace(layout, bits=tuple(next(outer, bit) if bit == "copy" else bit for bit in layout.bits))


def _halfway(source: Layout, target: Layout) -> list[Layout]:
    """A layout to stop at between the two, or none.

    Making 8 ciphertexts of one and then 8 of each takes a quarter of the keys and products that making 64 at once does.
    """
    own, wanted = split_view(source).layout, split_view(target).layout
    bits = [*wanted.bits, *["copy"] * len(own.bits)]
    leaving = [
        at for at, bit in enumerate(own.bits) if isinstance(bit, IndexBit) and bit not in bits and bits[at] == "copy"
    ]
    if own.view != wanted.view or len(leaving) < width(_MANY_PIECES):
        return []
    first = leaving[len(leaving) // 2 :]
    return [replace(own, bits=trimmed("copy" if at in first else bit for at, bit in enumerate(own.bits)))]


def _estimate_distinct(hits: Integers) -> float:
    """How many labels there are, from how often a sample hit each of those that it saw (Chao 1984)."""
    once, twice = np.count_nonzero(hits == 1), np.count_nonzero(hits == 2)
    return float(len(hits) + once * (once - 1) / (2 * (twice + 1)))
