"""The stand-ins for an engine and its values during a capture.

Ciphertexts and plaintexts have states and no data. Each call derives a state, and emits one `ckks` operation.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from xdsl.ir import SSAValue

from ringloom.ckks import Ciphertext, CkksConfig, CkksEngine, Plaintext, State
from ringloom.ckks import state as equations
from ringloom.ckks.algorithms.diagonals import as_shift, matrix_for_keys
from ringloom.ckks.encoding import Values, as_numbers, as_slots
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ckks.operands import as_shifts, check_clear_operand, common_batch
from ringloom.ckks.values import check_value
from ringloom.ir.dialects import ckks
from ringloom.ir.operations import Op
from ringloom.ir.types import MATERIAL, MESSAGE
from ringloom.support.errors import CaptureError, InputError
from ringloom.support.torch_private import without_function_modes

if TYPE_CHECKING:
    from ringloom.compile.frontends.eager.capture import EagerCapture


class Symbolic:
    """`value` is the program's value that it stands for."""

    value: SSAValue
    state: State

    def __init__(self, value: SSAValue, config: CkksConfig, state: State, batch: tuple[int, ...]) -> None:
        self.__dict__.update(value=value, config=config, state=state, batch=batch, key_id=b"")

    @property
    def batch_shape(self) -> tuple[int, ...]:
        batch: tuple[int, ...] = self.__dict__["batch"]
        return batch

    @property
    def residues(self) -> NoReturn:
        raise CaptureError(
            "The data of an encrypted value is known only when the program runs, so Python cannot read it or branch on "
            "it. Give it only to an engine that the function reaches through its arguments, globals or closure."
        )

    def _branch(self, *others: object) -> NoReturn:
        raise CaptureError("Python cannot branch on encrypted data. Compute both sides, and combine them with a mask.")

    def _arithmetic(self, *others: object) -> NoReturn:
        raise CaptureError("A ciphertext has no operators. Call the engine, or declare `inputs` for tensor arithmetic.")

    __bool__ = __float__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = _branch
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _arithmetic

    def __eq__(self, other: object) -> bool:
        return self._branch() if isinstance(other, int | float | complex) else self is other

    def __hash__(self) -> int:
        return id(self)


class SymbolicCiphertext(Symbolic, Ciphertext):
    pass


class SymbolicPlaintext(Symbolic, Plaintext):
    pass


class Refused:
    """Stands for an object that a program cannot use. The function may refer to it, as long as it leaves it alone."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise CaptureError(self._reason)

    __getattr__ = __call__ = __iter__ = __next__ = _refuse


class EngineAdapter:
    """Has the methods of `CkksEngine`. An evaluator on states gives each result's state, or the engine's error."""

    rotations_for = staticmethod(CkksEngine.rotations_for)

    def __init__(self, engine: CkksEngine, capture: "EagerCapture") -> None:
        self.config, self.keys, self.device = engine.config, engine.keys, engine.device
        self._engine = engine
        self._capture = capture
        self._states = CostCounter(engine.config)

    def __getattr__(self, name: str) -> Any:
        raise CaptureError(f"engine.{name} cannot be captured.")

    def _operand(self, x: object, kind: type = Ciphertext) -> Symbolic:
        if not isinstance(x, kind) or not isinstance(x, Ciphertext | Plaintext):
            raise InputError(f"Expected a {kind.__name__}, not {type(x).__name__.removeprefix('Symbolic')}.")
        if not isinstance(x, Symbolic):
            check_value(x, self.config)
        return self._capture.symbolic(x, self.config)

    def _emit(
        self,
        cls: type[Op],
        operands: Sequence[Symbolic],
        states: Sequence[State],
        others: Sequence[SSAValue] = (),
        **attributes: object,
    ) -> list[Any]:
        batch = common_batch(*(x.batch_shape for x in operands))
        return self._capture.emit(cls, [*(x.value for x in operands), *others], states, batch, attributes)

    def _apply(self, cls: type[Op], *ciphertexts: object, keys: Iterable[KeyName] = (), **options: Any) -> Any:
        """An operation that has the name and the options of an evaluator's method."""
        self._capture.tensors.read(options)
        operands = [*map(self._operand, ciphertexts)]
        state = getattr(self._states, cls.name.rpartition(".")[2])(*(x.state for x in operands), **options)
        return self._emit(cls, operands, [state], [self._capture.key(self.keys, name) for name in keys], **options)[0]

    def encode(self, values: Values, *, depth: int = 0, scale: float | None = None, repeat: bool = False) -> Any:
        state = equations.fresh(self.config, depth, scale, components=1)
        if isinstance(values, torch.Tensor):
            as_slots(self.config, np.broadcast_to(0.0, values.shape[-1:]), repeat=repeat)
            message, batch = self._capture.tensors.value_of(values), tuple(values.shape[:-1])
        else:
            self._capture.tensors.read(values)
            as_slots(self.config, numbers := as_numbers(values), repeat=repeat)
            batch = numbers.shape[:-1]
            if numbers.ndim:
                message = self._capture.material("values", torch.tensor(numbers), MESSAGE)
            else:
                message = self._capture.here().constant(numbers.item())
        attributes = {"depth": depth, "scale": state.scale, "repeat": repeat or None}
        return self._capture.emit(ckks.Encode, [message], [state], batch, attributes)[0]

    def _with_plaintext(self, cls: type[Op], x: Symbolic, plaintext: Any, wanted: State, equation: Any) -> Any:
        if not isinstance(plaintext, Plaintext):
            plaintext = self.encode(plaintext, depth=wanted.depth, scale=wanted.scale)
        plaintext = self._operand(plaintext, Plaintext)
        return self._emit(cls, [x, plaintext], [equation(x.state, plaintext.state)])[0]

    def add_plaintext(self, x: Ciphertext, plaintext: Plaintext | Values) -> Any:
        operand = self._operand(x)
        check_clear_operand(plaintext, None)
        wanted = equations.plaintext_for_sum(operand.state)
        return self._with_plaintext(ckks.AddPlaintext, operand, plaintext, wanted, self._states.add)

    def multiply_plaintext(self, x: Ciphertext, plaintext: Plaintext | Values, *, scale: float | None = None) -> Any:
        operand = self._operand(x)
        check_clear_operand(plaintext, scale)
        wanted = equations.plaintext_for_product(self.config, operand.state, scale)
        return self._with_plaintext(ckks.MultiplyPlaintext, operand, plaintext, wanted, self._states.multiply)

    def add(self, a: Ciphertext, b: Ciphertext) -> Any:
        return self._apply(ckks.Add, a, b)

    def subtract(self, a: Ciphertext, b: Ciphertext) -> Any:
        return self._apply(ckks.Subtract, a, b)

    def multiply(self, a: Ciphertext, b: Ciphertext) -> Any:
        return self._apply(ckks.Multiply, a, b)

    def negate(self, x: Ciphertext) -> Any:
        return self._apply(ckks.Negate, x)

    def to_ntt(self, x: Ciphertext) -> Any:
        return self._apply(ckks.ToNtt, x)

    def from_ntt(self, x: Ciphertext) -> Any:
        return self._apply(ckks.FromNtt, x)

    def conjugate(self, x: Ciphertext) -> Any:
        return self._apply(ckks.Conjugate, x, keys=["conjugation"])

    def relinearize(self, x: Ciphertext) -> Any:
        return self._apply(ckks.Relinearize, x, keys=["relinearization"] * (self._operand(x).state.components > 2))

    def rescale(self, x: Ciphertext) -> Any:
        operand = self._operand(x)
        return self._emit(ckks.Rescale, [operand], [self._states.rescale(operand.state)], condition="always")[0]

    def drop_to(self, x: Ciphertext, depth: int, scale: float | None = None) -> Any:
        return self._apply(ckks.DropTo, x, depth=depth, scale=_float(scale))

    def rotate(self, x: Ciphertext, shift: int) -> Any:
        self._capture.tensors.read(shift)
        shift = as_shift(shift)
        return self._apply(ckks.Rotate, x, keys=filter(None, [shift % self.config.slots]), shift=shift)

    def rotate_many(self, x: Ciphertext, shifts: Iterable[int]) -> list[Any]:
        self._capture.tensors.read(shifts)
        operand, shifts = self._operand(x), as_shifts(shifts)
        names = filter(None, dict.fromkeys(shift % self.config.slots for shift in shifts))
        states = self._states.rotate_many(operand.state, shifts)
        keys = [self._capture.key(self.keys, n) for n in names]
        return self._emit(ckks.RotateMany, [operand], states, keys, shifts=shifts) if shifts else []

    def linear_transform(self, x: Ciphertext, diagonals: Mapping[int, Values], *, scale: float | None = None) -> Any:
        operand, keys = self._operand(x), self.keys and self._engine.evaluator
        self._capture.tensors.read(diagonals)
        matrix = matrix_for_keys(self.config, diagonals, lambda shift: not keys or keys.has_key(shift, x.depth))
        states = self._states.block_transform([operand.state], matrix, scale)
        material = self._capture.material("matrix", matrix, MATERIAL)
        return self._emit(ckks.BlockTransform, [operand], states, [material], scale=_float(scale))[0]

    def polynomial(
        self,
        x: Ciphertext,
        coefficients: Values,
        *,
        basis: str = "chebyshev",
        interval: Sequence[float] = (-1, 1),
        scale: float | None = None,
    ) -> Any:
        self._capture.tensors.read((coefficients, interval))
        if (numbers := as_numbers(coefficients, "The coefficients")).dtype.kind == "c":
            raise CaptureError("Complex coefficients cannot be captured. Evaluate the two parts apart.")
        options = {"basis": basis, "interval": as_numbers(interval).tolist(), "scale": _float(scale)}
        return self._apply(ckks.Polynomial, x, coefficients=numbers.tolist(), **options)

    def bootstrap(self, x: Ciphertext, bound: float = 1.0, *, scale: float | None = None, **options: object) -> Any:
        inspect.signature(self._engine.bootstrap).bind(x, **options)
        options["ratio"] = _float(options.get("ratio"))
        return self._apply(ckks.Bootstrap, x, keys=(), bound=_float(bound), scale=_float(scale), **options)


def _float(number: Any) -> Any:
    return float(number) if isinstance(number, Integral) else number


class QuietEngine:
    """An adapter whose own work on tensors is not recorded. `on_use` tells when the function really turns to it."""

    def __init__(self, adapter: EngineAdapter, on_use: Callable[[], None]) -> None:
        self._adapter, self._on_use = adapter, on_use

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._adapter, name)

        def call(*arguments: object, **keywords: object) -> Any:
            self._on_use()
            with without_function_modes():
                return member(*arguments, **keywords)

        return call if callable(member) else member
