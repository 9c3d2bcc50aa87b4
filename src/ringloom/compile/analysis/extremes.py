"""Searches the ranges for the inputs on which noise matters most, since random samples never come near a corner.

Corners and constant inputs compete first. The best then climb the gradient of the error that small noise in every
value leaves in the results.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.evaluate import Functions
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.tensor.emitter import formula_of
from ringloom.compile.tensor.request import Samples
from ringloom.compile.tensor.signature import Argument
from ringloom.ir.dialects.tensor import FunctionOp
from ringloom.ir.types import is_encrypted

# The search first scores candidates and then climbs from the best. Each half may compute this many elements.
_WORK = 2**27
# Running one operation from Python takes as long as this many elements.
_CALL_WORK = 2**15
# The work that is allowed decides, within these ranges, how many inputs are scored, how many climb, and how far.
_CANDIDATES = range(4, 65)
_CLIMBERS = range(1, 9)
_STEPS = range(3, 17)
# Each candidate runs once without noise, and this many times with it.
_DRAWS = 3
# That noise is this share of a value's typical size: small enough to act linearly, and far above float64's rounding.
_NOISE = 1e-7
# The steps of a climb shrink geometrically, from the first of these shares of a range to the second.
_FIRST_STEP = 0.5
_LAST_STEP = 0.02
# The most delicate inputs that every later check includes.
_KEPT = 6


def find_extremes(runs: CalibrationRuns) -> tuple[Tensor, ...]:
    """Inputs within the ranges: the plain corners, those with the largest results, and the most delicate."""
    arguments, score = runs.signature.arguments, _Score(runs)
    affordable = _WORK // (runs.work * (1 + _DRAWS))
    count = _clamped(affordable, _CANDIDATES)
    inputs = [torch.empty(count, *argument.shape, dtype=torch.float64) for argument in arguments]
    for number, candidate in enumerate(itertools.islice(_candidates(arguments), count)):
        for x, part in zip(inputs, candidate, strict=True):
            x[number] = part
    scores, sizes = score(inputs)
    if not runs.branches:
        # A step runs forwards and backwards, for about three runs.
        climbers = scores.argsort(descending=True)[: _clamped(affordable // (3 * _STEPS[-1]), _CLIMBERS)]
        steps = _WORK // (3 * (len(climbers) * (1 + _DRAWS) * runs.work + _CALL_WORK * score.operations))
        climbed = _climb(score, arguments, [x[climbers] for x in inputs], _clamped(steps, _STEPS))
        inputs = [torch.cat(pair) for pair in zip(inputs, climbed, strict=True)]
        scores, sizes = (torch.cat(pair) for pair in zip((scores, sizes), score(climbed), strict=True))
    kept = torch.cat([torch.arange(3), scores.argsort(descending=True)[:_KEPT], sizes.argsort(descending=True)[:2]])
    kept = kept.unique()
    return tuple(x[kept[scores[kept] > -math.inf]] for x in inputs)


def _clamped(count: int, allowed: range) -> int:
    return min(max(count, allowed.start), allowed[-1])


def _accepted(argument: Argument, x: Tensor) -> Tensor:
    return argument.rounded(x).clamp(*argument.ends)


def _candidates(arguments: Sequence[Argument]) -> Iterator[list[Tensor]]:
    """All inputs lowest, highest and nearest to zero; then mixtures of those, random corners, and near constants.

    Each broadcasts against its argument.
    """
    generator = torch.Generator().manual_seed(0)

    def at(argument: Argument, share: Tensor | float) -> Tensor:
        low, high = argument.ends
        return _accepted(argument, low + torch.as_tensor(share, dtype=torch.float64) * (high - low))

    plain = [[at(a, 0.0), at(a, 1.0), _accepted(a, torch.zeros((), dtype=torch.float64))] for a in arguments]
    yield from map(list, zip(*plain, strict=True))
    while True:
        draws = [torch.rand(argument.shape, generator=generator) for argument in arguments]
        levels = torch.rand(len(arguments), generator=generator).tolist()
        yield [at(a, draw < 0.5) for a, draw in zip(arguments, draws, strict=True)]
        yield [at(a, draw < level) for a, draw, level in zip(arguments, draws, levels, strict=True)]
        yield [at(a, level + (draw - 0.5) / 32) for a, draw, level in zip(arguments, draws, levels, strict=True)]
        if len(arguments) > 1:
            yield [options[int(3 * level)] for options, level in zip(plain, levels, strict=True)]


def _climb(score: "_Score", arguments: Sequence[Argument], inputs: list[Tensor], steps: int) -> list[Tensor]:
    """The best point that each input passes, in steps along the sign of the gradient that shrink as they go."""
    best = inputs
    highest = torch.full((len(inputs[0]),), -math.inf, dtype=torch.float64)
    for share in torch.logspace(math.log2(_FIRST_STEP), math.log2(_LAST_STEP), steps, base=2).tolist():
        inputs = [x.detach().requires_grad_(not a.public) for x, a in zip(inputs, arguments, strict=True)]
        with torch.enable_grad():
            scores = score(inputs)[0]
            if not scores.requires_grad:
                break
            scores.nan_to_num(0, 0, 0).sum().backward()
        better, highest = scores > highest, scores.detach().maximum(highest)
        best = [x.detach().where(better.view(-1, *[1] * (x.dim() - 1)), b) for x, b in zip(inputs, best, strict=True)]
        inputs = [
            x if x.grad is None else _accepted(a, x.detach() + x.grad.nan_to_num().sign() * share * (a.high - a.low))
            for x, a in zip(inputs, arguments, strict=True)
        ]
    return best


class _Score:
    def __init__(self, runs: CalibrationRuns) -> None:
        self._runs, self.operations = runs, 0
        self._sizes: dict[SSAValue, float] = {}
        jumps = (op for op in runs.block.walk() if isinstance(op, FunctionOp) and formula_of(op).has_steps)
        self._functions: Functions = {op: partial(self._untipped, op) for op in jumps}
        runs.run(next(runs.pieces(_WORK, _CANDIDATES[-1])), self._measure)

    def _measure(self, value: SSAValue, x: Tensor) -> Tensor:
        self.operations += 1
        if is_encrypted(value):
            self._sizes[value] = max(self._sizes.get(value, 0.0), x.nan_to_num(0, 0, 0).abs().max().item())
        return x

    @staticmethod
    def _untipped(op: Operation, x: Tensor) -> Tensor:
        """Noise that tips a comparison is a matter of its gap, so every copy takes the operand without noise."""
        return formula_of(op)(x[:: 1 + _DRAWS].repeat_interleave(1 + _DRAWS, 0))

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """For each input, the logarithm of its error under noise (−∞ if not finite), and its largest result."""
        runs = self._runs.on(Samples(tuple(inputs)))
        scores, sizes = [], []
        for numbers in runs.split(torch.arange(len(inputs[0])), copies=1 + _DRAWS):
            noise = partial(self._perturb, torch.Generator().manual_seed(0))
            results = runs.run(numbers.repeat_interleave(1 + _DRAWS), noise, self._functions)
            shares = [y / result.allowed for y, result in zip(results, runs.signature.results, strict=True)]
            copies = torch.cat([y.flatten(1) for y in shares], 1).unflatten(0, (-1, 1 + _DRAWS))
            errors = (copies[:, 1:] - copies[:, :1]).square().sum(1).amax(1)
            scores.append((errors + 1e-300).log().where(errors.isfinite(), -math.inf))
            sizes.append(copies[:, 0].detach().abs().nan_to_num(0, 0).amax(1))
        return torch.cat(scores), torch.cat(sizes)

    def _perturb(self, generator: torch.Generator, value: SSAValue, x: Tensor) -> Tensor:
        if not is_encrypted(value):
            return x
        noise = torch.randn((1 + _DRAWS, *x.shape[1:]), generator=generator).double()
        noise[0] = 0
        return x.unflatten(0, (-1, 1 + _DRAWS)).add(noise, alpha=_NOISE * self._sizes.get(value, 1.0)).flatten(0, 1)
