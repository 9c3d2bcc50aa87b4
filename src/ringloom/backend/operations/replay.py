"""Replays `rns` and `ntt` operations on an evaluator, so that a `Runner` makes one plan of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from ringloom.ir.attributes import get_attribute
from ringloom.ir.dialects import ntt, rns
from ringloom.ir.dialects.rns import PolynomialType, basis_of
from ringloom.ir.types import MaterialType
from ringloom.rns import RnsEvaluator

# The operations whose evaluator method takes just their operands, and those for which the result's basis follows.
PLAIN = {
    rns.Add: "add",
    rns.Subtract: "subtract",
    rns.Negate: "negate",
    rns.Multiply: "multiply",
    rns.Keep: "keep",
    ntt.Forward: "ntt",
    ntt.Inverse: "inverse_ntt",
}
REBASING = {rns.Restrict: "restrict", rns.Lift: "lift", rns.Divide: "divide"}


def _unpack(evaluator: RnsEvaluator[Any], x: Any, index: int, basis: range) -> Any:
    return evaluator.restrict(x[index], basis)


def _unpack_key(evaluator: RnsEvaluator[Any], key: Any, half: int, digit: int, basis: range) -> Any:
    return evaluator.restrict(key[half][digit], basis)


def _extend(evaluator: RnsEvaluator[Any], x: Any, basis: range, exact: bool) -> Any:
    return evaluator.extend(x, basis, exact=exact)


def _pack(evaluator: RnsEvaluator[Any], *parts: Any) -> tuple[Any, ...]:
    return parts


class _Instruction(NamedTuple):
    """The next value is `action`, a method or a function of the evaluator, on earlier values and `options`."""

    action: str | Callable[..., Any]
    operands: tuple[int, ...]
    options: tuple[object, ...] = ()


@dataclass(frozen=True)
class Replay:
    """A function for `Runner.run`. Regions that differ only in their shifts and constants are equal, and share a plan.

    Its arguments are the region's, then an `Automorphism` for each of `galois`, then each of `constants`.
    """

    instructions: frozenset[tuple[_Instruction, ...]]  # just one tuple: a set remembers its hash
    results: tuple[tuple[int, bool], ...]
    galois: tuple[int, ...] = field(compare=False)
    constants: tuple[tuple[int, range], ...] = field(compare=False)

    @classmethod
    def of(cls, inputs: Sequence[SSAValue], ops: Sequence[Operation], outputs: Sequence[SSAValue]) -> "Replay":
        galois = dict.fromkeys(get_attribute(op, "galois") for op in ops if isinstance(op, rns.Automorphism))
        constants = dict.fromkeys((op.get("value"), basis_of(op.result)) for op in ops if isinstance(op, rns.Constant))
        place: dict[object, int] = {item: index for index, item in enumerate((*inputs, *galois, *constants))}
        first = len(inputs) + len(galois) + len(constants)
        instructions: list[_Instruction] = []

        def emit(
            result: SSAValue, action: str | Callable[..., Any], operands: Sequence[object], *options: object
        ) -> None:
            instructions.append(_Instruction(action, tuple(place[x] for x in operands), options))
            place[result] = first + len(instructions) - 1

        for value in dict.fromkeys(inputs):
            if isinstance(value.type, PolynomialType):
                emit(value, _unpack, [value], 0, basis_of(value))
        for op in ops:
            result, kind, operands = op.results[0], type(op), op.operands[:]
            if kind in PLAIN:
                emit(result, PLAIN[kind], operands)
            elif kind in REBASING:
                emit(result, REBASING[kind], operands, basis_of(result))
            elif kind is rns.Extend:
                emit(result, _extend, operands, basis_of(result), get_attribute(op, "exact", False))
            elif kind is rns.MultiplyInteger:
                emit(result, "multiply_integer", operands, get_attribute(op, "factor"))
            elif kind is rns.Automorphism:
                emit(result, "automorphism", [*operands, get_attribute(op, "galois")])
            elif kind is rns.Constant:
                emit(result, _unpack, [(get_attribute(op, "value"), basis_of(result))], 0, basis_of(result))
            elif kind is rns.Pack:
                emit(result, _pack, operands)
            elif isinstance(operands[0].type, MaterialType):
                for index, part in enumerate(op.results):
                    emit(part, _unpack_key, operands, *divmod(index, len(op.results) // 2), basis_of(part))
            else:
                for index, part in enumerate(op.results):
                    emit(part, _unpack, operands, index, basis_of(part))
        results = tuple((place[x], isinstance(x.type, PolynomialType)) for x in outputs)
        return cls(frozenset([tuple(instructions)]), results, tuple(galois), tuple(constants))

    def __call__(self, evaluator: RnsEvaluator[Any], *arguments: Any) -> list[tuple[Any, ...]]:
        values = list(arguments)
        for action, operands, options in next(iter(self.instructions)):
            given = (*(values[index] for index in operands), *options)
            values.append(getattr(evaluator, action)(*given) if isinstance(action, str) else action(evaluator, *given))
        return [(values[index],) if single else values[index] for index, single in self.results]
