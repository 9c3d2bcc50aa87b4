"""Measures a plan against the user's own function: on every sample, with and without its noise.

A rescale or a key switch adds noise of deviation about N / 6 to a slot, before the division by the scale. The report's
`errors` are the approximation's error plus 7 deviations of the noise in the worst element, for inputs encrypted with
the public key, whose noise is the larger.

The deviations come from a simulation on whole tensors, through all rounds of loops and steps of feedback. Every sample
runs once with noise, and those that it moves most run up to 16 times. An operation's noise follows from its steps. That
of a polynomial depends on where in its interval an element lies, and a comparison's stages must each keep their noise
within a margin.

Earlier stages are compared with the function too: the capture on every sample, each of ringloom's passes on as many as
are quick to run, and a pass from outside on every sample, or on up to 16 once the program works on single ciphertexts.
The finished plan also runs slot by slot on up to 4.

The tests hold the simulated noise to between 0.7 and 3 times that of real encryption.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from ringloom.ckks import CkksConfig
from ringloom.ckks.keys.flooding import hiding_factor, joint_deviation, shared_elements
from ringloom.compile.analysis.agreement import Departure, find_departure
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.checks.guard import is_evidence
from ringloom.compile.ops.bootstrap import planned_variant
from ringloom.compile.planning import noise
from ringloom.compile.planning.plan import Noisy, Plan
from ringloom.compile.tensor import records
from ringloom.compile.tensor.approximation.budget import SHARE
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Result, Signature
from ringloom.compile.tensor.values import layout_of, returned
from ringloom.ir import get_attribute
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import producer
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation
from ringloom.support.errors import PlanningError

# The deviation of the noise is measured on the samples where one draw of it was largest, within this many elements.
# The largest of many such estimates is too high, by about as much as the largest of many slots passes TAIL.
_WORK = 2**25
# That work decides, within these ranges, how many samples are taken, and how many draws of noise each gets.
_NOISIEST = range(1, 9)
_DRAWS = range(3, 17)
# A simulation in so many pieces is judged after these parts of them too, and ends there if it has missed already.
_MANY_PIECES = 32
_FIRST_PARTS = (8, 3)
# New inputs meet larger errors of approximation than the worst of all the samples, by up to this factor.
_UNSEEN = 1.25
# The reported error includes this many roundings of the result's dtype, which the user's own function also makes.
_FLOAT_ROUNDINGS = 4
# Keeps a share finite where approximation has taken the whole tolerance.
_LEAST_ROOM = 2.0**-40
# Noise below this share of a value is not yet said to grow.
_VISIBLE = 1e-6
# The ring that the first guess at the flooding of several parties assumes.
_USUAL_DEGREE = 2**14
# Encoding and decoding work in float64, whatever the scale.
_FLOAT64_ERROR = 2.0**-47


@dataclass(frozen=True)
class Accuracy:
    """A record of the program. `share` is the part of the tolerance that the noise takes: the plan is good up to 1.

    `extreme_share` is the same with the extreme samples of the ranges. For each result, `noise` bounds the noise of a
    slot and `flooding` is the deviation that each key holder adds, both in the program's units; `errors` is the largest
    error in the user's. Of the typical samples, `noisiest` is the number of one, and `compared` and `undecided` count,
    as the user would, those that were compared with the function and those that could not be in full.
    """

    share: float
    extreme_share: float
    noise: tuple[float, ...]
    flooding: tuple[float, ...]
    errors: tuple[float, ...]
    noisiest: int
    compared: int
    undecided: int
    checked: str = ""
    """The digest of the CKKS program that was found to agree."""
    culprit: str = ""
    """In a plan that misses the tolerance, the place where the error grows most."""

    @property
    def missed_share(self) -> float:
        """That of the typical samples while they miss the tolerance, as noise at the extremes may then explode."""
        return self.share if self.share > 1 else self.extreme_share


@dataclass
class _Measured:
    """For each element of each result, in the user's units: the largest errors without and with noise, and TAIL
    deviations of the noise. `tipping` is the largest share of a step function's margin that the noise takes."""

    clean: list[Tensor]
    noisy: list[Tensor]
    tails: list[Tensor] = field(default_factory=list)
    tipping: float = 0.0
    noisiest: int = 0
    departure: Departure | None = None


def estimate_accuracy(compilation: Compilation, plan: Plan, config: CkksConfig, blame: str) -> Accuracy:
    """Raises `PlanningError`, naming the pass `blame`, if the plan departs from the function even without noise."""
    runs = CalibrationRuns(compilation, plan.program, plan.materials)
    hiding = _hiding(plan, config, runs.signature.results)
    typical = _measure(runs, plan, config, lambda part: _sum_up(runs, [part], hiding).share > 1)
    sets = [typical, *(_measure(each, plan, config) for each in runs.with_extremes()[1:])]
    # The bias of a bootstrap falls as its ratio grows, so with one the plan has only missed the tolerance.
    if sets[0].departure is not None and not any(map(planned_variant, plan.program.walk())):
        raise sets[0].departure.blame(blame)
    accuracy = _sum_up(runs, sets, hiding)
    if accuracy.share <= 1:
        return accuracy
    return replace(accuracy, culprit=_culprit(runs, Noisy(runs.evaluator, plan.materials, config, 2), accuracy))


def _measure(
    runs: CalibrationRuns, plan: Plan, config: CkksConfig, has_missed: Callable[[_Measured], bool] | None = None
) -> _Measured:
    """What all the samples show. Where they take long, it is what the first of them show, if that `has_missed`."""
    results, noisy = runs.signature.results, Noisy(runs.evaluator, plan.materials, config)
    zeros = [torch.zeros(result.shape, dtype=torch.float64) for result in results]
    found = _Measured(zeros, zeros)
    sizes = torch.zeros(len(runs.samples), dtype=torch.float64)
    pieces = list(runs.every())
    stops = {len(pieces) // part for part in (_FIRST_PARTS if len(pieces) >= _MANY_PIECES else ())}
    for done, (numbers, calls) in enumerate(pieces, 1):
        clean, moved = runs.run(numbers, calls=calls), runs.run(numbers, noisy.watch, noisy.functions, calls)
        errors = runs.errors(numbers, clean)
        found.departure = found.departure or find_departure(runs, numbers, errors)
        found.clean = [a.maximum(b.amax(0)) for a, b in zip(found.clean, errors, strict=True)]
        found.noisy = [a.maximum(b.amax(0)) for a, b in zip(found.noisy, runs.errors(numbers, moved), strict=True)]
        for a, b, known, result in zip(clean, moved, runs.samples.results, results, strict=True):
            shift = ((a - b).abs() / result.allowed).nan_to_num(math.inf).where(~known[numbers, :1].isnan(), 0)
            sizes[numbers] = sizes[numbers].maximum(shift.flatten(1).amax(1))
        if has_missed and done in stops and has_missed(part := _with_tails(runs, plan, config, sizes, replace(found))):
            return part
    return _with_tails(runs, plan, config, sizes, found)


def _with_tails(runs: CalibrationRuns, plan: Plan, config: CkksConfig, sizes: Tensor, found: _Measured) -> _Measured:
    """From the samples on which one draw of the noise had the largest `sizes`."""
    affordable = _WORK // runs.work
    draws = min(max(affordable // _NOISIEST[-1] - 1, _DRAWS.start), _DRAWS[-1])
    chosen = sizes.argsort(descending=True).repeat(_NOISIEST[-1])[
        : min(max(affordable // (1 + draws), 1), _NOISIEST[-1])
    ]
    found.noisiest = int(chosen[0])
    _measure_tails(runs, Noisy(runs.evaluator, plan.materials, config, 1 + draws, gain_of(runs)), chosen, draws, found)
    return found


def gain_of(runs: CalibrationRuns) -> float:
    """Noise that flooding has to hide is about as small as the rounding of a float64, so it is magnified."""
    return noise.magnification(_strictness(runs.request, runs.signature.results))


def _hiding(plan: Plan, config: CkksConfig, results: tuple[Result, ...]) -> float:
    """By how much the flooding has to exceed TAIL deviations of the noise."""
    if not config.parties:
        return noise.flooding_factor(results)
    ends = returned(plan.program.function())[: len(results)]
    return hiding_factor(shared_elements(config, sum(layout_of(value).count for value in ends)))


def _measure_tails(runs: CalibrationRuns, noisy: Noisy, chosen: Tensor, draws: int, found: _Measured) -> None:
    """A step function is flat, so noise has only to stay within the margin of each stage, and goes no further.

    The little that does go further counts where flooding has to hide it.
    """
    margins = {op.operands[0]: size for op in runs.block.walk() if (size := get_attribute(op, "margin"))}

    def tail(x: Tensor) -> Tensor:
        copies = x.unflatten(0, (-1, 1 + draws))
        return (
            noise.TAIL
            / noisy.gain
            * (copies[:, 1:] - copies[:, :1]).square().mean(1).sqrt().nan_to_num(math.inf, math.inf)
        )

    def watch(value: SSAValue, x: Tensor) -> Tensor:
        x = noisy.watch(value, x)
        if value not in margins:
            return x
        found.tipping = max(found.tipping, tail(x).max().item() / margins[value])
        return x if runs.request.shareable else x[:: 1 + draws].repeat_interleave(1 + draws, 0)

    found.tails = [torch.zeros_like(each) for each in found.clean]
    for numbers in runs.split(chosen, copies=1 + draws):
        moved = runs.run(numbers.repeat_interleave(1 + draws), watch, noisy.functions)
        found.tails = [a.maximum(tail(b).flatten(0, 1).amax(0)) for a, b in zip(found.tails, moved, strict=True)]


def _culprit(runs: CalibrationRuns, noisy: Noisy, accuracy: Accuracy) -> str:
    """Where noise, as a share of a value's size, grows by the largest factor before it has drowned the value."""
    worst, growth, place = _VISIBLE, 0.0, ""

    def watch(value: SSAValue, x: Tensor) -> Tensor:
        nonlocal worst, growth, place
        x = noisy.watch(value, x)
        if len(x) == 2 and worst < 1 and is_encrypted(value) and (op := producer(value)) and not is_evidence(value):
            share = ((x[1] - x[0]).abs().max() / x[0].abs().max().clamp_min(1e-300)).nan_to_num(math.inf).item()
            growth, place = max((growth, place), (share / worst, describe(op)))
            worst = max(worst, share)
        return x

    runs.run(torch.tensor([accuracy.noisiest] * 2), watch, noisy.functions)
    return place


def _sum_up(runs: CalibrationRuns, sets: Sequence[_Measured], factor: float) -> Accuracy:
    request, results, typical = runs.request, runs.signature.results, sets[0]
    bounds = noise.result_bounds(runs.signature, request)
    rooms = [
        result.allowed - _approximation(result, error) for result, error in zip(results, typical.clean, strict=True)
    ]
    tails = [torch.stack(each).amax(0) for each in zip(*(measured.tails for measured in sets), strict=True)]
    noises = tuple((tail / result.unit).max().item() for tail, result in zip(tails, results, strict=True))

    flooding = tuple(result.flooding for result in (request.earlier or runs.signature).results)
    together = joint_deviation(request.parties or 1)
    if request.shareable and not any(flooding):
        flooding = tuple(_flooding(room / result.unit / together) for room, result in zip(rooms, results, strict=True))
    parts = zip(results, (together * each for each in flooding), bounds, strict=True)
    added = [result.unit * (noise.TAIL * deviation + _FLOAT64_ERROR * bound) for result, deviation, bound in parts]

    shares, errors = [], [0.0] * len(results)
    for measured in sets:
        share = measured.tipping
        for at, result in enumerate(results):
            approximation = _approximation(result, measured.clean[at])
            spread = measured.tails[at].maximum(measured.noisy[at] - result.rounding - approximation) + added[at]
            # Where approximation alone passes the tolerance, no noise is small enough.
            room = (result.allowed - approximation).clamp_min(result.allowed * _LEAST_ROOM)
            share = max(share, (spread / room).nan_to_num(math.inf, math.inf).max().item())
            errors[at] = max(errors[at], _error(result, approximation + spread))
        shares.append(share)
    if request.shareable:
        hiding = factor * max(size / each for size, each in zip(noises, flooding, strict=True))
        # More bits would not shrink the flooding's own share, so that counts only when it is too large.
        shares = [max(hiding, share if share > 1 else 0) for share in shares]
    return Accuracy(shares[0], max(shares), noises, flooding, tuple(errors), typical.noisiest, *_counts(runs))


def _approximation(result: Result, measured: Tensor) -> Tensor:
    """The estimate from the fits, or if that is too low, what the samples show."""
    error = (measured - result.rounding).clamp_min(0)
    return result.approximation.maximum(error).maximum((_UNSEEN * error).minimum(SHARE * result.allowed))


def _counts(runs: CalibrationRuns) -> tuple[int, int]:
    """Rows count singly where the user counts them and the results have them. Those that fill a last batch do not."""
    count, rows = runs.calibration.count, runs.signature.rows
    shape = (len(runs.samples), runs.signature.results[0].shape[0] if rows and count > len(runs.samples) else 1)
    missing = torch.cat([y[:, 0].isnan().reshape(*shape, -1) for y in runs.samples.results], 2).flatten(0, 1)[:count]
    scale = max(count / len(missing), 1)
    return round(scale * int((~missing).any(1).sum())), round(scale * int(missing.any(1).sum()))


def _flooding(room: Tensor) -> float:
    """A power of two, as the interface shows it, and the room comes from calibration."""
    return noise.power_of_two_above(room.min().item() * noise.FLOODING_SHARE / noise.TAIL) / 2


def _error(result: Result, error: Tensor) -> float:
    """With the rounding to the result's own type, and within the tolerance a few more, as the source computes in it."""
    rounding = result.magnitude * (torch.finfo(result.dtype).eps / 2 if result.dtype.is_floating_point else 0.0)
    error = error + rounding + result.rounding
    return torch.maximum(error, torch.minimum(error + _FLOAT_ROUNDINGS * rounding, result.allowed)).max().item()


def missed_tolerance(accuracy: Accuracy, config: CkksConfig, advice: str) -> PlanningError:
    return PlanningError(
        f"No plan meets the tolerance. The best, with {config}, has {accuracy.missed_share:.3g} times the noise "
        f"that is allowed, and errors of {', '.join(f'{error:.3g}' for error in accuracy.errors)}. "
        + (f"The error grows most at {accuracy.culprit}. " if accuracy.culprit else "")
        + "Several parties cannot bootstrap, and their flooding takes about 40 bits of each level. "
        * bool(config.parties)
        + advice
    )


def strictness(compilation: Compilation) -> float:
    """How many times smaller than the tolerance allows the noise has to be: 1, but for flooding."""
    return _strictness(records.read(compilation, Request), records.read(compilation, Signature).results)


def _strictness(request: Request, results: tuple[Result, ...]) -> float:
    if not request.shareable:
        return 1.0
    factor = noise.flooding_factor(results)
    if request.parties:
        # The noise grows with the root of their number. Two real numbers make a slot.
        elements = 2 * sum(max(2 * math.prod(result.shape), _USUAL_DEGREE) for result in results)
        factor = math.sqrt(request.parties) * joint_deviation(request.parties) * hiding_factor(elements)
    return 2 * noise.TAIL / noise.FLOODING_SHARE * factor
