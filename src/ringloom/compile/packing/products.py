"""The two algorithms for a contraction of encrypted tensors: the layouts that they need, their cost and their steps.

In both, an operand is copied across the slot bits of the axes that it lacks, and batch axes lie alike in all layouts.

- *Broadcast*: multiply, and sum by a linear map from the layout of the products to any other.
- *Diagonals*: the top slot bits, along which a rotation is cyclic, hold a summed axis of the left operand and a free
  axis of the result. The right operand comes as diagonals, which multiply rotations of the left one in baby and giant
  steps (Halevi and Shoup 2018; for encrypted matrices, Jiang et al. 2018 and THOR, Moon et al. 2024).

A product with a side shorter than 16, such as a matrix times a vector, is captured as broadcasts, a product and a sum.
Those can then leave a loop, or merge with the maps around them.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce, wraps
from weakref import WeakValueDictionary

import numpy as np
import torch

from ringloom.ckks.layout import Bit, IndexBit, Integers, Layout, width
from ringloom.compile.packing import costs
from ringloom.compile.packing.axes import split_view, trimmed
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.contraction import Contraction, Skew, labelled_axes
from ringloom.compile.tensor.maps.blocks import Identity, Ones, Sparse
from ringloom.compile.tensor.maps.constructors import make_map, reshape_map
from ringloom.compile.tensor.maps.linear_map import Factor, LinearMap, Shape

Bits = tuple[tuple[str, int], ...]
"""For each slot bit from the lowest, the letter of an axis and a place in its index, or "gap" or "copy" and 0."""

# Pricing a scheme's conversions is slow, so it is done only within this factor of the best rough cost.
_WORTH_PRICING = 1.7
# One that leaves an operand in place gets more room, as rough costs flatter the conversions that it saves.
_IN_PLACE = 2.0
# By diagonals, any number of bits takes about this many rotations for each ciphertext: to copy across, and to sum.
_COPYING = 1
_GATHERING = 3


@dataclass(frozen=True)
class Scheme:
    """One way to do a contraction, at the cost `work`. `layouts` are those of its operands and of what it makes.

    `maps` bring the operands there, and the last gives the result: a broadcast makes products, which that map sums.
    If `swapped`, `contraction` takes the operands in the other order.
    """

    layouts: tuple[Layout, ...]
    swapped: bool
    contraction: Contraction = field(compare=False)
    maps: tuple[LinearMap, ...] = field(compare=False)
    work: float = field(compare=False)
    result: Layout = field(compare=False)
    """The layout of the result that is cheapest to reach."""

    def __str__(self) -> str:
        skew = self.contraction.skew
        if self.contraction.sheared:
            return "sheared"
        return f"{skew.diagonals} diagonals in {skew.babies} baby steps" if skew else "broadcast"


class Schemes:
    """The schemes worth trying for a contraction of operands of `shapes`."""

    def __init__(self, contraction: Contraction, shapes: Sequence[Shape], keys: Keys) -> None:
        self._shapes = (*shapes, contraction.shape)
        self._keys = keys
        self._room = width(keys.slots)
        self._orders = contraction, replace(contraction, left=contraction.right, right=contraction.left)
        self._terms = (contraction.left, contraction.right, contraction.output)
        self._sizes = contraction.sizes
        batch = [label for label in contraction.output if label in contraction.left and label in contraction.right]
        left, right = (self._bits(self._free(order)) for order in self._orders[::-1])
        summed = self._bits(contraction.summed)
        tiles = [self._broadcast(low + summed) for low in self._tiles(right, left, self._bits(batch))]
        self._for_inputs = min(tiles, key=_as_inputs)
        found = [min(tiles, key=_with_copying)]
        for swapped, own in enumerate((left, right)):
            tried = (self._diagonals(low, bool(swapped)) for low in self._tiles(own, self._bits(batch)))
            found += sorted(filter(None, tried), key=_with_copying)[:1]
        self._limit = _WORTH_PRICING * min(map(_with_copying, found))
        self.likely = [scheme for scheme in found if _with_copying(scheme) <= self._limit]
        """The best of each kind, for operands that the server has computed."""

    def beside(self, known: Iterable[tuple[int, Layout]], has_inputs: bool) -> Iterator[Scheme]:
        """The likely schemes, and those that keep the low bits of the layouts that operands or the result have."""
        yield from [*self.likely, self._for_inputs] if has_inputs else self.likely
        for port, layout in known:
            if not layout.gather and (layout := split_view(layout).layout).view == self._lengths(port):
                kept = tuple(bit for bit in self._labelled(port, layout) if bit[0] in self._terms[2])
                found: list[Scheme | None] = [self._broadcast(kept + self._bits(self._orders[0].summed))]
                for swapped, order in enumerate(self._orders):
                    low = tuple(bit for bit in kept if bit[0] != self._longest(self._free(order)))
                    found.append(self._diagonals(low, bool(swapped)))
                yield from (scheme for scheme in found if scheme and _with_copying(scheme) <= self._limit)
                around = [self._around(port, layout, give_way) for give_way in ("", self._orders[0].summed) if port < 2]
                yield from (scheme for scheme in around if _with_copying(scheme) <= _IN_PLACE * self._limit)

    def _around(self, port: int, layout: Layout, give_way: str = "") -> Scheme:
        """The broadcast that leaves an operand in place, but for the axes that `give_way`.

        The other operand's free axes go where those were, and where it has copies.
        """
        term, new = self._terms[port], iter(self._bits(self._free(self._orders[port])))
        own = [(term[bit.axis], bit.place) if isinstance(bit, IndexBit) else (bit, 0) for bit in layout.bits]
        placed = [next(new, bit) if bit[0] in ("copy", *give_way) else bit for bit in own]
        return self._broadcast((*placed, *new, *(bit for bit in own if bit[0] in [*give_way] and bit not in placed)))

    def dense_layouts(self, port: int) -> Iterator[Layout]:
        """Layouts without copies for an operand or the result, a cheap conversion away from the likely schemes.

        Batch axes keep their slot bits. Each other axis in turn takes the top bits, and the rest fill up the low ones.
        """
        term = self._terms[port]
        matrix = [label for label in term if not all(label in each for each in self._terms)]
        for scheme, top in itertools.product(self.likely, matrix):
            result = enumerate(self._labelled(2, scheme.result))
            batch = {number: bit for number, bit in result if bit[0] in term and bit[0] not in matrix}
            below = min(batch, default=self._room - min(len(self._bits(top)), self._room))
            low = self._bits([label for label in matrix if label != top])[:below]
            yield self._layout(term, self._shapes[port], (*low, *batch.values(), *self._bits(top))[: self._room])

    def _lengths(self, port: int) -> Shape:
        return self._orders[0].lengths(self._terms[port])

    def _labelled(self, port: int, layout: Layout) -> Bits:
        return tuple((self._terms[port][bit.axis], bit.place) for bit in layout.bits if isinstance(bit, IndexBit))

    def _free(self, order: Contraction) -> list[str]:
        """The axes that only the right operand gives the result."""
        return [label for label in order.right if label not in order.left]

    def _longest(self, labels: Iterable[str]) -> str:
        return max(labels, key=self._sizes.__getitem__, default="")

    def _bits(self, labels: Sequence[str]) -> Bits:
        return tuple((label, place) for label in reversed(labels) for place in range(width(self._sizes[label])))

    def _tiles(self, *groups: Bits) -> Iterator[Bits]:
        for counts in itertools.product(*(range(len(group) + 1) for group in groups)):
            if sum(counts) <= self._room:
                yield tuple(bit for group, count in zip(groups, counts, strict=True) for bit in group[:count])

    def _layout(self, term: str, shape: Shape, bits: Bits) -> Layout:
        own: list[Bit] = [
            IndexBit(term.index(label), place) if label in [*term] else "gap" if label == "gap" else "copy"
            for label, place in bits
        ]
        return Layout(shape, self._orders[0].lengths(term), trimmed(own))

    def _broadcast(self, bits: Bits) -> Scheme:
        order, bits = self._orders[0], bits[: self._room]
        every = order.output + order.summed
        shapes = (*self._shapes[:2], order.lengths(every))
        layouts = tuple(
            self._layout(*each, bits) for each in zip((order.left, order.right, every), shapes, strict=True)
        )
        result = self._layout(order.output, order.shape, tuple(bit for bit in bits if bit[0] not in [*order.summed]))
        maps = (*map(identity_map, shapes[:2]), sum_map(shapes[2], order.shape))
        work = layouts[2].count * (self._keys.ratios.multiplication - 1) + result.count
        return Scheme(layouts, False, order, maps, work, result)

    def _diagonals(self, low: Bits, swapped: bool) -> Scheme | None:
        order = self._orders[swapped]
        shapes = self._shapes[1::-1] if swapped else self._shapes[:2]
        summed, free = self._longest(order.summed), self._longest(self._free(order))
        rows, columns = (self._bits(label)[: self._room - len(low)] for label in (summed, free))
        if not rows or not columns:
            return None
        left = self._layout(order.left, shapes[0], low + rows)
        result = self._layout(order.output, order.shape, low + columns)
        top = low + tuple((free, place) for place in range(max(len(rows), len(columns))))
        skews = (Skew(summed, free, 1 << len(rows), 1 << len(columns), 1 << n) for n in range(len(top) - len(low) + 1))
        orders = [replace(order, skew=skew) for skew in skews if skew.babies <= skew.diagonals]
        work, order = min(((self._work(each, left, result, len(top)), each) for each in orders), key=lambda p: p[0])
        assert order.skew is not None
        skewed = _skew_map(shapes[1], order.right, order.skew)
        right = replace(self._layout(order.right, skewed.output_shape, top), view=skewed.output_shape)
        step = -1 if swapped else 1
        maps = (*(identity_map(shapes[0]), skewed)[::step], identity_map(order.shape))
        return Scheme((*(left, right)[::step], result), swapped, order, maps, work, result)

    def _work(self, order: Contraction, left: Layout, result: Layout, bits: int) -> float:
        """The cost of `by_diagonals`, with `bits` slot bits in its products."""
        babies, giants, unit = _steps(order, 1 << bits)
        blocks = math.prod(left.grid[order.left.index(label)] for label in order.summed)
        folds = _folds(result, 1 << bits)
        shifts = {*(-unit * step for step in range(1, babies)), *folds, *([-unit * babies] if giants > 1 else [])}
        ratios = self._keys.ratios
        # A multiplication is a product and a key switch, which the products of a giant step share.
        each = giants * (1 + blocks * babies * (ratios.multiplication - 1 + ratios.addition)) + giants - 1 + len(folds)
        rotations = left.count * (babies > 1) * (1 + (ratios.baby_step + ratios.division) * (babies - 2))
        return result.count * each + rotations + self._keys.cost(np.array(sorted(shifts), np.int64))


def _with_sums(scheme: Scheme) -> float:
    summed = [
        bit for bit in scheme.layouts[2].bits if isinstance(bit, IndexBit) and bit.axis >= len(scheme.result.view)
    ]
    return scheme.work + scheme.result.count * min(len(summed), _GATHERING)


def _as_inputs(scheme: Scheme) -> float:
    """The cost if the client packs the operands and takes the result as it is."""
    inputs = sum(layout.count for layout in scheme.layouts[:2])
    return _with_sums(scheme) + costs.INPUT * inputs + costs.RESULT * scheme.result.count


def _with_copying(scheme: Scheme) -> float:
    """Roughly the cost if the server takes dense operands apart and copies them, and gathers a dense result."""
    layouts = (*scheme.layouts[:2], scheme.result)
    return _with_sums(scheme) + sum(layout.count * (1 + min(layout.copies.bit_count(), _COPYING)) for layout in layouts)


def _shared(make: Callable[..., LinearMap]) -> Callable[..., LinearMap]:
    """Gives the same map for the same arguments for as long as it is in use.

    Routes are remembered by their map, and encoded diagonals by their route, so a map that stayed would keep both.
    """
    known: WeakValueDictionary[Hashable, LinearMap] = WeakValueDictionary()
    return wraps(make)(lambda *arguments: known.get(arguments) or known.setdefault(arguments, make(*arguments)))


@_shared
def identity_map(shape: Shape) -> LinearMap:
    return reshape_map(shape, shape)


@_shared
def sum_map(products: Shape, result: Shape) -> LinearMap:
    """Sums the last axes of the products. The first are those of the result that are longer than 1."""
    kept = [axis for axis, size in enumerate(result) if size > 1]
    factors = [Factor((at,), (axis,), Identity(result[axis])) for at, axis in enumerate(kept)]
    summed = tuple(range(len(kept), len(products)))
    return make_map(products, result, [*factors, Factor(summed, (), Ones(1, math.prod(products[len(kept) :])))])


@_shared
def _skew_map(shape: Shape, term: str, skew: Skew) -> LinearMap:
    axes, pair = labelled_axes(shape, term), skew.summed + skew.free
    matrix = [shape[axes[label]] for label in pair]
    sizes = {label: shape[axis] for label, axis in axes.items()} | dict(zip(pair, skew.shape(*matrix), strict=True))
    diagonal, x = skew.places(*matrix)
    rows, columns = (diagonal * sizes[skew.free] + x).flatten().sort()
    block = Sparse((sizes[pair[0]] * sizes[pair[1]], len(rows)), rows, columns, torch.ones(len(rows)).double())
    factors = [Factor((axes[label],), (at,), Identity(sizes[label])) for at, label in enumerate(term)]
    factors = [factor for factor, label in zip(factors, term, strict=True) if label not in pair]
    factors.append(Factor(tuple(axes[label] for label in pair), tuple(map(term.index, pair)), block))
    return replace(make_map(shape, [sizes[label] for label in term], factors), strides=())


def _steps(contraction: Contraction, period: int) -> tuple[int, int, int]:
    """The numbers of baby and of giant steps, and the shift from one diagonal to the next."""
    skew = contraction.skew
    assert skew is not None
    return skew.babies, skew.diagonals // skew.babies, period // skew.length


def _folds(result: Layout, period: int) -> list[int]:
    return [-(1 << number) for number in range(len(result.bits), width(period))]


def _numbers(term: str, layout: Layout, output: str, grid: Shape, summed: str = "") -> Integers:
    """For each ciphertext of a `grid` along `output`, the numbers of an operand's ciphertexts along `summed`."""
    sizes = dict(zip(term, layout.grid, strict=True))
    order = [term.index(x) for x in output + summed if x in term]
    own = np.arange(layout.count).reshape(layout.grid).transpose(order)
    own = own.reshape([sizes.get(label, 1) for label in output] + [-1])
    return np.broadcast_to(own, (*grid, own.shape[-1])).reshape(math.prod(grid), -1)


def by_broadcast(
    contraction: Contraction, layouts: Sequence[Layout], recipe: Recipe, xs: Sequence[Part], ys: Sequence[Part]
) -> list[Part]:
    """The products, in the last of the `layouts`. The others are those of the operands."""
    every = contraction.output + contraction.summed
    terms = (contraction.left, contraction.right)
    left, right = (
        _numbers(*each, every, layouts[2].grid).ravel().tolist() for each in zip(terms, layouts, strict=False)
    )
    return [recipe.multiply(xs[x], ys[y]) for x, y in zip(left, right, strict=True)]


def by_diagonals(
    contraction: Contraction, layouts: Sequence[Layout], recipe: Recipe, xs: Sequence[Part], ys: Sequence[Part]
) -> list[Part]:
    """The products of one giant step are added before they are relinearized and rescaled."""
    assert contraction.skew is not None
    period, along = max(layout.period for layout in layouts), contraction.skew.summed
    babies, giants, unit = _steps(contraction, period)
    numbers = (
        _numbers(term, layout, contraction.output, recipe.layout.grid, contraction.summed.replace(along, "") + along)
        for term, layout in zip((contraction.left, contraction.right), layouts, strict=True)
    )

    @cache
    def rotated(x: Part, baby: int) -> Part:
        return recipe.rotate(x, -unit * baby) if baby else x

    def giant_step(left: list[int], right: list[list[int]]) -> Part:
        terms = ((x, baby, y) for x, row in zip(left, right, strict=True) for baby, y in enumerate(row))
        return reduce(recipe.add, (recipe.multiply(rotated(xs[x], baby), ys[y]) for x, baby, y in terms))

    outputs = []
    for left, right in zip(*numbers, strict=True):
        last, *others = right.reshape(-1, giants, babies).swapaxes(0, 1)[::-1].tolist()
        total = giant_step(left.tolist(), last)
        for diagonals in others:
            total = recipe.add(recipe.rotate(total, -unit * babies), giant_step(left.tolist(), diagonals))
        for shift in _folds(recipe.layout, period):
            total = recipe.add(total, recipe.rotate(total, shift))
        outputs.append(total)
    return outputs
