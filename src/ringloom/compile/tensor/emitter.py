"""Writes tensor-level operations in the notation of tensors. Arithmetic on constants happens on the spot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from ringloom.ckks.digits import Digits
from ringloom.compile.tensor.formula import Formula
from ringloom.compile.tensor.maps import constructors as maps
from ringloom.compile.tensor.maps.blocks import Block, Identity
from ringloom.compile.tensor.maps.linear_map import LinearMap, Shape
from ringloom.compile.tensor.values import ROUGHNESS, WITHIN, shape_of
from ringloom.ir import Builder, EncryptedType, MessageType, get_attribute, set_attribute
from ringloom.ir.dialects import core, semantic
from ringloom.ir.dialects.tensor import ContractOp, FunctionOp, LinearOp, OneHotOp, PolynomialOp, SoftmaxOp
from ringloom.ir.operations import Op
from ringloom.ir.types import is_encrypted

Materials = dict[str, Any]

_ARITHMETIC = {semantic.Add: "add", semantic.Subtract: "sub", semantic.Multiply: "mul"}


def tensor_type(shape: Sequence[int], encrypted: bool) -> Attribute:
    return EncryptedType.of(shape=tuple(shape)) if encrypted else MessageType.of(role="message", shape=tuple(shape))


def constant_of(value: SSAValue, materials: Materials) -> Any:
    """The tensor or matrix behind a value, if it is known when the circuit is built."""
    return materials[get_attribute(value.owner, "symbol")] if isinstance(value.owner, core.MaterialRef) else None


def material_of(op: Operation, materials: Materials) -> Any:
    """The map of a linear operation, or the coefficients of a polynomial."""
    return materials[get_attribute(op, "material")]


def formula_of(op: Operation) -> Formula:
    return Formula.parse(get_attribute(op, "formula"))


@dataclass
class Emitter:
    """Inserts tensor-level operations where `builder` points, and binds their data in `materials`."""

    materials: Materials
    builder: Builder
    dtypes: dict[SSAValue, torch.dtype] = field(default_factory=dict)
    """The dtypes of the public values for which they are known."""
    binary: set[SSAValue] = field(default_factory=set)
    """Values that are known to hold only zeros and ones."""
    flags: dict[SSAValue, bool] = field(default_factory=dict)
    """The inputs that seem to hold only zeros and ones, each with whether the program has come to rely on that."""
    filled: dict[SSAValue, tuple[Any, Any, Any]] = field(default_factory=dict)
    """For a value that a mask has filled with a very low number: what it was, 1 where it still is, and that number."""
    infinite: set[SSAValue] = field(default_factory=set)
    """The results of public calls in which the largest number stands for infinity."""
    empty_rows: dict[Operation, Any] = field(default_factory=dict)
    """For a softmax whose mask depends on the inputs, what it has to make of a row that keeps nothing."""
    stacked: list[Operation] | None = field(default_factory=list)
    """The functions that each stand for one on every piece of a stack, or None if there may be no such."""
    comparisons: dict[SSAValue, Any] = field(default_factory=dict)
    """The results of comparisons among inputs and constants, which digits may yet make exact."""
    choices: dict[SSAValue, Any] = field(default_factory=dict)
    """Indices, each with the marks from which a client can read it."""
    means: dict[SSAValue, SSAValue] = field(default_factory=dict)
    """Means with encrypted weights, each with the tensor whose elements it averages."""

    @classmethod
    def before(cls, op: Operation, materials: Materials) -> "Emitter":
        return cls(materials, Builder.before(op))

    def bind(self, stem: str, material: object) -> str:
        number = len(self.materials)
        while f"{stem}.{number}" in self.materials:
            number += 1
        self.materials[f"{stem}.{number}"] = material
        return f"{stem}.{number}"

    def wrap(self, value: SSAValue) -> "Traced | Tensor":
        constant = constant_of(value, self.materials)
        return Traced(self, value) if constant is None else constant

    def unwrap(self, operand: "Traced | Tensor") -> SSAValue:
        if isinstance(operand, Traced):
            return operand.value
        operand = operand.double() if operand.is_floating_point() else operand
        return self.builder.material(self.bind("constant", operand.contiguous()), tensor_type(operand.shape, False))

    def call(self, target: str, shape: Sequence[int], *args: object, **kwargs: object) -> "Traced":
        """A Torch call on public values, left to run time. Constants keep their dtypes."""

        def unwrap(item: object) -> object:
            if isinstance(item, Tensor) and item.is_floating_point() and item.dtype != torch.float64:
                item = Traced(self, self.unwrap(item)).to(item.dtype)
            if isinstance(item, tuple | list):
                return [unwrap(each) for each in item]
            return self.unwrap(item) if isinstance(item, Traced | Tensor) else item

        arguments = [unwrap(item) for item in args]
        keywords = {name: unwrap(item) for name, item in kwargs.items()}
        return Traced(self, self.builder.call(target, arguments, keywords, type=tensor_type(shape, False)))

    def arithmetic(self, kind: type[Op], x: "Operand", y: "Operand") -> "Traced":
        a, b = (item if isinstance(item, Traced) else torch.as_tensor(item, dtype=torch.float64) for item in (x, y))
        shape = tuple(torch.broadcast_shapes(a.shape, b.shape))
        if not (is_secret(a) or is_secret(b)):
            if kind is semantic.Multiply and isinstance(a, Traced) and isinstance(y, int | float) and y == 1:
                return a.double()
            return self.call(f"torch.{_ARITHMETIC[kind]}", shape, a, b)
        if not is_secret(a):
            a, b = (-b, a) if kind is semantic.Subtract else (b, a)
            kind = semantic.Add if kind is semantic.Subtract else kind
        assert isinstance(a, Traced)
        a = a.expand(shape)
        if isinstance(b, Tensor):
            b = maps.compact(-b if kind is semantic.Subtract else b)
            kind = semantic.Add if kind is semantic.Subtract else kind
            neutral = 1 if kind is semantic.Multiply else 0
            if bool((b == neutral).all()):
                return a
        else:
            b = b.expand(shape) if b.encrypted else b.double()
        return Traced(self, self.builder.emit(kind, a.value, self.unwrap(b), type=a.value.type))


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor known only at run time. Public ones support arithmetic and rearrangement; the rest needs encryption."""

    emitter: Emitter
    value: SSAValue

    @property
    def shape(self) -> Shape:
        return shape_of(self.value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def encrypted(self) -> bool:
        return is_encrypted(self.value)

    def __add__(self, other: "Operand") -> "Traced":
        return self.emitter.arithmetic(semantic.Add, self, other)

    def __sub__(self, other: "Operand") -> "Traced":
        return self.emitter.arithmetic(semantic.Subtract, self, other)

    def __rsub__(self, other: "Operand") -> "Traced":
        return self.emitter.arithmetic(semantic.Subtract, other, self)

    def __mul__(self, other: "Operand") -> "Traced":
        return self.emitter.arithmetic(semantic.Multiply, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Traced":
        return self * -1.0

    def __truediv__(self, other: "Operand") -> "Traced":
        return self * (other**-1 if isinstance(other, Traced) else 1 / torch.as_tensor(other, dtype=torch.float64))

    def __rtruediv__(self, other: "Operand") -> "Traced":
        return self**-1 * other

    def __pow__(self, exponent: float) -> "Traced":
        if not self.encrypted:
            return self.emitter.call("torch.pow", self.shape, self.double(), exponent)
        if isinstance(source := self.value.owner, FunctionOp):
            (name, _, inner), *later = formula_of(source).steps
            # A root's operand is not negative, so the exponents multiply.
            if name == "power" and inner % 1 and not later:
                return Traced(self.emitter, source.operands[0]) ** (inner * exponent)
        if exponent < 0 or exponent % 1:
            return self.apply("power", exponent)
        if exponent == 0:
            return self * 0.0 + 1.0
        # The product of the squarings, lowest first, has the least depth.
        square, product, bits = self, None, int(exponent)
        while True:
            if bits & 1:
                product = square if product is None else product * square
            if not (bits := bits >> 1):
                assert product is not None
                return product
            square = square * square

    def double(self) -> "Traced":
        return self.to(torch.float64)

    def to(self, dtype: torch.dtype) -> "Traced":
        """A public value in another dtype. An encrypted one has none, and stays as it is."""
        if self.encrypted or self.emitter.dtypes.get(self.value) == dtype:
            return self
        converted = self.emitter.call("aten._to_copy.default", self.shape, self, dtype=dtype)
        self.emitter.dtypes[converted.value] = dtype
        return converted

    def apply(self, function: Formula | str, parameter: float = 0.0, **demands: float) -> "Traced":
        """A formula, or a primitive with its parameter, element by element. `demands` are attributes for its fit."""
        source = self.value.owner
        if isinstance(source, LinearOp) and (linear := material_of(source, self.emitter.materials)).is_broadcast:
            narrow = Traced(self.emitter, source.operands[0])
            result = narrow**parameter if function == "power" else narrow.apply(function, parameter, **demands)
            return result.linear(linear)
        formula = function if isinstance(function, Formula) else Formula.of(function, parameter)
        return self._emit(FunctionOp, self.shape, formula=formula.to_text(), **demands)

    def polynomial(self, coefficients: Tensor, **attributes: float | None) -> "Traced":
        symbol = self.emitter.bind("coefficients", coefficients)
        return self._emit(PolynomialOp, self.shape, material=symbol, **attributes)

    def linear(self, linear: LinearMap) -> "Traced":
        assert linear.input_shape == self.shape
        if linear.output_shape == self.shape and all(
            isinstance(factor.block, Identity) and factor.inputs == factor.outputs for factor in linear.factors
        ):
            return self * linear.gain
        return self._emit(LinearOp, linear.output_shape, material=self.emitter.bind("map", linear))

    def contract(self, other: "Traced", equation: str, shape: Shape, sheared: str | None = None) -> "Traced":
        """`einsum` with another encrypted tensor. The equation leaves out the axes of length 1."""
        return self._emit(ContractOp, shape, other.value, equation=equation, sheared=sheared)

    def one_hot(self, radix: int, low: int = 0) -> "Traced":
        return self._emit(OneHotOp, (*self.shape, radix), radix=radix, low=low or None)

    def in_digits(self, digits: Digits) -> "Traced":
        attributes = {"radix": digits.radix, "bits": digits.bits, "units": digits.units or None}
        return self._emit(OneHotOp, (*self.shape, digits.size), **attributes)

    def softmax(self, axis: int, mask: "Traced | Tensor") -> tuple["Traced", "Traced"]:
        """The softmax over the elements where `mask`, which broadcasts, is 1, and the logarithm of its denominator."""
        types = [self.value.type, tensor_type([1 if a == axis else size for a, size in enumerate(self.shape)], True)]
        operands = [self.value, self.emitter.unwrap(mask.double())]
        shares, logarithm = self.emitter.builder.create(SoftmaxOp, operands, types, {"axis": axis}).results
        return Traced(self.emitter, shares), Traced(self.emitter, logarithm)

    def _emit(self, kind: type[Op], shape: Shape, *others: SSAValue, **attributes: Any) -> "Traced":
        assert self.encrypted
        value = self.emitter.builder.emit(kind, self.value, *others, type=tensor_type(shape, True), **attributes)
        return Traced(self.emitter, value)

    def reshape(self, shape: Sequence[int]) -> "Traced":
        if self.encrypted:
            return self.linear(maps.reshape_map(self.shape, tuple(shape)))
        return self.emitter.call("torch.reshape", shape, self, shape)

    def permute(self, order: Sequence[int]) -> "Traced":
        if self.encrypted:
            return self.linear(maps.permute_map(self.shape, order))
        return self.emitter.call("torch.permute", [self.shape[axis] for axis in order], self, order)

    def expand(self, shape: Sequence[int]) -> "Traced":
        if tuple(shape) == self.shape:
            return self
        if self.encrypted:
            return self.linear(maps.broadcast_map(self.shape, tuple(shape)))
        return self.emitter.call("aten.expand.default", shape, self, shape)

    def gather(self, source: Tensor) -> "Traced":
        """The elements at the row-major positions `source`, and zero where that is −1."""
        if self.encrypted:
            return self.linear(maps.gather_map(self.shape, source))
        flat = self.reshape([math.prod(self.shape)])
        return self.emitter.call("aten.index.Tensor", source.shape, flat, [source.clamp_min(0)]) * (source >= 0)

    def along(self, blocks: dict[int, Block]) -> "Traced":
        return self.linear(maps.axis_map(self.shape, blocks))

    def sum(self, axes: Sequence[int], keepdim: bool = False) -> "Traced":
        axes = [axis % self.ndim for axis in axes] if self.ndim else []
        if not axes:
            return self
        linear = maps.sum_map(self.shape, axes, keepdim)
        if not self.encrypted:
            return self.emitter.call("torch.sum", linear.output_shape, self, axes, keepdim)
        return self.linear(linear)

    def mean(self, axes: Sequence[int], keepdim: bool = False) -> "Traced":
        return self.sum(axes, keepdim) / math.prod(self.shape[axis] for axis in axes)

    def within(self, low: float, high: float) -> "Traced":
        """Records bounds that hold for every input."""
        if isinstance(self.value, OpResult):
            set_attribute(self.value.op, WITHIN, (float(low), float(high)))
        return self

    def roughly(self, share: float) -> "Traced":
        """Records that the fits before it may move this positive value by that share, as later steps undo it."""
        assert isinstance(self.value, OpResult)
        set_attribute(self.value.op, ROUGHNESS, share)
        return self


Operand = Traced | Tensor | float


def is_secret(operand: object) -> bool:
    return isinstance(operand, Traced) and operand.encrypted
