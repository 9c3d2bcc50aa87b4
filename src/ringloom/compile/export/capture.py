"""The first step of `build`: from a model and the caller's options to a compilation."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from xdsl.ir import Block

from ringloom.compile.export import options
from ringloom.compile.export.inputs import (
    accepted_ranges,
    calibration_samples,
    draw_samples,
    flatten_example,
    given_ranges,
)
from ringloom.compile.export.integers import refuse_wrapping
from ringloom.compile.export.lowering import Lowering
from ringloom.compile.export.tracing import trace
from ringloom.compile.tensor.cleanup import remove_dead_operations
from ringloom.compile.tensor.emitter import Emitter, Traced, constant_of, tensor_type
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Argument, Result, Signature
from ringloom.errors import CaptureError, InputError, PlanningError
from ringloom.ir import Builder, Program
from ringloom.ir.locations import source_of
from ringloom.pipeline import Compilation


def capture_circuit(
    function: object,
    example: object,
    *,
    calibration: object = None,
    ranges: object = None,
    public: Iterable[int] = (),
    tolerance: float = 1e-3,
    atol: object = None,
    feedback: Mapping[int, int] | None = None,
    steps: int | None = None,
    earlier: Signature | None = None,
) -> Compilation:
    """Captures `function`, and leaves a `Request` and a first `Signature` in the workspace for the tensor passes.

    The options are those of `build`. `earlier` is the signature of an interface to keep: its ranges and units.
    """
    examples, nesting = flatten_example(example)
    clear = options.public_positions(public, len(examples))
    tolerance = options.checked_tolerance(tolerance)
    if calibration is None and ranges is None and earlier is None:
        raise InputError(
            "build needs to know how large the inputs get: pass calibration=typical_inputs or ranges=(low, high)"
        )
    samples = None if calibration is None else calibration_samples(calibration, examples, nesting)
    bounds = accepted_ranges(ranges, examples, samples, earlier)
    one = torch.ones((), dtype=torch.float64)
    arguments = tuple(
        Argument(tuple(tensor.shape), tensor.dtype, position in clear, *bounds[position], one)
        for position, tensor in enumerate(examples)
    )

    traced = trace(function, examples, nesting)
    block = Block(arg_types=[tensor_type(argument.shape, not argument.public) for argument in arguments])
    emitter = Emitter({}, Builder(block))
    lowering = Lowering(emitter, [Traced(emitter, value) for value in block.args], arguments)
    emitter.builder.finish(*(result.value for result in lowering.run(traced)))
    if earlier is None:
        arguments = lowering.indices.accepted(given_ranges(ranges, examples))
    refuse_wrapping(lowering.narrow, block, emitter.materials, arguments)
    remove_dead_operations(block)
    _refuse_infinities(block, emitter)

    results = tuple(Result(shape, dtype, one, one, one, one) for shape, dtype in traced.results)
    signature = Signature(arguments, results, traced.structure)
    if earlier is not None and [r.shape for r in earlier.results] != [r.shape for r in results]:
        raise PlanningError(
            f"the interface has results of shapes {[r.shape for r in earlier.results]}, and this function "
            f"{[r.shape for r in results]}; build without interface= and make new keys"
        )
    pairs, rounds = options.checked_feedback(feedback, steps, signature)
    compilation = Compilation(Program.from_function(block), material_bindings=emitter.materials)
    compilation.workspace[Signature] = signature
    compilation.workspace[Request] = Request(
        samples or draw_samples(arguments),
        samples is None,
        tolerance,
        options.absolute_bounds(atol, results),
        pairs,
        rounds,
        earlier,
    )
    return compilation


def _refuse_infinities(block: Block, emitter: Emitter) -> None:
    for op in block.walk():
        if any(result.type == tensor_type(Traced(emitter, result).shape, True) for result in op.results):
            for operand in op.operands:
                constant = constant_of(operand, emitter.materials)
                if isinstance(constant, Tensor) and not constant.isfinite().all():
                    raise CaptureError(
                        f"{source_of(op)}: an infinite or NaN constant meets encrypted data; "
                        "only the mask of a softmax may be infinite, so use a finite value"
                    )
