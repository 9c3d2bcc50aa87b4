"""Declares operations: one call gives the IRDL class and its `OperationSpec`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, traits_def, var_operand_def, var_region_def, var_result_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import OpTrait

from ringloom.ir.attributes import PlainData, get_attribute, print_value
from ringloom.ir.types import State
from ringloom.support.errors import InputError

if TYPE_CHECKING:
    from ringloom.ckks import CkksConfig


class Effect(Flag):
    """What an operation does besides giving its results. Only one with no effect may move, merge or vanish freely."""

    NONE = 0
    ALLOCATE = auto()
    """It returns storage with an identity of its own: removable when unused, but never merged or moved."""
    WRITE = auto()
    RANDOM = auto()
    TRANSFER = auto()
    COMMUNICATION = auto()
    UNKNOWN = auto()


StateEquation = Callable[[Operation, Sequence[State], "CkksConfig | None"], Sequence[Mapping[str, PlainData]]]
"""Gives the facts of each result that follow from the operands' facts and, where there is one, the configuration."""


@dataclass(frozen=True)
class OperationSpec:
    """The executable schema of an operation. Readiness enforces it; parsing does not.

    An entry of `operands` or `results` is a kind of type ("encrypted", "message", "material", ...), several
    joined by `|`, or "any". One entry may end in `?` (optional), `*` (any number) or `+` (at least one).
    A key of `attributes` that ends in `?` is optional; its value is a Python type, or a tuple of the allowed values.
    """

    name: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    equation: str
    attributes: Mapping[str, type | tuple[PlainData, ...]] = field(default_factory=dict)
    effects: Effect = Effect.NONE
    commutative: bool = False
    aliases: bool = False
    """Whether a result may share the storage of an operand."""
    state: StateEquation | None = None
    check: Callable[[Operation], Iterator[str]] | None = None
    """Yields the problems that the other fields cannot express. It runs only once those hold."""
    evaluate: Callable[..., Any] | None = None
    """`evaluate(op, *tensors)` gives the result in the clear. Each tensor has a leading axis of samples."""
    lower: Callable[..., Any] | None = None
    """`lower(op, recipe, *operands)` takes the ciphertexts of each packed operand, and gives those of the result.

    The planner takes the operation's levels, time, noise and keys from the steps that this asks of `recipe`.
    """
    cost: Callable[[Operation, "CkksConfig", int], float] | None = None
    """The seconds that the planner assumes for operands at a depth, in place of those of the steps."""
    elementwise: bool = False
    """Whether each element of the result depends on the same element of the operands alone."""

    @property
    def signature(self) -> str:
        """The operands and results as `define_operation` takes them: "encrypted, message -> encrypted"."""
        return f"{', '.join(self.operands)} -> {', '.join(self.results)}".strip()

    def problems(self, op: Operation) -> list[str]:
        """Every way in which an operation departs from this schema."""
        found = [
            *_value_problems("operand", self.operands, _kinds(op.operands)),
            *_value_problems("result", self.results, _kinds(op.results)),
            *_attribute_problems(self.attributes, op),
        ]
        if op.regions and self.name.startswith(("ringloom.", "torch.")) and self.name != "ringloom.fusion.region":
            found.append("takes no region")
        return list(self.check(op)) if self.check and not found else found


def _kinds(values: Iterable[SSAValue]) -> tuple[str, ...]:
    """The last word of each open type's name, and the whole text of any other type."""
    return tuple([getattr(value.type, "short_name", None) or str(value.type) for value in values])


@lru_cache(maxsize=4096)
def _value_problems(noun: str, patterns: tuple[str, ...], values: tuple[str, ...]) -> tuple[str, ...]:
    repeat = next((pattern[-1] for pattern in patterns if pattern[-1] in "?*+"), "")
    extra = len(values) - len(patterns) + bool(repeat)
    if not {"": extra == 0, "?": extra in (0, 1), "*": extra >= 0, "+": extra >= 1}[repeat]:
        return (f"takes the {noun}s ({', '.join(patterns)}), but has {len(values)}",)
    expanded = [each for p in patterns for each in ([p[:-1]] * extra if p[-1] in "?*+" else [p])]
    return tuple(
        f"{noun} {position} must be {pattern.replace('|', ' or ')}, but is {kind}"
        for position, (pattern, kind) in enumerate(zip(expanded, values, strict=True))
        if pattern != "any" and kind not in pattern.split("|")
    )


def _attribute_problems(schema: Mapping[str, type | tuple[PlainData, ...]], op: Operation) -> Iterator[str]:
    for key, allowed in schema.items():
        name = key.removesuffix("?")
        value = get_attribute(op, name)
        if value is None:
            if name == key:
                yield f"needs the attribute {name}"
        elif isinstance(allowed, tuple):
            if value not in allowed:
                yield f"{name} must be one of {', '.join(map(repr, allowed))}, but is {value!r}"
        elif not isinstance(value, allowed) or (allowed is int and isinstance(value, bool)):
            yield f"{name} must be of type {allowed.__name__}, but is {value!r}"


class Op(IRDLOperation):
    """The base of ringloom's operations, written `%r = NAME(%a, %b) {attributes} ({regions}) : result types`."""

    if TYPE_CHECKING:  # IRDL takes any other field of the class for a part of the definition.
        spec: ClassVar[OperationSpec]

    def get(self, name: str, default: PlainData = None) -> PlainData:
        """An attribute as a Python value."""
        return get_attribute(self, name, default)

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    def print(self, printer: Printer) -> None:
        printer.print_operands(self.operands)
        if self.attributes:
            printer.print_string(" ")
            print_value(printer, self.attributes)
        printer.print_regions(self.regions)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = []
        for operand in parser.parse_op_args_list():
            values = parser.ssa_values.get(operand.operand_name, ())
            if operand.index >= len(values):
                parser.raise_error(f"%{operand.operand_name} is used before it is defined", operand.span)
            operands.append(values[operand.index])
        attributes = parser.parse_optional_attr_dict()
        regions = parser.parse_region_list()
        typed = parser.parse_optional_punctuation(":")
        types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type) if typed else []
        return cls.create(operands=operands, result_types=types, attributes=attributes, regions=regions)

    def __post_init__(self) -> None:
        """There are no default attributes to fill in."""


DEFINED: dict[str, type[Op]] = {}


def define_operation(
    name: str,
    signature: str,
    equation: str,
    *,
    attributes: Mapping[str, type | tuple[PlainData, ...]] | None = None,
    effects: Effect = Effect.NONE,
    commutative: bool = False,
    aliases: bool = False,
    state: StateEquation | None = None,
    check: Callable[[Operation], Iterator[str]] | None = None,
    evaluate: Callable[..., Any] | None = None,
    lower: Callable[..., Any] | None = None,
    cost: Callable[[Operation, "CkksConfig", int], float] | None = None,
    elementwise: bool = False,
    traits: Sequence[OpTrait] = (),
) -> type[Op]:
    """Makes the class of an operation and enters it in the catalog, so that it parses, prints and is checked.

    `signature` reads like "encrypted, message|plaintext -> encrypted"; `OperationSpec` explains every field.
    """
    if signature.count("->") != 1:
        raise InputError(f'A signature reads like "encrypted, message -> encrypted", not {signature!r}.')
    operands, results = (tuple(side.replace(",", " ").split()) for side in signature.split("->"))
    schema = (name, operands, results, equation, attributes or {}, effects, commutative, aliases, state, check)
    spec = OperationSpec(*schema, evaluate, lower, cost, elementwise)
    # A notebook may define its own operation again; ringloom's own stay as they are.
    if name in DEFINED and name.startswith(("ringloom.", "torch.")):
        raise ValueError(f"the operation {name} is already defined")
    body = {
        "name": name,
        "__doc__": equation,
        "inputs": var_operand_def(),
        "outputs": var_result_def(),
        "bodies": var_region_def(),
        "traits": traits_def(*traits),
    }
    title = name.removeprefix("ringloom.").replace("_", ".").title().replace(".", "")
    cls: type[Op] = irdl_op_definition(type(f"{title}Op", (Op,), body))
    cls.spec = spec
    if not traits:
        # The definition admits any operands, results and regions, so IRDL's slow general check is needed for little.
        general = cls.verify_
        cls.verify_ = lambda self: general(self) if self.properties or self.successors else None  # type: ignore[method-assign]
    DEFINED[name] = cls
    return cls


def specs_among(namespace: Mapping[str, object]) -> tuple[OperationSpec, ...]:
    """The specifications of the operation classes among a dialect module's `globals()`."""
    return tuple(
        item.spec for item in namespace.values() if isinstance(item, type) and issubclass(item, Op) and item is not Op
    )


def operation_name(op: Operation) -> str:
    """The name that an operation has in text, whether or not it is registered."""
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name
