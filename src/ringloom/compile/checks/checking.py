"""Holds a model's program to the user's own function at any stage, down to its CKKS operations."""

import hashlib
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ringloom.ckks import CkksConfig
from ringloom.ckks.evaluators.clear import ClearEvaluator
from ringloom.ckks.keys.flooding import hiding_factor, shared_elements
from ringloom.client.validity import partial_sums
from ringloom.compile.analysis.agreement import Departure, find_departure, first_departure
from ringloom.compile.analysis.depths import times_run
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.checks.accuracy import Accuracy, estimate_accuracy, gain_of, missed_tolerance
from ringloom.compile.checks.simulation import MagnifyingEvaluator, SlotSimulator
from ringloom.compile.planning.choice import Choice
from ringloom.compile.planning.noise import flooding_factor
from ringloom.compile.planning.plan import Plan
from ringloom.compile.tensor import records
from ringloom.compile.tensor.values import encrypted_values, layout_of
from ringloom.ir import Program
from ringloom.pipeline import Compilation, PassError
from ringloom.support.errors import PlanningError

# After one of ringloom's own passes, as many samples run as fit in so many elements. The last check takes them all.
_QUICK_WORK = 2**20
# The work that the slot-by-slot check may take, in operations times slots. One sample runs in any case.
_SLOT_WORK = 2**24
# Running one operation from Python takes as long as this many slots.
_CALL_IN_SLOTS = 4096
# Up to this many samples run without noise, or its square where a pass from outside has changed the program.
_SLOT_SAMPLES = 4
# The noisiest sample runs this many times with noise.
_SLOT_DRAWS = 4
# The noise of a whole ciphertext is taken to be at most this many times what those runs show on average.
_NORM_MARGIN = 2
_DIGESTS: WeakKeyDictionary[Program, tuple[object, str]] = WeakKeyDictionary()


def check_pass(compilation: Compilation, name: str, is_own: bool) -> None:
    """Raises `PlanningError` if the program departs from the function after a pass. Another's gets every sample."""
    if (plan := records.attached(compilation, Plan)) is None:
        runs = CalibrationRuns(compilation)
        found = first_departure(runs, ((piece, 1) for piece in runs.pieces(_QUICK_WORK)) if is_own else runs.every())
    else:
        # The last check follows ringloom's own expansion.
        found = (
            None
            if is_own and digest_of(compilation) == plan.expanded
            else _Slots(compilation, plan, is_own=False).departure(0)
        )
    if found is not None:
        raise found.blame(name)


def check_circuit(compilation: Compilation) -> Accuracy:
    """The accuracy of a program of CKKS operations. Raises `PlanningError` unless it meets the tolerance."""
    if (plan := records.attached(compilation, Plan)) is None:
        raise PassError(
            'The program has no levels yet. Run default_circuit_pipeline(), up to "assign-levels" at least.'
        )
    digest = digest_of(compilation)
    if (known := records.find(compilation, Accuracy)) is not None and known.checked == digest:
        return known
    config = records.read(compilation, CkksConfig)
    choice = compilation.workspace.get(Choice)
    is_measured = choice is not None and choice.config == config and choice.solution.plan.program is plan.program
    accuracy = choice.accuracy if choice and is_measured else estimate_accuracy(compilation, plan, config, "pack")
    slots = _Slots(compilation, plan, is_own=digest == plan.expanded)
    request, signature = slots.runs.request, slots.runs.signature
    if (found := slots.departure(accuracy.noisiest)) is not None:
        raise found.blame("assign-levels" if slots.is_own or not compilation.reports else compilation.reports[-1].name)
    accuracy = slots.with_noise(accuracy)
    if not (max(accuracy.share, accuracy.extreme_share) if signature.is_exact else accuracy.share) <= 1:
        way = "build without interface= and make new keys" if request.earlier else "use a larger scale in config="
        raise missed_tolerance(accuracy, config, f"{signature.way_to_allow_more} Or {way}.")
    if request.shareable and signature.doubts:
        option = f"parties={request.parties}" if request.parties else "shareable=True"
        raise PlanningError(
            f"The flooding of {option} cannot hide the noise of every accepted input, as that has no known bound "
            f"here. {' '.join(signature.doubts)} Return the operands and finish in the clear, or build without "
            f"{option}."
        )
    if request.parties:
        accuracy = slots.with_every_slot(accuracy)
    return replace(accuracy, checked=digest)


def digest_of(compilation: Compilation) -> str:
    """Of the program's text, which is printed anew only if an operation has changed."""
    program = compilation.program
    state = [
        (op, op.parent, *op.operands, *op.operand_types, *op.result_types, *(op.attributes | op.properties).items())
        for op in program.module.body.walk()
    ]
    if (known := _DIGESTS.get(program)) is None or known[0] != state:
        text = records.without_records(program).to_text()
        known = _DIGESTS[program] = state, hashlib.sha256(text.encode()).hexdigest()
    return known[1]


class _Slots:
    """Runs the CKKS operations themselves, which is too slow for more than a few samples."""

    def __init__(self, compilation: Compilation, plan: Plan, is_own: bool) -> None:
        self._compilation, self.is_own, self._config = compilation, is_own, records.read(compilation, CkksConfig)
        self.runs = CalibrationRuns(compilation, plan.program, plan.materials)
        # What ringloom emits repeats as its layouts do. A bootstrap takes two slots at the least.
        periods = [layout_of(value).period for value in encrypted_values(self.runs.block)]
        if guard := self.runs.signature.guard:
            periods.append(partial_sums(guard, self._config.slots).period)
        self._period = max(2, *periods) if is_own else self._config.slots
        operations = sum(map(times_run, compilation.program.function().body.walk()))
        self._affordable = _SLOT_WORK // (operations * (self._period + _CALL_IN_SLOTS))

    def _run(self, evaluator: ClearEvaluator, sample: int, draws: int = 1) -> list[torch.Tensor]:
        """The first call, as `CalibrationRuns.run` gives it."""
        arguments, results = self.runs.signature.arguments, self.runs.signature.results
        simulator = SlotSimulator(
            self._compilation, evaluator, [x.layout for x in arguments], [y.layout for y in results]
        )
        computed = zip(simulator(self._inputs(sample), draws), results, strict=True)
        return [torch.from_numpy(y)[:, None] * each.unit for y, each in computed]

    def _inputs(self, sample: int) -> list[torch.Tensor]:
        given = zip(self.runs.samples.inputs, self.runs.signature.arguments, strict=True)
        return [x[sample].double() / each.unit for x, each in given]

    def departure(self, first: int) -> Departure | None:
        """From the function; or where that cannot be compared, from the plan."""
        runs, total = self.runs, len(self.runs.samples)
        count = min(max(self._affordable, 1), total, _SLOT_SAMPLES * (1 if self.is_own else _SLOT_SAMPLES))
        for numbers in ((first + torch.arange(count) * total // count) % total).split(1):
            got, planned = (
                self._run(ClearEvaluator(self._config, noisy=False, period=self._period), int(numbers)),
                runs.run(numbers, calls=1),
            )
            apart = ((a - b)[:, 0].abs().nan_to_num(torch.inf) for a, b in zip(got, planned, strict=True))
            errors = [a.maximum(b / 2) for a, b in zip(runs.errors(numbers, got), apart, strict=True)]
            if found := find_departure(runs, numbers, errors):
                return found
        return None

    def with_noise(self, accuracy: Accuracy) -> Accuracy:
        """No error that a run with noise shows may pass the reported one."""
        if not self._affordable and self.is_own:
            return accuracy
        runs, numbers = self.runs, torch.tensor([accuracy.noisiest])
        got = self._run(ClearEvaluator(self._config, period=self._period), accuracy.noisiest, _SLOT_DRAWS)
        share, errors = accuracy.share, list(accuracy.errors)
        for at, (error, result) in enumerate(zip(runs.errors(numbers, got), runs.signature.results, strict=True)):
            errors[at] = max(errors[at], error.max().item())
            share = max(
                share, excess if (excess := (error / (result.allowed + result.rounding)).max().item()) > 1 else 0
            )
        if runs.request.shareable and not runs.request.parties:
            share = max(share, self._hidden_share(accuracy))
        return replace(accuracy, share=share, errors=tuple(errors))

    def _hidden_share(self, accuracy: Accuracy) -> float:
        """The largest noise that a run shows in a returned value, over that which one key holder's flooding hides."""
        results, gain = self.runs.signature.results, gain_of(self.runs)
        clean = self._run(ClearEvaluator(self._config, noisy=False, period=self._period), accuracy.noisiest)
        noisy = self._run(MagnifyingEvaluator(self._config, gain, self._period), accuracy.noisiest, _SLOT_DRAWS)
        parts = zip(noisy, clean, results, accuracy.flooding, strict=True)
        largest = max(((a - b) / result.unit).abs().max().item() / flooding for a, b, result, flooding in parts)
        return flooding_factor(results) * largest / gain

    def with_every_slot(self, accuracy: Accuracy) -> Accuracy:
        """Decryption shares show the unused slots too. Raises unless the flooding hides their noise as well."""
        config, signature, gain = self._config, self.runs.signature, gain_of(self.runs)
        layouts = [x.layout for x in signature.arguments], [y.layout for y in signature.results]
        inputs = self._inputs(accuracy.noisiest)
        clean = SlotSimulator(
            self._compilation, ClearEvaluator(config, noisy=False, period=self._period), *layouts
        ).slots(inputs)
        noisy = SlotSimulator(self._compilation, MagnifyingEvaluator(config, gain, self._period), *layouts)
        draws = _SLOT_DRAWS if self._affordable else 1
        pairs = zip(noisy.slots(inputs, draws), clean, strict=True)
        sizes = [_NORM_MARGIN * float(np.sqrt(np.square(a - b).mean())) / gain for a, b in pairs]
        factor = hiding_factor(shared_elements(config, sum(x.shape[-2] for x in clean)))
        for at, (size, flooding) in enumerate(zip(sizes, accuracy.flooding, strict=True)):
            if not (excess := factor * size / flooding) <= 1:
                raise PlanningError(
                    f"With {config}, result {at} with its unused slots has {excess:.3g} times the noise that the "
                    "parties' flooding hides. Give config= with a larger scale."
                )
        return replace(accuracy, noise=tuple(map(max, accuracy.noise, sizes)))
