"""Carries out a route, against any arithmetic on slot vectors."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Protocol, TypeVar

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.compile.packing.routes import Route

Vector = TypeVar("Vector")


class Arithmetic(Protocol[Vector]):
    def add(self, x: Vector, y: Vector) -> Vector: ...

    def rotate(self, x: Vector, shift: int) -> Vector:
        """As `torch.roll`."""

    def zero(self, like: Vector) -> Vector: ...

    def transform(self, xs: Sequence[Vector], matrix: BlockMatrix) -> Sequence[Vector]: ...


def follow_route(route: Route, inputs: Sequence[Vector], arithmetic: Arithmetic[Vector]) -> list[Vector]:
    """The ciphertexts of the result, less `route.gain`. Unused slots must be zero in `inputs`."""
    reduction = route.reduction

    def rotate_and_add(x: Vector, shifts: Sequence[int]) -> Vector:
        for shift in shifts:
            x = arithmetic.add(x, arithmetic.rotate(x, shift))
        return x

    def run_core(sources: list[list[int]]) -> dict[int, Vector]:
        @cache
        def source(number: int, shift: int) -> Vector:
            if shift:
                return arithmetic.rotate(source(number, 0), shift)
            return rotate_and_add(reduce(arithmetic.add, (inputs[each] for each in sources[number])), reduction.sums)

        results: dict[int, Vector] = {}
        for part in route.parts:
            transformed = arithmetic.transform([source(number, 0) for number in part.inputs], part.matrix)
            results.update(zip(part.outputs, transformed, strict=True))
        for output, number, shift in route.moves:
            moved = source(number, shift)
            results[output] = arithmetic.add(results[output], moved) if output in results else moved
        return results

    outputs: dict[int, Vector] = {}
    for sources, targets in zip(reduction.inputs.tolist(), reduction.outputs.tolist(), strict=True):
        for number, x in run_core(sources).items():
            outputs |= dict.fromkeys(targets[number], rotate_and_add(x, reduction.folds + reduction.spreads))
    if missing := set(range(reduction.outputs.size)) - set(outputs):
        outputs |= dict.fromkeys(missing, arithmetic.zero(inputs[0]))
    return [outputs[number] for number in range(len(outputs))]
