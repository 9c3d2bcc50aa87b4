"""Finds the long loops that contract to a fixed point, so that the analyses need to run only their first rounds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from xdsl.ir import Operation

from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.analysis.walker import Round
from ringloom.ir import Program
from ringloom.ir.types import is_encrypted
from ringloom.support.bits import is_power_of_two

# A loop of at least this many rounds is worth checking for convergence.
LONG_LOOP = 64
# The round of the first check. The later ones come at each power of two.
_FIRST_CHECK = 16
# A state is at rest when a round moves it by less than this share of its size.
_AT_REST = 1e-8
# It is stable if a push of this share, a thousand times as large, dies away again.
_PUSH = 1e-5


class ConvergenceFinder(Evaluator):
    """An evaluator that notes in `needed` the most rounds that each loop took to converge.

    Rest alone is not enough: a sum of zeros rests, yet gathers noise in every round. So the state is also pushed, and
    has to come back.
    """

    def __init__(self, program: Program, materials: dict[str, object]) -> None:
        super().__init__(program, materials)
        self.needed: dict[Operation, int] = {}
        self._generator = torch.Generator().manual_seed(0)

    def repeat(self, loop: Operation, state: list[Tensor], advance: Round[Tensor]) -> list[Tensor]:
        done, rounds = 0, self.rounds(loop)
        while done < rounds:
            before, state, done = state, advance(state), done + 1
            due = done >= _FIRST_CHECK and is_power_of_two(done) and 4 * done <= rounds
            if due and _close(before, state) and self._returns(loop, state, advance, done):
                break
        self.needed[loop] = max(self.needed.get(loop, 0), done)
        return state

    def _returns(self, loop: Operation, state: list[Tensor], advance: Round[Tensor], rounds: int) -> bool:
        pushed = [
            value + _PUSH * _size(value) * torch.randn(value.shape, generator=self._generator)
            if is_encrypted(result)
            else value
            for value, result in zip(state, loop.results, strict=True)
        ]
        for _ in range(rounds):
            pushed = advance(pushed)
        return _close(pushed, state)


def _size(value: Tensor) -> float:
    return max(value.double().abs().max().item(), 1e-6)


def _close(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all((a.double() - b.double()).abs().max() <= _AT_REST * _size(b) for a, b in zip(first, second, strict=True))
