"""Emits the operations on slot vectors for one operation on tensors."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from xdsl.ir import Operation, SSAValue

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.layout import Floats, Layout
from ringloom.compile.packing.routes import Route
from ringloom.compile.packing.vectors import follow_route
from ringloom.compile.tensor.values import Facts, set_facts
from ringloom.ir import Builder, EncryptedType, set_attribute
from ringloom.ir.attributes import Value
from ringloom.ir.dialects import logical
from ringloom.ir.operations import Op
from ringloom.ir.types import MESSAGE, is_encrypted, retype
from ringloom.pipeline import Compilation

PARTIAL = "partial"
"""Marks an inner step of a linear map. Its slots hold partial sums, which its magnitude does not bound."""


def part_type(layout: Layout) -> EncryptedType:
    """The type of each ciphertext of a tensor."""
    return EncryptedType.of(layout=str(layout), period=layout.period)


def part_facts(facts: Facts, count: int) -> Facts:
    """The facts of each of a tensor's ciphertexts. The squares of their sensitivities add up to the tensor's."""
    return Facts(facts.magnitude, facts.sensitivity / math.sqrt(count))


class Binder:
    """Binds each distinct matrix and slot vector once. `zeros` are the ciphertexts that no element reaches."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self.zeros: set[SSAValue] = set()
        self._symbols: dict[bytes | BlockMatrix, str] = {}

    def matrix(self, matrix: BlockMatrix) -> str:
        if matrix not in self._symbols:
            self._symbols[matrix] = self._compilation.bind("diagonals", matrix)
        return self._symbols[matrix]

    def vector(self, values: Floats) -> str:
        """A period of slots, stored for its shortest period, or as a scalar."""
        while (half := len(values) // 2) and np.array_equal(values[:half], values[half:]):
            values = values[:half]
        digest = hashlib.sha256(values.tobytes()).digest()
        if digest not in self._symbols:
            self._symbols[digest] = self._compilation.bind("slots", torch.tensor(values).squeeze(0))
        return self._symbols[digest]


class Steps:
    """The operations that make one tensor in `layout`. `finish` gives them their types and facts."""

    def __init__(self, builder: Builder, binder: Binder, layout: Layout) -> None:
        self._builder, self._binder, self._layout = builder, binder, layout
        self._steps: list[Operation] = []
        self._inner = EncryptedType.of(period=layout.period)
        self._gain = 1.0
        self._entry_sensitivity = 0.0

    def emit(self, cls: type[Op], *operands: SSAValue, **attributes: Value) -> SSAValue:
        self._steps.append(self._builder.create(cls, operands, [self._inner], attributes))
        return self._steps[-1].results[0]

    def constant(self, values: Floats) -> SSAValue:
        return self._builder.material(self._binder.vector(values), MESSAGE)

    def add(self, x: SSAValue, y: SSAValue) -> SSAValue:
        """Parts that are padded and then added, as in a concatenation, mostly meet zeros."""
        if is_encrypted(y) and (x in self._binder.zeros or y in self._binder.zeros):
            return y if x in self._binder.zeros else x
        return self.emit(logical.Add, x, y)

    def rotate(self, x: SSAValue, shift: int) -> SSAValue:
        return self.emit(logical.Rotate, x, shift=shift)

    def zero(self, like: SSAValue) -> SSAValue:
        self._binder.zeros.add(zero := self.emit(logical.Multiply, like, self.constant(np.zeros(1))))
        return zero

    def transform(self, xs: Sequence[SSAValue], matrix: BlockMatrix) -> Sequence[SSAValue]:
        operands = [*xs, self._builder.material(self._binder.matrix(matrix))]
        self._steps.append(self._builder.create(logical.BlockTransform, operands, [self._inner] * matrix.outputs))
        return self._steps[-1].results

    def linear(
        self, route: Route, inputs: Sequence[SSAValue], source: Layout, facts: Facts, may_overflow: bool
    ) -> list[SSAValue]:
        """Follows a route from a tensor in the layout `source`, whose facts are given."""
        self._inner = EncryptedType.of(period=max(self._layout.period, source.period))
        self._gain = route.gain
        self._entry_sensitivity = part_facts(facts, source.count << len(route.reduction.sums)).sensitivity
        outputs = follow_route(route, inputs, self)
        factors = np.full((len(outputs), 1), route.gain)
        if route.reduction.overflows and not may_overflow:
            factors = factors * (self._layout.elements >= 0)
        scaled: dict[tuple[SSAValue, bytes], SSAValue] = {}
        for number, (x, factor) in enumerate(zip(outputs, factors, strict=True)):
            if (factor != 1).any() and x not in self._binder.zeros:
                if (key := (x, factor.tobytes())) not in scaled:
                    scaled[key] = self.emit(logical.Multiply, x, self.constant(factor))
                outputs[number] = scaled[key]
        return outputs

    def finish(self, outputs: Sequence[SSAValue], facts: Facts) -> None:
        """Takes the tensor's facts back through the steps, as squared sensitivities."""
        squares: dict[SSAValue, float] = defaultdict(float)
        for value in outputs:
            squares[value] += part_facts(facts, len(outputs)).sensitivity ** 2
        final, kind = set(outputs), part_type(self._layout)
        for step in reversed(self._steps):
            is_partial = not final.issuperset(step.results) and not isinstance(step, logical.Polynomial)
            set_attribute(step, PARTIAL, is_partial or None)
            gain = self._gain if isinstance(step, logical.Multiply) and self._gain else 1.0
            for operand in step.operands:
                is_entry = isinstance(step, logical.BlockTransform)
                squares[operand] += self._entry_sensitivity**2 if is_entry else squares[step.results[0]] * gain**2
            for result in step.results:
                set_facts(result, Facts(facts.magnitude, math.sqrt(squares[result])))
                if not is_partial:
                    retype(result, kind)
