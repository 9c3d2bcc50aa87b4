"""`Route`: the steps that take a linear map from one layout to another.

1. If the map sums along an axis: add ciphertexts, then rotate and add once for each of the axis's slot bits.
2. If weights or masks are needed: multiply by diagonals, for one level. Otherwise move whole ciphertexts, for none.
3. If the result has a shorter period than the input: fold, with one rotation for each halving.
4. If the map broadcasts along an axis: rotate and add once for each slot bit where the input is not copied already.

A slot holds a complex number, so a route with diagonals may put a second ciphertext into each imaginary part. Where
several groups of ciphertexts take the same steps, two groups go as one, which halves all the work. Otherwise each input
gets a `Partner`, which halves the products and one kind of step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import groupby
from operator import itemgetter
from typing import Literal

from ringloom.compile.packing.diagonals import Partner, Submatrix
from ringloom.compile.packing.recipe import Part, Recipe
from ringloom.compile.packing.reduction import Reduction

Pairing = Literal["groups"] | Partner | None
PAIRED_GAIN = 0.25
"""Joining and splitting both double their results, and the diagonals make up for it."""


@dataclass(frozen=True, eq=False)
class Route:
    """A reduction whose core is `matrices`, for one level, or `moves` of whole ciphertexts: (output, input, shift)."""

    reduction: Reduction
    matrices: tuple[Submatrix, ...]
    moves: tuple[tuple[int, int, int], ...]
    pairing: Pairing = None

    @property
    def gain(self) -> float:
        """The factor that is still to be applied to the result."""
        return 1.0 if self.matrices else self.reduction.core.gain

    @property
    def energy(self) -> float:
        """The largest sum of squares of the weights that one slot of a matrix's result gathers."""
        return self.reduction.core.energy / 2 ** len(self.reduction.folds) * (PAIRED_GAIN**2 if self.pairing else 1)

    def follow(self, inputs: Sequence[Part], recipe: Recipe, partial: int = 0) -> list[Part]:
        """The ciphertexts of the result, less `gain`. Unused slots must be zero in `inputs`.

        `partial` is a mask of slot bits in which the result has copies. They may then differ, and their mean is right.
        """
        reduction, together = self.reduction, 2 if self.pairing == "groups" else 1
        outputs: dict[int, Part] = {}
        for start in range(0, len(reduction.inputs), together):
            sources, targets = (x[start : start + together].tolist() for x in (reduction.inputs, reduction.outputs))
            groups = [[[inputs[number] for number in terms] for terms in group] for group in sources]
            for number, x in self._core(groups, recipe, partial).items():
                x = _rotate_and_add(x, reduction.folds + reduction.spreads, partial, recipe)
                for group, y in zip(targets, recipe.split(x, len(targets)) if self.pairing else [x], strict=True):
                    outputs |= dict.fromkeys(group[number], y)
        if missing := set(range(reduction.outputs.size)) - set(outputs):
            outputs |= dict.fromkeys(missing, recipe.zero(inputs[0]))
        return [outputs[number] for number in range(len(outputs))]

    def _core(self, groups: list[list[list[Part]]], recipe: Recipe, partial: int) -> dict[int, Part]:
        """Its outputs by number, for one group or for two as one. A group has the terms of each input."""
        reduction, pairing, (group, *others) = self.reduction, self.pairing, groups

        def joined(x: Part, y: Part | None) -> Part:
            return recipe.join(x, recipe.zero(x) if y is None else y)

        @cache
        def source(number: int, shift: int) -> Part:
            if shift:
                return recipe.rotate(source(number, 0), shift)
            total = reduce(recipe.add, group[number])
            if pairing == "groups":
                total = joined(total, reduce(recipe.add, others[0][number]) if others else None)
            # Below the source's period, the core reads the whole sum from one slot.
            return _rotate_and_add(total, reduction.sums, partial & -reduction.source.period, recipe)

        def operands(inputs: list[list[int]]) -> Iterator[Part]:
            for number, own in groupby(inputs, itemgetter(0)):
                x, done = paired(number), 0
                for _, shift in own:
                    x, done = recipe.rotate(x, shift - done) if shift else x, shift
                    yield x

        def paired(number: int) -> Part:
            if not isinstance(pairing, Partner):
                return source(number, 0)
            other = number + pairing.inputs
            return joined(source(number, 0), source(other, pairing.shift) if other < len(group) else None)

        results: dict[int, Part] = {}
        for piece in self.matrices:
            transformed = recipe.transform(list(operands(piece.inputs)), piece.matrix)
            results.update(zip(piece.outputs, transformed, strict=True))
        for output, number, shift in self.moves:
            moved = source(number, shift)
            results[output] = recipe.add(results[output], moved) if output in results else moved
        return results


def _rotate_and_add(x: Part, shifts: Sequence[int], left_out: int, recipe: Recipe) -> Part:
    for shift in shifts:
        x = recipe.add(x, x if abs(shift) & left_out else recipe.rotate(x, shift))
    return x
