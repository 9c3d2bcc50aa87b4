"""The evaluator that emits `rns` and `ntt` operations: CKKS code that runs on it is thereby lowered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from xdsl.ir import SSAValue

from ringloom.ckks import Ciphertext, CkksConfig, EvaluationKeys, Plaintext, State
from ringloom.ckks.cache import Cache
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.keys.evaluation import KeyName, switching_for
from ringloom.ckks.values import Value
from ringloom.ir import Builder, PlaintextType
from ringloom.ir.ckks_state import COEFFICIENT, NTT
from ringloom.ir.dialects import ntt, rns
from ringloom.ir.dialects.rns import polynomial_type
from ringloom.ir.key_operands import emit_key
from ringloom.ir.operations import Op
from ringloom.pipeline import Compilation
from ringloom.rns import Automorphism, Residues, Ring, Runner
from ringloom.rns.tracing import Function


@dataclass(frozen=True)
class Handle:
    """A polynomial of the program."""

    value: SSAValue
    basis: range
    domain: str | None


class RecordingEvaluator:
    """Implements `RnsEvaluator`, with one operation for each call."""

    def __init__(self, ring: Ring, builder: Builder) -> None:
        self.ring, self.builder = ring, builder

    def emit(
        self,
        cls: type[Op],
        *operands: Handle,
        basis: range | None = None,
        domain: str | None = None,
        **attributes: object,
    ) -> Handle:
        basis, domain = basis or operands[0].basis, domain or next((x.domain for x in operands if x.domain), None)
        op = self.builder.create(cls, [x.value for x in operands], [polynomial_type(basis, domain)], attributes)
        return Handle(op.result, basis, domain)

    def add(self, a: Handle, b: Handle) -> Handle:
        return self.emit(rns.Add, a, b)

    def subtract(self, a: Handle, b: Handle) -> Handle:
        return self.emit(rns.Subtract, a, b)

    def negate(self, x: Handle) -> Handle:
        return self.emit(rns.Negate, x)

    def multiply(self, a: Handle, b: Handle) -> Handle:
        return self.emit(rns.Multiply, a, b)

    def multiply_integer(self, x: Handle, factor: int) -> Handle:
        return self.emit(rns.MultiplyInteger, x, factor=factor)

    def ntt(self, x: Handle) -> Handle:
        return self.emit(ntt.Forward, x, domain=NTT)

    def inverse_ntt(self, x: Handle) -> Handle:
        return self.emit(ntt.Inverse, x, domain=COEFFICIENT)

    def automorphism(self, x: Handle, by: Automorphism) -> Handle:
        return self.emit(rns.Automorphism, x, galois=by.galois)

    def restrict(self, x: Handle, basis: range) -> Handle:
        return x if basis == x.basis else self.emit(rns.Restrict, x, basis=basis)

    def extend(self, x: Handle, basis: range, *, exact: bool = False) -> Handle:
        return x if basis == x.basis else self.emit(rns.Extend, x, basis=basis, exact=exact or None)

    def lift(self, x: Handle, basis: range) -> Handle:
        return x if basis == x.basis else self.emit(rns.Lift, x, basis=basis)

    def divide(self, x: Handle, basis: range) -> Handle:
        return x if basis == x.basis else self.emit(rns.Divide, x, basis=basis)

    def keep(self, x: Handle) -> Handle:
        return self.emit(rns.Keep, x)


class SymbolicResidues(Residues):
    """Stands for residues that the program will compute."""

    parts: tuple[Handle, ...]

    def __init__(self, parts: Sequence[Handle]) -> None:
        self.__dict__.update(parts=tuple(parts), basis=parts[0].basis)


@dataclass(frozen=True, eq=False, repr=False)
class _Integer(Residues):
    value: int


class _RecordingRunner(Runner):
    """Records what involves a symbolic value. The rest, which is encoding, runs now and becomes a material."""

    inlines = False

    def __init__(self, config: CkksConfig, compilation: Compilation, builder: Builder) -> None:
        super().__init__(config.ring)
        self.recorder = RecordingEvaluator(config.ring, builder)
        self._config, self._compilation = config, compilation
        self._bound: dict[Residues, tuple[Handle, ...]] = {}

    def constant(self, integer: int, basis: range) -> Residues:
        return _Integer(super().constant(integer, basis).data, basis, integer)

    def compact(self, x: Residues, mirrored: bool = False) -> Residues:
        """A material is a plaintext, which has whole limbs."""
        return Residues(torch.cat([x.data, x.data.flip(-1)], -1), x.basis) if mirrored else x

    def unpack(self, value: SSAValue, count: int, basis: range, domain: str = NTT) -> tuple[Handle, ...]:
        parts = self.recorder.builder.create(rns.Unpack, [value], [polynomial_type(basis, domain)] * count).results
        return tuple(Handle(part, basis, domain) for part in parts)

    def run(self, function: Function, *arguments: object) -> Any:
        if not _is_symbolic(arguments):
            return super().run(function, *arguments)
        result: Any = function(self.recorder, *map(self._stand_in, arguments))
        return [SymbolicResidues(parts) for parts in result] if isinstance(result, list) else SymbolicResidues(result)

    def _stand_in(self, argument: Any) -> Any:
        if isinstance(argument, SymbolicResidues):
            return argument.parts
        if isinstance(argument, _Integer):
            return (self.recorder.emit(rns.Constant, basis=argument.basis, value=argument.value),)
        if isinstance(argument, Residues):
            if len(rows := argument.data.split(1, -3)) > 1:
                return tuple(self._stand_in(Residues(row, argument.basis))[0] for row in rows)
            if argument not in self._bound:
                # Its depth and scale have been accounted for: from here on it is only a polynomial.
                symbol = self._compilation.bind("encoded", Plaintext(self._config, State(0, 1.0, 1), argument))
                reference = self.recorder.builder.material(symbol, PlaintextType.of(), kind="encoded")
                self._bound[argument] = self.unpack(reference, 1, argument.basis)
            return self._bound[argument]
        return type(argument)(map(self._stand_in, argument)) if type(argument) in (list, tuple) else argument


def _is_symbolic(argument: Any) -> bool:
    return (
        any(map(_is_symbolic, argument)) if type(argument) in (list, tuple) else isinstance(argument, SymbolicResidues)
    )


class LoweringEvaluator(KernelEvaluator):
    """The engine's own evaluator, on a runner that records. `operand_keys` has the keys that are operands already."""

    runner: _RecordingRunner

    def __init__(
        self,
        config: CkksConfig,
        keys: EvaluationKeys | None,
        compilation: Compilation,
        builder: Builder,
        operand_keys: dict[KeyName, SSAValue],
    ) -> None:
        super().__init__(config, keys, _RecordingRunner(config, compilation, builder), Cache())
        self._builder, self._references = builder, operand_keys

    def key(self, name: KeyName, depth: int) -> tuple[Residues, Residues]:
        if name not in self._references:
            self._references[name] = emit_key(self._builder, name).result
        switching = switching_for(self.config, name, depth)
        digits = len(switching.digits)
        parts = self.runner.unpack(self._references[name], 2 * digits, switching.basis)
        return SymbolicResidues(parts[:digits]), SymbolicResidues(parts[digits:])

    def conceal(self, x: Ciphertext) -> Ciphertext:
        """Only data can tell whether that is needed, so it is done when a region runs."""
        return x

    def unpack(self, value: SSAValue, state: State) -> Value:
        """A ciphertext or a plaintext of the program, as this evaluator takes it."""
        basis, domain = self.config.basis(state.depth), NTT if state.ntt else COEFFICIENT
        residues = SymbolicResidues(self.runner.unpack(value, state.components, basis, domain))
        return (
            Plaintext(self.config, state, residues)
            if state.components == 1
            else Ciphertext(self.config, state, residues, b"")
        )
