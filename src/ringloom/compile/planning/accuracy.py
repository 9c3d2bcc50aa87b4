"""Estimates the error of a planned program, by running it in the clear with and without modelled noise."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ringloom.ckks import CkksConfig
from ringloom.ckks.clear import ClearEvaluator
from ringloom.compile.passes.packing import Packing
from ringloom.compile.planning import noise
from ringloom.compile.planning.operations import times_run
from ringloom.compile.planning.problem import Profile, plan_request, result_bounds
from ringloom.compile.planning.simulation import ExactEvaluator, Simulator
from ringloom.compile.tensor.request import Request, Samples
from ringloom.compile.tensor.signature import Result, Signature
from ringloom.errors import PlanningError
from ringloom.pipeline import Compilation

# Samples, and draws of the noise for each, by the work of one run: operations times slots, with the cost of a call.
_EFFORTS = ((2**22, 4, 8), (2**25, 2, 6), (math.inf, 1, 4))
_CALL_IN_SLOTS = 4096
# A program whose loops or feedback steps take it past this work is judged by its sensitivities alone.
_MOST_REPEATED_WORK = 2**23
# The sensitivities cover every calibration input and the simulation only a few, but they are cruder. They count for
# this factor at the most beside a simulation, and this many times over without one.
_DOUBT = 2.0
_FLOAT_ROUNDINGS = 4
# Encoding and decoding work in float64, whatever the scale.
_FLOAT64_ERROR = 2.0**-47


@dataclass(frozen=True)
class Accuracy:
    """A workspace entry. `share` is the part of the tolerance that the noise takes: the plan is good up to 1.

    For each result, `noise` bounds the noise of a slot and `flooding` is the deviation that `decrypt` adds, both in
    the program's units; `errors` is the largest error in the user's.
    """

    share: float
    noise: tuple[float, ...]
    flooding: tuple[float, ...]
    errors: tuple[float, ...]
    digest: bytes
    """Of the program that was judged, so that it is judged only once."""


def estimate_accuracy(compilation: Compilation) -> Accuracy:
    digest = hashlib.sha256(compilation.program.to_text().encode()).digest()
    known: Accuracy | None = compilation.workspace.get(Accuracy)
    if known is not None and known.digest == digest:
        return known
    results: tuple[Result, ...] = compilation.workspace[Signature].results
    request, predicted = plan_request(compilation), compilation.workspace[Profile].share
    room = [(result.allowed - result.approximation) / result.unit for result in results]
    tails = _simulated_tails(compilation)
    if tails is None:
        tails = [each * predicted * _DOUBT for each in room]
    elif 0 < (simulated := _share(tails, room)) < predicted:
        tails = [each * min(predicted / simulated, _DOUBT) for each in tails]
    bounds = tuple(each.max().item() for each in tails)

    flooding = request.flooding or (0.0,) * len(results)
    if request.shareable and not any(flooding):
        flooding = tuple(_flooding(each) for each in room)
    hiding = 0.0
    if any(flooding):
        hidden = max(bound / deviation for bound, deviation in zip(bounds, flooding, strict=True))
        hiding = hidden * noise.flooding_factor(results)
    added = zip(tails, flooding, result_bounds(compilation), strict=True)
    tails = [each + noise.TAIL * deviation + _FLOAT64_ERROR * bound for each, deviation, bound in added]
    share = _share(tails, room)
    # More bits would not shrink the flooding's own share, so that counts only when it is too large.
    share = hiding if hiding and share <= 1 else max(share, hiding)
    errors = tuple(_error(result, tail) for result, tail in zip(results, tails, strict=True))
    return Accuracy(share, bounds, flooding, errors, digest)


def missed_tolerance(accuracy: Accuracy, config: CkksConfig, advice: str) -> PlanningError:
    return PlanningError(
        f"No plan meets the tolerance. The best, with {config}, has {accuracy.share:.3g} times the noise that is "
        f"allowed, and errors of {', '.join(f'{error:.3g}' for error in accuracy.errors)}. {advice}"
    )


def strictness(compilation: Compilation) -> float:
    """How many times smaller than the tolerance allows the noise has to be: 1, but for flooding."""
    if not plan_request(compilation).shareable:
        return 1.0
    return 2 * noise.TAIL / noise.FLOODING_SHARE * noise.flooding_factor(compilation.workspace[Signature].results)


def _flooding(room: Tensor) -> float:
    """A power of two, as the interface shows it, and the room comes from calibration."""
    return noise.power_of_two_above(room.min().item() * noise.FLOODING_SHARE / noise.TAIL) / 2


def _share(tails: list[Tensor], room: list[Tensor]) -> float:
    return max(
        (tail / each).nan_to_num(math.inf, math.inf).max().item() for tail, each in zip(tails, room, strict=True)
    )


def _error(result: Result, tail: Tensor) -> float:
    """With the rounding to the result's own type, and within the tolerance a few more, as the source computes in it."""
    rounding = result.magnitude * (torch.finfo(result.dtype).eps / 2 if result.dtype.is_floating_point else 0.0)
    error = result.approximation + tail * result.unit + rounding
    return torch.maximum(error, torch.minimum(error + _FLOAT_ROUNDINGS * rounding, result.allowed)).max().item()


def _simulated_tails(compilation: Compilation) -> list[Tensor] | None:
    """TAIL deviations of each element of each result, in the program's units, at its worst feedback step."""
    workspace = compilation.workspace
    request: Request = workspace[Request]
    packing: Packing = workspace[Packing]
    operations = list(compilation.program.function().body.walk())
    calls = request.steps + 1 if request.feedback else 1
    runs = calls * sum(map(times_run, operations))
    work = runs * (workspace[CkksConfig].slots + _CALL_IN_SLOTS)
    if (runs > 2 * len(operations) and work > _MOST_REPEATED_WORK) or not workspace[Samples].inputs:
        return None
    samples, draws = next((samples, draws) for limit, samples, draws in _EFFORTS if work <= limit)
    evaluators = ExactEvaluator(workspace[CkksConfig]), ClearEvaluator(workspace[CkksConfig])
    clean, noisy = (Simulator(compilation, evaluator, packing.inputs, packing.results) for evaluator in evaluators)
    squares = []
    for sample in workspace[Samples].inputs[:samples]:
        inputs = [x / argument.unit for x, argument in zip(sample, workspace[Signature].arguments, strict=True)]
        steps = zip(
            clean.steps(inputs, request.feedback, calls),
            noisy.steps(inputs, request.feedback, calls, draws),
            strict=True,
        )
        squares.append([[np.mean((y - x) ** 2, axis=0) for x, y in zip(*step, strict=True)] for step in steps])
    by_result = (np.array([[step[k] for step in run] for run in squares]) for k in range(len(packing.results)))
    return [torch.as_tensor(noise.TAIL * np.sqrt(each.mean(axis=0).max(axis=0))) for each in by_result]
