"""The evaluator that turns each call into one operation of the `ckks` dialect."""

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, TypeGuard

import numpy as np
import torch
from xdsl.ir import Attribute, Block, SSAValue

from ringloom.ckks import CkksConfig
from ringloom.ckks import state as equations
from ringloom.ckks.algorithms import polynomials
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.encoding import Slots, Values
from ringloom.ckks.evaluators.base import CkksEvaluator, V
from ringloom.ckks.state import Adjustment, State
from ringloom.ir import Builder, state_of
from ringloom.ir.dialects import ckks
from ringloom.ir.operations import Op
from ringloom.ir.types import ENCRYPTED, MESSAGE, PLAINTEXT
from ringloom.pipeline import Compilation


class EmittingEvaluator(CkksEvaluator[V]):
    """A subclass writes the operations into a program, or counts them."""

    @abstractmethod
    def write(self, kind: type[Op], operands: Sequence[Any], results: Sequence[State], **attributes: Any) -> list[V]:
        """An operand is a value, the slots to encode, or a matrix."""

    def is_value(self, x: object) -> TypeGuard[V]:
        return isinstance(x, SSAValue | State)

    def _one(self, kind: type[Op], operands: Sequence[Any], result: State, **attributes: Any) -> V:
        return self.write(kind, operands, [result], **attributes)[0]

    def encode_at(self, slots: Slots, state: State) -> V:
        return self._one(ckks.Encode, [slots], state, depth=state.depth, scale=state.scale, repeat=True)

    def adjusted(self, x: V, adjustment: Adjustment) -> V:
        result = adjustment.result
        return self._one(ckks.DropTo, [x], result, depth=result.depth, scale=result.scale)

    def _sum(self, a: V, b: V, subtract: bool, result: State) -> V:
        kind = ckks.Subtract if subtract else ckks.Add if self.state(b).components > 1 else ckks.AddPlaintext
        return self._one(kind, [a, b], result)

    def _product(self, a: V, b: V, result: State) -> V:
        return self._one(ckks.Multiply if self.state(b).components > 1 else ckks.MultiplyPlaintext, [a, b], result)

    def _negate(self, x: V) -> V:
        return self._one(ckks.Negate, [x], self.state(x))

    def _relinearize(self, x: V, result: State) -> V:
        return self._one(ckks.Relinearize, [x], result)

    def rescale(self, x: V) -> V:
        return self._one(ckks.Rescale, [x], equations.rescale(self.config, self.state(x)), condition="always")

    def rotate(self, x: V, shift: int) -> V:
        return self._one(ckks.Rotate, [x], self.state(x), shift=shift)

    def conjugate(self, x: V) -> V:
        return self._one(ckks.Conjugate, [x], self.state(x))

    def block_transform(
        self, inputs: Sequence[V], matrix: BlockMatrix, scale: float | None = None, **_: Any
    ) -> list[V]:
        result = equations.linear_transform(self.config, self.state(inputs[0]), scale)
        return self.write(ckks.BlockTransform, [*inputs, matrix], [result] * matrix.outputs, scale=result.scale)

    def polynomial(self, x: V, coefficients: Values, *, scale: float | None = None, **_: Any) -> V:
        result = equations.fresh(self.config, self.state(x).depth + polynomials.levels(coefficients), scale)
        return self._one(ckks.Polynomial, [x], result, coefficients=coefficients, scale=result.scale)

    def _inside_an_operation(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError("The ckks dialect has no operation for this step alone.")

    with_state = sum_products = transform = raise_modulus = _automorphisms = _inside_an_operation


def type_of(state: State) -> Attribute:
    if state.components == 1:
        return PLAINTEXT.refine(depth=state.depth, scale=state.scale)
    return ENCRYPTED.refine(depth=state.depth, scale=state.scale, components=state.components)


class ProgramWriter(EmittingEvaluator[SSAValue]):
    """Writes with `builder`, and binds each distinct matrix and vector once."""

    builder: Builder

    def __init__(self, config: CkksConfig, compilation: Compilation) -> None:
        super().__init__(config)
        self._compilation = compilation
        self._symbols: dict[object, str] = {}

    def state(self, x: SSAValue) -> State:
        facts = state_of(x)
        return State(facts["depth"], facts["scale"], facts.get("components", 1))

    def write(
        self, kind: type[Op], operands: Sequence[Any], results: Sequence[State], **attributes: Any
    ) -> list[SSAValue]:
        builder = self._beside(operands[0]) if kind in (ckks.Relinearize, ckks.Rescale, ckks.DropTo) else self.builder
        values = [x if isinstance(x, SSAValue) else self._material(x) for x in operands]
        return list(builder.create(kind, values, list(map(type_of, results)), attributes).results)

    def _beside(self, value: SSAValue) -> Builder:
        """Builds in the value's own block, so that what is done to it there serves every user, and once for a loop."""
        if isinstance(value.owner, Block):
            return Builder(value.owner, location=self.builder.location)
        assert value.owner.parent is not None
        return Builder(value.owner.parent, location=value.owner.location)

    def _material(self, data: BlockMatrix | Slots | float) -> SSAValue:
        if isinstance(data, BlockMatrix):
            if data not in self._symbols:
                self._symbols[data] = self._compilation.bind("diagonals", data)
            return self.builder.material(self._symbols[data])
        # The one complex constant is i, which single precision holds exactly. Files have no wider complex type.
        array = np.asarray(data, np.complex64 if np.iscomplexobj(data) else None)
        if (digest := hashlib.sha256(array.tobytes()).digest()) not in self._symbols:
            self._symbols[digest] = self._compilation.bind("slots", torch.tensor(array))
        return self.builder.material(self._symbols[digest], MESSAGE)
