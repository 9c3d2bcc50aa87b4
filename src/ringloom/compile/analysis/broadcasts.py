"""Finds the values whose errors a broadcast may hand out unequally.

A short tensor often lies in its ciphertext many times over, so that a broadcast has nothing to do. Each copy has its
own noise, and so the elements that stand for one number differ. That matters where an equal error would cancel, as that
of a softmax's rough reciprocal does in the next division.
"""

from xdsl.ir import Block, SSAValue

from ringloom.compile.ops.table import meaning_of, tensor_operation
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.maps.blocks import Ones
from ringloom.ir.dialects import tensor
from ringloom.ir.rewriting import producer
from ringloom.ir.types import is_encrypted


def broadcast_axes(value: SSAValue, materials: Materials) -> set[int]:
    """Those along which the map that gives an encrypted value repeats its operand."""
    if not is_encrypted(value) or (op := producer(value)) is None or meaning_of(op) is not tensor.LinearOp:
        return set()
    factors = material_of(op, materials).factors
    return {axis for factor in factors if isinstance(factor.block, Ones) for axis in factor.outputs}


def broadcast_sources(block: Block, materials: Materials) -> dict[SSAValue, list[SSAValue]]:
    """For the result of each broadcast, its operand and then the values from which that follows element by element."""
    found: dict[SSAValue, list[SSAValue]] = {}
    for op in block.walk():
        if op.results and broadcast_axes(op.results[0], materials):
            sources = found[op.results[0]] = [op.operands[0]]
            for value in sources:
                if (step := producer(value)) and tensor_operation(step, materials).is_elementwise():
                    sources += [x for x in dict.fromkeys(step.operands) if is_encrypted(x) and x not in sources]
    return found
