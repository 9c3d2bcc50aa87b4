"""Builds operations at a place in a block, each with a source location."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects import func
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ringloom.ir.attributes import PlainData, to_attribute
from ringloom.ir.descriptors import dump_json, encode_literal
from ringloom.ir.dialects import core, torch
from ringloom.ir.operations import Op
from ringloom.ir.program import AnyOperation
from ringloom.ir.types import ENCRYPTED, MATERIAL, MESSAGE, PLAINTEXT, STATIC, is_encrypted

_OPEN_TYPES = {"encrypted": ENCRYPTED, "message": MESSAGE, "plaintext": PLAINTEXT, "material": MATERIAL}


@dataclass
class Builder:
    """Inserts operations before `anchor`, or at the end of `block`, and gives them `location`."""

    block: Block
    anchor: Operation | None = None
    location: LocationAttr | None = None

    @classmethod
    def before(cls, op: Operation) -> Self:
        """Builds just before an operation, with its location."""
        assert op.parent is not None
        return cls(op.parent, op, op.location)

    @classmethod
    def after(cls, place: Operation | SSAValue) -> Self:
        """Builds just after an operation or the definition of a value, with its location."""
        owner = place.owner if isinstance(place, SSAValue) else place
        if isinstance(owner, Block):
            parent = owner.parent_op()
            return cls(owner, owner.first_op, parent.location if parent else None)
        assert owner.parent is not None
        return cls(owner.parent, owner.next_op, owner.location)

    def insert(self, op: AnyOperation, *, keep_location: bool = False) -> AnyOperation:
        """Inserts an operation of any dialect."""
        if self.location is not None and not keep_location:
            op.location = self.location
        if self.anchor is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.anchor)
        return op

    def create(
        self,
        cls: type[AnyOperation],
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        attributes: Mapping[str, PlainData] | None = None,
        regions: Sequence[Region] = (),
    ) -> AnyOperation:
        """Inserts an operation with any number of results. Attributes are Python values, and `None` leaves one out."""
        converted = {name: to_attribute(value) for name, value in (attributes or {}).items() if value is not None}
        op = cls.create(
            operands=operands, result_types=types, attributes=converted, regions=regions, location=self.location
        )
        return self.insert(op)

    def emit(
        self,
        cls: type[Op],
        /,
        *operands: SSAValue,
        type: Attribute | None = None,
        name: str | None = None,
        **attributes: PlainData,
    ) -> SSAValue:
        """Inserts an operation with one result, and returns that. Without `type` it has its role and no facts."""
        if type is None:
            either = ENCRYPTED if any(is_encrypted(operand) for operand in operands) else MESSAGE
            type = _OPEN_TYPES.get(cls.spec.results[0], either)
        result = self.create(cls, operands, [type], attributes).results[0]
        if name is not None and SSAValue.is_valid_name(name):
            result.name_hint = name
        return result

    def constant(self, value: object, type: Attribute = STATIC) -> SSAValue:
        """A literal: `None`, a Boolean, a finite number, a string, `...`, or a Torch dtype, device or layout."""
        result = self.create(core.Constant, (), [type], {core.LITERAL: dump_json(encode_literal(value))}).results[0]
        result.name_hint = "literal"
        return result

    def material(self, symbol: str, type: Attribute = MATERIAL, kind: str | None = None) -> SSAValue:
        """A reference to the binding of `symbol`. Give a public tensor a message type."""
        return self.emit(core.MaterialRef, type=type, symbol=symbol, kind=kind)

    def cast(self, value: SSAValue, type: Attribute) -> SSAValue:
        """The value under another type, through a cast if it has not that type already."""
        return value if value.type == type else self.emit(core.Cast, value, type=type, name=value.name_hint)

    def call(
        self,
        target: str,
        args: Sequence[object],
        kwargs: Mapping[str, object] | None = None,
        *,
        type: Attribute = MESSAGE,
        kind: str = "function",
    ) -> SSAValue:
        """A preserved Torch call. The arguments are SSA values and literals, nested in any way."""
        operands, attributes = torch.call_attributes(kind, target, args, kwargs or {})
        return self.create(torch.Call, operands, [type], attributes).results[0]

    def finish(self, *values: SSAValue) -> None:
        """Ends a function's block by returning the values."""
        self.insert(func.ReturnOp(*values))
