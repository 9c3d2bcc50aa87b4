"""Any linear map between any two layouts: what it would cost, and its cheapest `Route`.

Baby and giant steps are the low and the high bits of a shift, so layers of like size share their keys. Evenly spaced
giant steps run by Horner's rule and need one key between them, except in a matrix of 2^22 entries or more, whose steps
ranks can then share out.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from operator import itemgetter
from weakref import WeakKeyDictionary

import numpy as np

from ringloom.ckks.block_matrix import count_rotations
from ringloom.ckks.layout import IndexBit, Integers, Layout, width
from ringloom.compile.packing import costs
from ringloom.compile.packing.axes import split_view, trimmed
from ringloom.compile.packing.diagonals import Diagonals, Partner, Terms
from ringloom.compile.packing.entries import SAMPLE_SIZE, count_entries, has_only_ones, sample_entries, structure
from ringloom.compile.packing.gathers import after_gather
from ringloom.compile.packing.products import identity_map
from ringloom.compile.packing.reduction import Reduction, reduce_map
from ringloom.compile.packing.route import PAIRED_GAIN, Pairing, Route
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.maps.blocks import Ones, Sparse
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.support.errors import PlanningError

# Past so many steps of rotating and adding, diagonals may be cheaper, as many ciphertexts then share their rotations.
_MANY_DOUBLINGS = 24
# Past so many ciphertexts from each one, a second level costs less than it saves.
_MANY_PIECES = 32
# A core of fewer rotations than this cannot make up for joining and splitting its ciphertexts.
_WORTH_PAIRING = 16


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
        key = (source, target, broadcast, replace(self.keys, slots=0) if self.keys.available is None else self.keys)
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
        if moves := diagonals.moves(labels := diagonals.labels()):
            return Route(reduction, (), tuple(zip(*(column.tolist() for column in moves), strict=True)))
        _, terms, pairing = self._cheapest(reduction, diagonals, labels, np.ones(len(labels), np.int64), len(labels))
        partner = pairing if isinstance(pairing, Partner) else None
        matrices = diagonals.matrices(terms, PAIRED_GAIN if pairing else 1.0, partner)
        return Route(reduction, tuple(matrices), (), pairing)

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
        core, diagonals, ratios = reduction.core, Diagonals(reduction), self.keys.ratios
        groups, inputs, merged = reduction.inputs.shape
        outputs, entries = reduction.outputs.shape[1], count_entries(core)
        labels, hits = np.unique(diagonals.locate(sample_entries(core)), return_counts=True)
        products = len(labels) if entries <= SAMPLE_SIZE else min(entries, _estimate_distinct(hits))
        if moves := diagonals.moves(labels):
            work = reduction.doublings + count_rotations(*moves[1:]) + ratios.addition * (products - outputs)
            cost = groups * work + self._key_cost(reduction, moves[2])
            levels = int(needs_mask or not float(core.gain).is_integer())
        else:
            distinct = min(products, 2 * max(inputs, outputs)) if _shares_masks(core) else products
            diagonal = ratios.encoding + ratios.reading + costs.KEEPING_A_DIAGONAL
            cost = self._cheapest(reduction, diagonals, labels, hits, products)[0]
            cost += groups * distinct * diagonal * reduction.diagonal_period / self.keys.slots
            levels = 1 + needs_mask
        work = inputs * ratios.addition * (merged - 1) + costs.LEVEL_PER_CIPHERTEXT * levels * max(
            inputs / copies, outputs
        )
        return cost + groups * work + costs.LEVEL * levels + costs.ENTRY * entries

    def _key_cost(self, reduction: Reduction, *shifts: Sequence[int] | Integers) -> float:
        doublings = reduction.sums + reduction.folds + reduction.spreads
        distinct = np.unique(np.concatenate([*shifts, doublings]).astype(np.int64))
        return self.keys.cost(distinct[distinct != 0])

    def _cheapest(
        self, reduction: Reduction, diagonals: Diagonals, labels: Integers, hits: Integers, products: float
    ) -> tuple[float, Terms, Pairing]:
        """The cost of the steps and keys of a core, its terms, and what lies in the imaginary parts.

        A sample has hit each of the `labels` so often, and there are so many `products` in all.
        """
        ratios, groups = self.keys.ratios, len(reduction.inputs)

        def priced(pairing: Pairing, labels: Integers, products: float) -> tuple[float, Terms, Pairing]:
            # The keys of an interface were most likely made for the steps that are best with any keys.
            best = with_keys(replace(self.keys, available=None), pairing, labels, products)
            return best if best[0] < costs.PROHIBITIVE else with_keys(self.keys, pairing, labels, products)

        def with_keys(keys: Keys, pairing: Pairing, labels: Integers, products: float) -> tuple[float, Terms, Pairing]:
            runs = -(-groups // 2) if pairing == "groups" else groups
            terms, outputs = diagonals.terms(labels, keys, runs), reduction.outputs.shape[1]
            shift = pairing.shift if isinstance(pairing, Partner) else 0
            work = reduction.doublings + products * ratios.product + ratios.division * outputs
            shifted, babies = diagonals.shifted(terms), terms.babies - terms.firsts
            work += ratios.baby_step * count_rotations(shifted, babies)
            work += ratios.decomposition * len(np.unique(shifted[babies != 0]))
            work += count_rotations(terms.outputs, terms.giants) + count_rotations(terms.inputs, terms.firsts)
            if pairing:
                work += np.count_nonzero(np.bincount(terms.inputs)) * (2 if shift else 1) + outputs
            giants = _chained(terms.giants) if diagonals.is_chained else terms.giants
            once = self._key_cost(reduction, babies, _chained(terms.firsts), giants, [shift])
            return runs * work + once + costs.PAIRING * bool(pairing), terms, pairing

        found = [priced(None, labels, products)]
        if self.keys.conjugates and found[0][0] > _WORTH_PAIRING:
            if groups > 1:
                found.append(priced("groups", labels, products))
            for partner, firsts in diagonals.partners(labels) if groups % 2 else ():
                firsts, which = np.unique(firsts, return_inverse=True)
                seen = len(firsts) if products == len(labels) else _estimate_distinct(np.bincount(which, hits))
                found.append(priced(partner, firsts, min(max(seen, products / 2), products)))
        return min(found, key=itemgetter(0))


def _chained(shifts: Integers) -> list[int]:
    """The steps from zero through all the shifts."""
    return [after - before for before, after in pairwise([0, *np.unique(shifts).tolist()])]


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
