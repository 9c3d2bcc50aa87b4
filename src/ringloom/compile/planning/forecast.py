"""What a tensor program tells of its plan before it is packed: enough to rule out most rings at no cost."""

import math
from dataclasses import dataclass
from typing import Self

from ringloom.compile.analysis.depths import path_depths
from ringloom.compile.ops.table import meaning_of, tensor_operation
from ringloom.compile.tensor.values import facts_of, shape_of
from ringloom.ir.dialects.tensor import PolynomialOp
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation

# Packing adds rotations, and polynomials have roundings inside, which the tensor program does not show.
_UNSEEN_ROUNDINGS = 2.0


@dataclass(frozen=True)
class Forecast:
    """`depth` is a lower bound, and `elements` the size of the largest encrypted tensor, as `deep_elements` is of those
    that a polynomial gives. `sensitivity` is the share of the tolerance that noise of deviation 1 in every
    value would take, in deviations."""

    depth: int
    deepest_operation: int
    elements: int
    deep_elements: int
    sensitivity: float

    @classmethod
    def of(cls, compilation: Compilation) -> Self:
        block = compilation.program.function().body.block
        levels = {op: tensor_operation(op, compilation.material_bindings).least_levels() for op in block.walk()}
        values = list(filter(is_encrypted, (*block.args, *(result for op in levels for result in op.results))))
        deep = (op for op in levels if meaning_of(op) is PolynomialOp)
        return cls(
            max(path_depths(block, levels.__getitem__).values(), default=0),
            max(levels.values()),
            max(math.prod(shape_of(value)) for value in values),
            max((math.prod(shape_of(op.results[0])) for op in deep), default=0),
            _UNSEEN_ROUNDINGS * math.hypot(*(facts_of(value).sensitivity for value in values)),
        )
