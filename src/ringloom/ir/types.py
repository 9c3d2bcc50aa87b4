"""The role types. Each holds an open state: the facts known so far about a value.

A type is `encrypted`, `message` or `plaintext`, which `value_role` names, or `material` or `resource`. Each holds the
facts known so far, which `state_of` returns: `depth`, `scale`, `components`, `domain`, `shape`, or your own. An absent
fact is open. A flag such as `{checked}` is a fact too. `ringloom.cast` changes facts and no bytes, or turns a message
into an `index` or `i1`.

Three more facts say how a ciphertext or a plaintext is held. `fc.AssignCkksStatesPass(storage=True)` writes them, and
an argument that differs from those in its type raises `StateError`.

- `primes`: the moduli of its limbs.
- `residues`: `"standard"`. Montgomery's form never leaves a kernel.
- `device`: `"cpu"` or `"cuda"`, from the workspace's `engine`.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, Self
from weakref import WeakValueDictionary

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ringloom.ir.attributes import PlainData, freeze, print_value

Role = Literal["encrypted", "message", "plaintext"]


class State(Mapping[str, PlainData]):
    """An immutable mapping of facts. A fact that is absent is open, and a flag is a `UnitAttr`.

    Equal states are one object.
    """

    __slots__ = ("__weakref__", "_facts")
    _interned: ClassVar["WeakValueDictionary[tuple[object, ...], State]"] = WeakValueDictionary()
    _facts: dict[str, PlainData]

    def __new__(cls, facts: Mapping[str, PlainData] | None = None) -> "State":
        if isinstance(facts, State):
            return facts
        known = {
            name: value if isinstance(value, UnitAttr) else freeze(value)
            for name, value in sorted((facts or {}).items())
            if value is not None
        }
        # The representation tells 1 from 1.0 and True, which compare equal.
        key = tuple((name, fact if isinstance(fact, Attribute) else repr(fact)) for name, fact in known.items())
        fresh = object.__new__(cls)
        fresh._facts = known
        return cls._interned.setdefault(key, fresh)

    def __getitem__(self, name: str) -> PlainData:
        return self._facts[name]

    def get(self, name: str, default: PlainData = None) -> PlainData:
        return self._facts.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)

    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, State) else self._facts == other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"State({self._facts})"

    def __reduce__(self) -> tuple[type, tuple[dict[str, PlainData]]]:
        return State, (self._facts,)

    def refine(self, **facts: PlainData) -> "State":
        """This state with further facts. A fact given as `None` becomes open."""
        return State({**self._facts, **facts})

    def common(self, other: "State") -> "State":
        """The facts on which both states agree."""
        return self if self is other else State({k: v for k, v in self._facts.items() if other.get(k) == v})


class OpenType(Data[State], TypeAttribute):
    """A type whose facts, such as depth and scale, may each be unknown. In text: `!ringloom.NAME<{fact = value}>`."""

    role: ClassVar[Role | None] = None
    _interned: ClassVar["WeakValueDictionary[tuple[type, State], OpenType]"] = WeakValueDictionary()

    @classmethod
    def of(cls, state: Mapping[str, PlainData] | None = None, /, **facts: PlainData) -> Self:
        """The shared type object with these facts."""
        known = State({**(state or {}), **facts} if facts else state)
        shared = OpenType._interned.get((cls, known))
        if not isinstance(shared, cls):
            shared = OpenType._interned[cls, known] = cls(known)
        return shared

    @property
    def state(self) -> State:
        """The facts that are known of the value, by name, such as its "depth" and "scale"."""
        return self.data

    @property
    def short_name(self) -> str:
        """The last word of the type's name, by which a signature knows it."""
        return self.name.rpartition(".")[2]

    def refine(self, **facts: PlainData) -> Self:
        """This type with further facts. A fact given as `None` becomes open."""
        return self.of(self.data.refine(**facts))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> State:
        """Reads the facts from program text. xDSL's parser calls it."""
        if parser.parse_optional_punctuation("<") is None:
            return State()
        facts = parser.parse_optional_dictionary_attr_dict()
        parser.parse_punctuation(">", " after the facts of a type")
        return State(facts)

    def print_parameter(self, printer: Printer) -> None:
        """Writes the facts as program text. xDSL's printer calls it."""
        with printer.in_angle_brackets():
            print_value(printer, self.data)


@irdl_attr_definition
class EncryptedType(OpenType):
    """A ciphertext, or before packing a whole encrypted tensor."""

    name = "ringloom.encrypted"
    role = "encrypted"


@irdl_attr_definition
class MessageType(OpenType):
    """A public value that is not encoded. One fixed at capture has the fact `role = "static"`."""

    name = "ringloom.message"
    role = "message"


@irdl_attr_definition
class PlaintextType(OpenType):
    """A public value, encoded as a polynomial."""

    name = "ringloom.plaintext"
    role = "plaintext"


@irdl_attr_definition
class MaterialType(OpenType):
    """Data that a symbol names and the program does not hold, such as a key or the diagonals of a matrix."""

    name = "ringloom.material"


@irdl_attr_definition
class ResourceType(OpenType):
    """Something that execution needs and a symbol names, such as a stream or a process group."""

    name = "ringloom.resource"


OPEN = State()
ENCRYPTED = EncryptedType.of()
MESSAGE = MessageType.of(role="message")
STATIC = MessageType.of(role="static")
PLAINTEXT = PlaintextType.of()
MATERIAL = MaterialType.of()
RESOURCE = ResourceType.of()


def value_role(value: SSAValue | Attribute) -> Role | None:
    """The role of a value or type: "encrypted", "message" or "plaintext". It is `None` for any other type."""
    kind = value.type if isinstance(value, SSAValue) else value
    return kind.role if isinstance(kind, OpenType) else None


def is_encrypted(value: SSAValue) -> bool:
    return isinstance(value.type, EncryptedType)


def state_of(value: SSAValue | Attribute) -> State:
    """The facts in the type of a value. A type without an open state has none."""
    kind = value.type if isinstance(value, SSAValue) else value
    return kind.data if isinstance(kind, OpenType) else OPEN


def retype(value: SSAValue, kind: Attribute) -> None:
    """Changes the type of a value in place. Call `reconcile_types` once all values have theirs."""
    # xDSL's own way makes a new value, which would invalidate every analysis keyed by values.
    value._type = kind


def refine(value: SSAValue, /, **facts: PlainData) -> None:
    """Adds facts to the type of a value in place, as `retype` does."""
    if not isinstance(value.type, OpenType):
        raise TypeError(f"{value.type} has no open state")
    retype(value, value.type.refine(**facts))
