"""How much an error in each value moves the results, from gradients on the samples."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Operation, SSAValue

from ringloom.compile.analysis.broadcasts import broadcast_sources
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.ir.types import is_encrypted

# Sensitivities are measured on at most this many samples, and on fewer if they pass `_WORK` elements.
_SAMPLES = 64
_WORK = 2**24
# Where samples are few, each runs up to this many times.
_REPEATS = 4
# One sample, however large, shows how much a function matters at one operand only.
_FEWEST = 3
# Results share at most this many backward passes, so that a program of many results takes no longer.
_BACKWARD_PASSES = 6
# A second run moves each value by this share of its size, to find the element of a result that noise moves most.
_NUDGE = 1e-9
_SINGLE_NUDGE = 1e-6
# A polynomial bears this share of its interval beyond the ends.
_LEAST_ROOM = 1e-4


class Leeway(NamedTuple):
    """An error must neither exceed `margin`, nor take an element out of [low, high]."""

    margin: float = math.inf
    low: float = -math.inf
    high: float = math.inf

    def room(self, x: Tensor) -> Tensor:
        least = min(self.margin, (self.high - self.low) * _LEAST_ROOM)
        return torch.minimum(x - self.low, self.high - x).clamp(least, self.margin)


@dataclass
class Influence:
    """An operation's one operand [samples, n], and the gradients at its result [groups, 2, samples, n]."""

    operands: Tensor
    gradients: Tensor


@dataclass
class Sensitivities:
    """`norms` is the largest Euclidean norm of a target element's gradient at each value, over all rounds and calls.

    A value that is broadcast counts with one error for all its copies, or if that is worse, with one for each.
    """

    norms: dict[SSAValue, float] = field(default_factory=lambda: defaultdict(float))
    influences: dict[Operation, list[Influence]] = field(default_factory=lambda: defaultdict(list))


def group_of(result: int) -> int:
    """Results are probed in a few groups. The last group is that of the guarded values."""
    return result % _BACKWARD_PASSES


def probe(
    runs: CalibrationRuns,
    allowed: Sequence[Tensor],
    guarded: Mapping[SSAValue, Leeway],
    recorded: Collection[Operation] = (),
    samples: Sequence[int] = (),
) -> Sensitivities:
    """Gradients of the targets: the results in units of `allowed`, and the `guarded` values in units of their room.

    All of a Jacobian would take one pass for each target element. So each group of targets gets two: the gradient of
    the element that random errors everywhere move most, and of a random sum that gives the mean over its elements.
    With `recorded` operations, gradients are taken at their results alone. With `samples`, on those alone.
    """
    found = Sensitivities()
    generator = torch.Generator().manual_seed(0)
    for numbers in torch.tensor(samples).split(1) if samples else runs.pieces(_WORK, _SAMPLES, _REPEATS, _FEWEST):
        _probe_piece(runs, numbers, allowed, guarded, recorded, generator, found)
    return found


def _probe_piece(
    runs: CalibrationRuns,
    numbers: Tensor,
    allowed: Sequence[Tensor],
    guarded: Mapping[SSAValue, Leeway],
    recorded: Collection[Operation],
    generator: torch.Generator,
    found: Sensitivities,
) -> None:
    count, nudge = len(numbers), _SINGLE_NUDGE if runs.evaluator.single else _NUDGE
    guards: list[Tensor] = []
    watched: list[tuple[SSAValue, Tensor]] = []
    latest: dict[SSAValue, Tensor] = {}
    operands: dict[SSAValue, list[Tensor]] = defaultdict(list)
    outputs: dict[SSAValue, Operation] = {op.results[0]: op for op in recorded}
    sources = {} if recorded else broadcast_sources(runs.block, runs.materials)
    broadcasts: list[tuple[Tensor, dict[SSAValue, Tensor]]] = []

    def watch(value: SSAValue, tensor: Tensor, nudged: bool) -> Tensor:
        if not is_encrypted(value):
            return tensor
        if nudged:
            tensor = tensor + torch.randn(tensor.shape, generator=generator) * (nudge * tensor.abs().max())
        elif recorded and value not in outputs:
            latest[value] = tensor
        else:
            tensor = latest[value] = (
                tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            )
            watched.append((value, tensor))
            if copied := {x: latest[x] for x in sources.get(value, ()) if x in latest}:
                broadcasts.append((tensor, copied))
            if value in outputs:
                # A root has no finite slope at zero, which must not spoil the gradients of other elements.
                source = latest[outputs[value].operands[0]]
                if source.requires_grad:
                    source.register_hook(
                        lambda gradient: None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0)
                    )
                operands[value].append(source.detach().reshape(count, -1))
        if value in guarded:
            guards.append((tensor / guarded[value].room(tensor.detach())).reshape(count, -1))
        return tensor

    def targets(nudged: bool) -> list[Tensor]:
        guards.clear()
        results = runs.run(numbers, partial(watch, nudged=nudged))
        groups: list[list[Tensor]] = [[] for _ in range(min(len(results), _BACKWARD_PASSES))]
        for position, (result, bound) in enumerate(zip(results, allowed, strict=True)):
            groups[group_of(position)].append((result / bound).reshape(count, -1))
        return [torch.cat(group, 1) for group in (*groups, guards or [torch.zeros(count, 1)])]

    moved = targets(nudged=True)
    kept: dict[SSAValue, list[Tensor]] = defaultdict(list)
    with torch.enable_grad():
        exact = targets(nudged=False)
    for target, other in zip(exact, moved, strict=True):
        worst = (other - target.detach()).nan_to_num().abs().argmax(1, keepdim=True)
        signs = random_signs(target.shape, generator)
        for mean, seed in enumerate(
            [torch.zeros_like(target).scatter(1, worst, 1.0), signs / math.sqrt(target.shape[1])]
        ):
            tensors = [tensor for _, tensor in watched]
            gradients: Sequence[Tensor | None] = [None] * len(tensors)
            if target.requires_grad and not (mean and target.shape[1] == 1):
                gradients = torch.autograd.grad(target, tensors, seed.double(), retain_graph=True, allow_unused=True)
            rounds: dict[SSAValue, list[Tensor]] = defaultdict(list)
            for (value, tensor), gradient in zip(watched, gradients, strict=True):
                if gradient is not None or value in outputs:
                    rounds[value].append(torch.zeros_like(tensor) if gradient is None else gradient)
            at = dict(zip(map(id, tensors), gradients, strict=True))
            apart = _through_copies(((y, at[id(y)], xs) for y, xs in broadcasts), generator)
            for value, parts in (*rounds.items(), *apart.items()):
                whole = (parts[0] if len(parts) == 1 else torch.stack(parts, 1)).reshape(count, -1)
                norms = torch.linalg.vector_norm(whole, dim=1).nan_to_num(0.0, 0.0)
                norm = (norms.square().mean().sqrt() if mean else norms.max()).item()
                found.norms[value] = max(found.norms[value], norm)
                if value in outputs:
                    kept[value].append(whole.float().nan_to_num(0.0, 0.0, 0.0))
    for value, parts in kept.items():
        influence = Influence(torch.cat(operands[value], 1), torch.stack(parts).unflatten(0, (-1, 2)))
        found.influences[outputs[value]].append(influence)


def random_signs(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=generator) * 2.0 - 1


def _through_copies(
    broadcasts: Iterable[tuple[Tensor, Tensor | None, Mapping[SSAValue, Tensor]]], generator: torch.Generator
) -> dict[SSAValue, list[Tensor]]:
    """Gradients at the sources of each broadcast, from the one at its result with random signs, so that none cancel."""
    found: dict[SSAValue, list[Tensor]] = defaultdict(list)
    for result, gradient, sources in broadcasts:
        if gradient is not None:
            seed = gradient * random_signs(gradient.shape, generator)
            gradients = torch.autograd.grad(
                result, [*sources.values()], seed, retain_graph=True, materialize_grads=True
            )
            for value, each in zip(sources, gradients, strict=True):
                found[value].append(each)
    return found
