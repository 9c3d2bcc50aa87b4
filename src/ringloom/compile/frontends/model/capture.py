"""The first step of `build`: from a model and the caller's options to a program that agrees with the model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringloom.client.columns import Column
from ringloom.compile.analysis.agreement import require_compared
from ringloom.compile.analysis.extremes import find_extremes
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.analysis.tolerance import account_for_rounding, allowed_errors
from ringloom.compile.frontends.model import options
from ringloom.compile.frontends.model.departure import first_departure
from ringloom.compile.frontends.model.input_ranges import accepted_ranges, draw_samples, given_ranges
from ringloom.compile.frontends.model.inputs import CallForm, additive_masks, calibration_samples, flatten_example
from ringloom.compile.frontends.model.program import lower_trace
from ringloom.compile.frontends.model.reference import StandIn, UserFunction, with_results
from ringloom.compile.frontends.model.rows import row_inputs
from ringloom.compile.frontends.model.tracing import Trace, trace
from ringloom.compile.tensor import records
from ringloom.compile.tensor.maps.constructors import compact
from ringloom.compile.tensor.request import Calibration, Request, Samples
from ringloom.compile.tensor.signature import Argument, Result, Signature
from ringloom.compile.tensor.values import returned, shape_of
from ringloom.pipeline import Compilation
from ringloom.support.errors import CaptureError, InputError, PlanningError
from ringloom.support.progress import announce
from ringloom.support.torch_private import pytree


class Headers(NamedTuple):
    """The input table's `columns`, and the `names` of the result's columns.

    Without names, `are_numbered` asks for result_0, result_1 and so on.
    """

    columns: tuple[Column, ...] = ()
    names: tuple[str, ...] = ()
    are_numbered: bool = False


def capture_circuit(
    function: object,
    example: object = (),
    *,
    kwargs: Mapping[str, object] | None = None,
    calibration: object = None,
    ranges: object = None,
    public: Iterable[int | str] = (),
    tolerance: float = 1e-3,
    atol: object = None,
    feedback: Mapping[Any, Any] | None = None,
    steps: int | None = None,
    request: Request | None = None,
    headers: Headers | None = None,
) -> Compilation:
    """Captures `function` as a program with a `Signature`, a `Request` and a `Calibration`.

    The options are those of `build`. `request` has those that need no checking here, and any interface to keep.
    """
    request = request or Request()
    tolerance = options.checked_tolerance(tolerance)
    earlier = request.earlier
    examples, form = flatten_example(example, kwargs, [each.name for each in earlier.arguments] if earlier else ())
    clear = options.public_positions(public, form.names)
    ranges = options.by_position(ranges, form.names, "ranges")
    if calibration is None and ranges is None and earlier is None:
        raise InputError(
            "build needs to know how large the inputs get: pass calibration=typical_inputs or ranges=(low, high)"
        )
    samples, count, notes = (None, 0, ()) if calibration is None else calibration_samples(calibration, examples, form)

    announce("Building: capture")
    masks, kept = additive_masks(examples, samples or ()), list(earlier.arguments[: len(examples)] if earlier else ())
    if earlier is not None:
        masks = {at: masks.get(at, (-math.inf, examples[at].dtype)) for at, x in enumerate(kept) if x.is_mask}
    traced, examples, form = _trace_with_masks(function, examples, replace(form, masks=masks))
    if samples is not None:
        samples = tuple((x == 0).float() if at in form.masks else x for at, x in enumerate(samples))
    bounds = accepted_ranges(ranges, examples, samples, earlier)
    one = torch.ones((), dtype=torch.float64)
    # An interface takes a mask of floats as Booleans.
    dtypes = [x.dtype for x in examples]
    for at, x in enumerate(kept):
        dtypes[at] = x.dtype if x.dtype == torch.bool and dtypes[at].is_floating_point and not x.public else dtypes[at]
    arguments = tuple(
        Argument(tuple(x.shape), dtypes[at], at in clear, *bounds[at], one, name=name, is_mask=at in form.masks)
        for at, (x, name) in enumerate(zip(examples, form.names, strict=True))
    )
    results = tuple(Result(shape, dtype, one, one, 0 * one, one, 0 * one) for shape, dtype in traced.results)
    signature = Signature(arguments, results, traced.structure, notes=(*notes, *traced.notes))
    pairs, rounds = options.checked_feedback(feedback, steps, signature)

    given = None if earlier else given_ranges(ranges, examples)
    compilation, arguments, choices = lower_trace(traced, arguments, given, pairs, earlier, samples or ())
    marked = zip(results, returned(compilation.program.function()), choices, strict=True)
    results = tuple(replace(y, shape=shape_of(value), choice=choice) for y, value, choice in marked)
    headers = headers or Headers()
    labels = function.labels if isinstance(function, StandIn) else repeat(())
    results = tuple(map(partial(_labelled, headers), results, labels))
    signature = replace(signature, arguments=arguments, results=results, columns=headers.columns)
    if earlier is not None and [r.shape for r in earlier.results] != [r.shape for r in results]:
        raise PlanningError(
            f"the interface has results of shapes {[r.shape for r in earlier.results]}, and this function "
            f"{[r.shape for r in results]}; build without interface= and make new keys"
        )
    absolute = options.absolute_bounds(atol, signature)
    request = replace(request, proven=samples is None, tolerance=tolerance, atol=absolute, feedback=pairs, steps=rounds)
    if given is not None:
        request = replace(request, calibrated=tuple(at for at in range(len(examples)) if at not in given))

    announce("Building: running the function on the samples")
    reference = compilation.workspace[UserFunction] = UserFunction.of(function, examples, form)
    typical = with_results(reference, samples or draw_samples(arguments), signature, request)
    signature = replace(signature, rows=row_inputs(reference, compilation, signature, typical.inputs))
    for record in (signature, request, Calibration(typical, count or len(typical))):
        records.write(compilation, record)
    _hold_to_function(compilation, traced, reference)
    return compilation


def _labelled(headers: Headers, result: Result, labels: tuple[Any, ...]) -> Result:
    """The result with the class labels of its indices, and with the names of its columns."""
    if labels:
        if result.choice is None or len(labels) != result.shape[-1]:
            raise CaptureError("the model looks up its labels by something other than an ArgMax; return that index")
        result = replace(result, choice=replace(result.choice, labels=labels))
    width = math.prod(result.shape[1 : -1 if result.choice else None])
    numbered = ("result",) if width == 1 else tuple(f"result_{at}" for at in range(width))
    return replace(result, names=headers.names or numbered * headers.are_numbered)


def _trace_with_masks(function: object, examples: list[Tensor], form: CallForm) -> tuple[Trace, list[Tensor], CallForm]:
    """Inputs that look like additive masks are taken for such only where the function has a softmax."""
    if form.masks:
        booleans = [x.bool() if at in form.masks else x for at, x in enumerate(examples)]
        traced = trace(function, booleans, form)
        if any(word in str(node.target) for node in traced.module.graph.nodes for word in ("softmax", "attention")):
            return traced, booleans, form
        if infinite := [at for at, (low, _) in form.masks.items() if math.isinf(low)]:
            raise InputError(f"the calibration has infinity in input {infinite[0]}, which masks no softmax")
        form = replace(form, masks={})
    return trace(function, examples, form), examples, form


def _hold_to_function(compilation: Compilation, traced: Trace, reference: UserFunction) -> None:
    """Sets the error that each result may have, adds the extreme samples, and compares the program on all."""
    runs = CalibrationRuns(compilation)
    request, results = runs.request, runs.signature.results
    allowed = allowed_errors(runs)
    results = tuple(replace(result, allowed=bound) for result, bound in zip(results, allowed, strict=True))
    runs.signature = replace(runs.signature, results=results)
    sets = [runs.samples]
    # The shares of parties are out before anyone sees a result, so the flooding has to cover all accepted inputs.
    if (request.proven or request.parties) and len((extremes := find_extremes(runs))[0]):
        sets.append(with_results(reference, extremes, runs.signature, request))

    compared: list[Samples] = []
    for samples in sets:
        kept, roundings, found = account_for_rounding(
            runs.on(samples), compilation.material_bindings, _coarsest(traced)
        )
        if found is not None:
            inputs = [x[found.sample] for x in samples.inputs]
            calibration = () if request.proven else runs.samples.inputs
            raise PlanningError(
                f"The captured program departs from the function: {found}. "
                f"{first_departure(traced, runs.signature.arguments, inputs, request.tolerance, calibration)}. "
                "Write that step in another way, and please report this."
            )
        compared.append(_with_all_marks(runs.on(kept)))
        results = tuple(
            replace(y, rounding=compact(y.rounding.maximum(r))) for y, r in zip(results, roundings, strict=True)
        )
    require_compared(
        runs.on(compared[0]),
        "There the function raises an error, gives no finite number, or compares values that differ only by rounding. "
        "Give ranges or a calibration on which it works.",
    )
    records.write(compilation, replace(runs.signature, results=results))
    records.write(compilation, Calibration(compared[0], runs.calibration.count, *compared[1:]))


def _with_all_marks(runs: CalibrationRuns) -> Samples:
    """The samples, with the program's own marks as the expected ones of each index result.

    The function gives only the index that it takes, which the program has been found to mark. Ties mark others too, and
    later stages have to keep those.
    """
    chosen = [at for at, result in enumerate(runs.signature.results) if result.choice]
    for numbers, calls in runs.every() if chosen else ():
        results = runs.run(numbers, calls=calls)
        for at in chosen:
            known, marks = runs.samples.results[at], results[at][:, [0, -1][:calls]]
            is_known = ~known[numbers, : marks.shape[1]].isnan().all(-1, keepdim=True)
            known[numbers, : marks.shape[1]] = marks.where(is_known, math.nan).to(known.dtype)
    return runs.samples


def _coarsest(traced: Trace) -> torch.dtype:
    """The least precise of the floats that the function computes in."""
    values = pytree.tree_leaves([node.meta.get("val") for node in traced.module.graph.nodes])
    dtypes = {value.dtype.to_real() for value in values if isinstance(value, Tensor)}
    return max((d for d in (*dtypes, torch.float64) if d.is_floating_point), key=lambda dtype: torch.finfo(dtype).eps)
