"""From a traced graph to a program of whole tensors."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.ir import Block

from ringloom.client.choices import Choice
from ringloom.compile.frontends.model.comparisons import compare_exactly
from ringloom.compile.frontends.model.empty_rows import allow_empty_rows
from ringloom.compile.frontends.model.encodings import encode_inputs, tabulate_functions
from ringloom.compile.frontends.model.input_ranges import draw_samples
from ringloom.compile.frontends.model.integers import Indices, refuse_wrapping
from ringloom.compile.frontends.model.lowering import Lowering
from ringloom.compile.frontends.model.rules.order import as_marks, bound_means, refuse_blends
from ringloom.compile.frontends.model.stacking import share_their_ranges
from ringloom.compile.frontends.model.tracing import Trace
from ringloom.compile.tensor.cleanup import remove_dead_operations, share_equal_materials
from ringloom.compile.tensor.emitter import Emitter, Traced, constant_of, tensor_type
from ringloom.compile.tensor.signature import Argument, Signature
from ringloom.ir import Builder, Program
from ringloom.ir.locations import source_of
from ringloom.pipeline import Compilation
from ringloom.support.errors import CaptureError


class Lowered(NamedTuple):
    """`choices` has an entry for each result. One that is not None says that the result has become marks."""

    compilation: Compilation
    arguments: tuple[Argument, ...]
    choices: tuple[Choice | None, ...]


def lower_trace(
    trace: Trace,
    arguments: Sequence[Argument],
    given: Collection[int] | None = None,
    fed: Mapping[int, int] | None = None,
    earlier: Signature | None = None,
    samples: Sequence[Tensor] = (),
    kind: type[Lowering] = Lowering,
    stack_functions: bool = True,
) -> Lowered:
    """Lowers a trace to a program, and chooses how each input is encoded.

    An input that serves as an index accepts exactly the indices of its table. For the positions in `given`, whose
    ranges the user gave, it accepts only those within the range. Without `given`, no range changes.

    `fed` maps results to the inputs that take them. An `earlier` signature's inputs keep their encodings.

    The calibration's `samples` show which floats are masks, which indices are negative, and which rows are masked.
    """
    fed = fed or {}
    block = Block(arg_types=[tensor_type(each.shape, not each.public) for each in arguments])
    emitter = Emitter({}, Builder(block), stacked=[] if stack_functions else None)
    inputs = [Traced(emitter, value) for value in block.args]
    seen = {at: x for at, x in enumerate(samples) if given is not None and at not in given}
    for at, (x, argument) in enumerate(zip(block.args, arguments, strict=True)):
        is_flag = at in seen and argument.dtype.is_floating_point and ((seen[at] == 0) | (seen[at] == 1)).all()
        if argument.dtype == torch.bool or ((argument.is_binary or is_flag) and at not in fed.values()):
            emitter.flags[x] = False
    lowering = kind(emitter, inputs, arguments, Indices(inputs, arguments, seen))
    results = [(y, None) if at in fed else as_marks(y) for at, y in enumerate(lowering.run(trace))]
    emitter.builder.finish(*(result.value for result, _ in results))
    flags = [x.index for x in block.args if emitter.flags.get(x)]
    traced_with = arguments
    arguments = tuple(arguments) if given is None else lowering.indices.accepted(given, flags)
    refuse_wrapping(lowering.wrapping, block, emitter.materials, arguments)
    remove_dead_operations(block)
    refuse_blends(emitter)
    bound_means(block, emitter, arguments, fed.values())
    kept = {at: x.layout.digits if x.layout else None for at, x in enumerate(earlier.arguments if earlier else ())}
    plain = [at for at, digits in kept.items() if not digits or digits.bits]
    tabulate_functions(block, emitter, lowering.indices, arguments, [*fed.values(), *plain])
    compare_exactly(block, emitter, arguments, kept | dict.fromkeys(fed.values()))
    encode_inputs(block, emitter.materials, lowering.indices, arguments, fed.values(), plain)
    remove_dead_operations(block)
    _refuse_infinities(block, emitter)
    compilation = Compilation(Program.from_function(block), material_bindings=emitter.materials)
    if emitter.stacked and not share_their_ranges(compilation, emitter.stacked, samples or draw_samples(arguments)):
        return lower_trace(trace, traced_with, given, fed, earlier, samples, kind, stack_functions=False)
    allow_empty_rows(compilation, emitter.empty_rows, samples)
    share_equal_materials(compilation)
    return Lowered(compilation, arguments, tuple(choice for _, choice in results))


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
