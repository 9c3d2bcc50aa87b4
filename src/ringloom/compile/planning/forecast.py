"""What a tensor program tells of its plan before it is packed: enough to rule out most rings at no cost."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

from xdsl.ir import Operation

from ringloom.ckks.state import polynomial_levels
from ringloom.compile.analysis.depths import encrypted_operands, path_depths
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.maps.blocks import Convolution, Dense
from ringloom.compile.tensor.values import facts_of, shape_of
from ringloom.ir.dialects import semantic, tensor
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation

# Packing adds rotations, and polynomials have roundings inside, which the tensor program does not show.
_UNSEEN_ROUNDINGS = 2.0


@dataclass(frozen=True)
class Forecast:
    """`depth` is a lower bound, `elements` the size of the largest encrypted tensor, and `sensitivity` the share of
    the tolerance that noise of deviation 1 in every value would take, in deviations."""

    depth: int
    deepest_operation: int
    elements: int
    sensitivity: float

    @classmethod
    def of(cls, compilation: Compilation) -> Self:
        block = compilation.program.function().body.block
        operations, levels = list(block.walk()), partial(_least_levels, materials=compilation.material_bindings)
        values = list(filter(is_encrypted, (*block.args, *(result for op in operations for result in op.results))))
        return cls(
            max(path_depths(block, levels).values(), default=0),
            max(map(levels, operations)),
            max(math.prod(shape_of(value)) for value in values),
            _UNSEEN_ROUNDINGS * math.hypot(*(facts_of(value).sensitivity for value in values)),
        )


def _least_levels(op: Operation, materials: Materials) -> int:
    if isinstance(op, tensor.PolynomialOp):
        return polynomial_levels(len(material_of(op, materials)) - 1)
    if isinstance(op, tensor.LinearOp):
        return int(any(isinstance(factor.block, Dense | Convolution) for factor in material_of(op, materials).factors))
    return int(isinstance(op, semantic.Multiply | tensor.ContractOp) and len(encrypted_operands(op)) == 2)
