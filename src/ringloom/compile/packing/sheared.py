"""The two contractions of an attention whose scores are *sheared*: the score of key q + s lies at place s of query q.

Tokens take the top slot bits, along which a rotation is cyclic. The scores at one s are then the queries times one
rotation of the keys, and they weigh one rotation of the values, so nothing is ever transposed. THOR (Moon et al. 2024)
also keeps matrices by diagonals. Features take the low slot bits, and in the scores the low bits of s take their place.
So one matrix of masks sums the features of a product into one slot, and another copies a score across them.

The rotations go in baby and giant steps, and the upper half of the s ride in the imaginary parts.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce

import numpy as np

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.layout import IndexBit, Layout, width
from ringloom.compile.packing import costs
from ringloom.compile.packing.products import Scheme, identity_map
from ringloom.compile.packing.recipe import Join, Part, Recipe, Split
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.maps.linear_map import Shape
from ringloom.ir.dialects import logical

# Rotations go in two rounds, of which the second has so many keys.
_KEYS = 8
# Past so many low slot bits, the products with masks would cost more than the rotations.
_MOST_LOW_BITS = 6


def batch_of(contraction: Contraction) -> str:
    return "".join(label for label in contraction.output if label in contraction.left and label in contraction.right)


def _roles(contraction: Contraction) -> list[tuple[str, str, str]]:
    """For each operand and the result: its term, and its letters in the top and in the low slot bits."""
    terms, (queries, keys) = (contraction.left, contraction.right, contraction.output), list(contraction.sheared)
    tops = [queries if queries in term else keys for term in terms]
    batch = batch_of(contraction)
    return [(term, top, next(x for x in term if x not in top + batch)) for term, top in zip(terms, tops, strict=True)]


class ShearedSchemes:
    """As `Schemes`: one for each way to share the slot bits between the features and the batch axes."""

    def __init__(self, contraction: Contraction, shapes: Sequence[Shape], keys: Keys) -> None:
        self._contraction, self._shapes, self._keys = contraction, (*shapes, contraction.shape), keys
        bits = {label: width(size) for label, size in contraction.sizes.items()}
        tokens, batch = bits[contraction.sheared[1]], batch_of(contraction)[::-1]
        most = min(tokens - 1, _MOST_LOW_BITS, *(bits[low] for *_, low in _roles(contraction)))
        room = min(width(keys.slots) - tokens, most + sum(map(bits.__getitem__, batch)))
        self.likely = [
            self._scheme(room - sum(counts), dict(zip(batch, counts, strict=True)))
            for counts in itertools.product(*(range(bits[label] + 1) for label in batch))
            if 0 < room - sum(counts) <= most
        ]

    def beside(self, known: Iterable[tuple[int, Layout]], has_inputs: bool) -> Iterator[Scheme]:
        return iter(self.likely)

    def dense_layouts(self, port: int) -> Iterator[Layout]:
        return (scheme.layouts[port] for scheme in self.likely)

    def _scheme(self, low_bits: int, batch: dict[str, int]) -> Scheme:
        contraction, layouts = self._contraction, []
        for (term, top, low), shape in zip(_roles(contraction), self._shapes, strict=True):
            counts = {low: low_bits, **batch, top: width(contraction.sizes[top])}
            bits = (IndexBit(term.index(label), place) for label, count in counts.items() for place in range(count))
            layouts.append(Layout(shape, contraction.lengths(term), tuple(bits)))
        recipe = Recipe(layouts[2])
        by_shearing(contraction, layouts, recipe, *([Part()] * each.count for each in layouts[:2]))
        maps = tuple(map(identity_map, self._shapes))
        return Scheme(tuple(layouts), False, contraction, maps, self._work(recipe), layouts[2])

    def _work(self, recipe: Recipe) -> float:
        ratios, shifts, work = self._keys.ratios, set[int](), 0.0
        for step in recipe.steps:
            if step.kind is logical.BlockTransform:
                babies, giants, products = step.argument.counts
                work += babies * ratios.baby_step + giants + products * ratios.product
                # Each input has been relinearized or is decomposed, and each output is divided.
                work += len(step.operands) + len(step.results) * ratios.division
                shifts |= step.argument.shifts
            elif step.kind in (logical.Rotate, Join, Split):
                work += 1
                shifts |= {step.argument} - {None}
            elif step.kind is logical.Multiply:
                work += ratios.multiplication - 1 + ratios.addition
        return work + self._keys.cost(np.array(sorted(shifts))) + costs.PROHIBITIVE * (not self._keys.conjugates)


def by_shearing(
    contraction: Contraction, layouts: Sequence[Layout], recipe: Recipe, xs: Sequence[Part], ys: Sequence[Part]
) -> list[Part]:
    roles, batch = _roles(contraction), batch_of(contraction)
    numbers = []
    for (term, top, low), layout in zip(roles, layouts, strict=True):
        grid = np.arange(layout.count).reshape(layout.grid).transpose([term.index(x) for x in batch + top + low])
        numbers.append(grid.reshape(-1, grid.shape[-1]).tolist())
    (term, _, low), keys = roles[0], contraction.sheared[1]
    low_bits = sum(isinstance(bit, IndexBit) and bit.axis == term.index(low) for bit in layouts[0].bits)
    steps = _Steps(recipe, contraction.sizes[keys], layouts[0].period, 1 << low_bits)
    outputs: dict[int, Part] = {}
    for left, right, results in zip(*numbers, strict=True):
        operands = [xs[at] for at in left], [ys[at] for at in right]
        own, by_key = operands[::-1] if roles[0][1] == keys else operands
        run = steps.scores if keys in contraction.output else steps.weighted
        outputs.update(zip(results, run(own, by_key), strict=True))
    return [outputs[number] for number in range(len(outputs))]


class _Steps:
    """For so many tokens in a period, with so many `low` places of s in a ciphertext. s = giant · babies + baby."""

    def __init__(self, recipe: Recipe, tokens: int, period: int, low: int) -> None:
        self._recipe, self._low, self._half, self._unit = recipe, low, tokens // 2, period // tokens
        self._babies = max(low, 1 << width(self._half) // 2)
        self._giant, self._period = self._unit * self._babies, period

    def scores(self, queries: Sequence[Part], keys: Sequence[Part]) -> list[Part]:
        recipe, matrix, found = self._recipe, _gathering(self._low, self._period), []
        recipe.energy = self._low
        turned = [self._turned(x, imaginary_sign=1) for x in keys]
        moved = [self._rotations(recipe.split(x, 1)[0], self._giant, self._half // self._babies) for x in queries]
        for start in range(0, self._half, self._low):
            giant, first = divmod(start, self._babies)
            products = [
                reduce(recipe.add, (recipe.multiply(q[giant], k[baby]) for q, k in zip(moved, turned, strict=True)))
                for baby in range(first, first + self._low)
            ]
            found.append(recipe.split(self._rotated(recipe.transform(products, matrix)[0], -giant * self._giant), 2))
        return [part for half in zip(*found, strict=True) for part in half]

    def weighted(self, shares: Sequence[Part], values: Sequence[Part]) -> list[Part]:
        """The real part of (p + i·p') · (v − i·v') is p·v + p'·v'."""
        recipe, low, count = self._recipe, self._low, len(shares) // 2
        turned, step = [self._turned(x, imaginary_sign=-1) for x in values], min(low, _KEYS)
        totals: list[Part] = []
        for giant in reversed(range(self._half // self._babies)):
            copies: list[Part] = []
            for at in range(giant * self._babies // low, (giant + 1) * self._babies // low):
                x = self._rotated(recipe.join(shares[at], shares[count + at]), giant * self._giant)
                down, up = self._chain(x, -step, low // step + 1), self._chain(x, step, low // step)
                copies += recipe.transform(down[:0:-1] + up, _copying(low, step))
            sums = [reduce(recipe.add, map(recipe.multiply, copies, own)) for own in turned]
            totals = list(map(recipe.add, (recipe.rotate(x, -self._giant) for x in totals), sums)) or sums
        return [recipe.split(x, 1)[0] for x in totals]

    def _turned(self, x: Part, imaginary_sign: int) -> list[Part]:
        """For each baby step, the tokens so many on, with those half a turn further in the imaginary parts."""
        other = self._recipe.rotate(x, -self._unit * self._half)
        joined = self._recipe.join(x, other if imaginary_sign > 0 else self._recipe.negate(other))
        return self._rotations(joined, -self._unit, self._babies)

    def _rotations(self, x: Part, step: int, count: int) -> list[Part]:
        firsts = self._chain(x, step * _KEYS, -(-count // _KEYS))
        return [self._rotated(firsts[at // _KEYS], at % _KEYS * step) for at in range(count)]

    def _chain(self, x: Part, step: int, count: int) -> list[Part]:
        return list(itertools.accumulate([step] * (count - 1), self._recipe.rotate, initial=x))

    def _rotated(self, x: Part, shift: int) -> Part:
        return self._recipe.rotate(x, shift) if shift else x


@cache
def _gathering(low: int, period: int) -> BlockMatrix:
    """Puts the sum of each run of `low` slots of input j into slot j of that run. The giant steps are a chain."""
    terms = sorted((0, (j - t) % period, j, 0, t) for j in range(low) for t in range(low))
    return BlockMatrix(low, 1, np.array(terms), np.eye(low), None, True)


@cache
def _copying(low: int, step: int) -> BlockMatrix:
    """Fills each run of output j with its slot j. The inputs are one ciphertext, rotated by −low, −low + step, ..."""
    terms = sorted((j, 0, *divmod(t - j + low, step), t) for j in range(low) for t in range(low))
    return BlockMatrix(2 * low // step, low, np.array(terms), np.eye(low))
