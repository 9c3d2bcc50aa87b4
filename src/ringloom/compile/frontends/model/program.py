"""From a traced graph to a program of whole tensors."""

from collections.abc import Collection, Sequence

from torch import Tensor
from xdsl.ir import Block

from ringloom.compile.frontends.model.encodings import encode_inputs
from ringloom.compile.frontends.model.integers import refuse_wrapping
from ringloom.compile.frontends.model.lowering import Lowering
from ringloom.compile.frontends.model.tracing import Trace
from ringloom.compile.tensor.cleanup import remove_dead_operations, share_equal_materials
from ringloom.compile.tensor.emitter import Emitter, Traced, constant_of, tensor_type
from ringloom.compile.tensor.signature import Argument
from ringloom.errors import CaptureError
from ringloom.ir import Builder, Program
from ringloom.ir.locations import source_of
from ringloom.pipeline import Compilation


def lower_trace(
    trace: Trace,
    arguments: Sequence[Argument],
    given: Collection[int] | None = None,
    fed: Collection[int] = (),
    plain: Collection[int] = (),
    kind: type[Lowering] = Lowering,
) -> tuple[Compilation, tuple[Argument, ...]]:
    """The program and its arguments. An index takes the range of its table, unless `given` has it or is None.

    `fed` and `plain` are those of `encode_inputs`.
    """
    block = Block(arg_types=[tensor_type(argument.shape, not argument.public) for argument in arguments])
    emitter = Emitter({}, Builder(block))
    lowering = kind(emitter, [Traced(emitter, value) for value in block.args], arguments)
    emitter.builder.finish(*(result.value for result in lowering.run(trace)))
    arguments = tuple(arguments) if given is None else lowering.indices.accepted(given)
    refuse_wrapping(lowering.narrow, block, emitter.materials, arguments)
    remove_dead_operations(block)
    encode_inputs(block, emitter.materials, lowering.indices, arguments, fed, plain)
    remove_dead_operations(block)
    _refuse_infinities(block, emitter)
    share_equal_materials(compilation := Compilation(Program.from_function(block), material_bindings=emitter.materials))
    return compilation, arguments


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
