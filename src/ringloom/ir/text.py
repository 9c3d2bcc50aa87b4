"""Reads and writes program text."""

import re
from collections import Counter
from io import StringIO

from xdsl.dialects.builtin import LocationAttr, ModuleOp, UnregisteredOp
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError

from ringloom.errors import FormatError
from ringloom.ir.catalog import create_ir_context
from ringloom.ir.locations import make_location
from ringloom.ir.operations import Op
from ringloom.ir.types import OpenType

MAX_CHARACTERS = 64 * 2**20
MAX_NESTING = 64

_ALIAS_FROM_LENGTH = 72
_BRACKETS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*|->|>=|[(\[{<>}\])]')


def _ours(name: str) -> str:
    return "ringloom" + name[len("fhelium") :] if name.startswith("fhelium.") else name


class _Parser(Parser):
    """Reads the prefix `fhelium.` as `ringloom.`, and locates in the text each operation that states no location."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__(create_ir_context(), text, name)
        self._line, self._counted = 1, 0
        self._located_until = -1

    def _get_op_by_name(self, name: str) -> type[Operation]:
        return super()._get_op_by_name(_ours(name))

    def _parse_attribute_entry(self) -> tuple[str, Attribute]:
        name, attribute = super()._parse_attribute_entry()
        return _ours(name), attribute

    def _parse_dialect_type_or_attribute_body(
        self, attr_name: str, is_type: bool, is_opaque: bool, starting_opaque_pos: int | None
    ) -> Attribute:
        parsed = super()._parse_dialect_type_or_attribute_body(
            _ours(attr_name), is_type, is_opaque, starting_opaque_pos
        )
        return parsed.of(parsed.state) if isinstance(parsed, OpenType) else parsed

    def parse_optional_location(self) -> LocationAttr | None:
        location = super().parse_optional_location()
        if location is not None:
            self._located_until = self.pos
        return location

    def parse_operation(self) -> Operation:
        text, start = self.lexer.input.content, self.pos
        self._line += text.count("\n", self._counted, start)
        self._counted, line = start, self._line
        op = super().parse_operation()
        if self._located_until != self.pos:
            op.location = make_location(self.lexer.input.name, line, column=start - text.rfind("\n", 0, start))
        return op


def _malformed(text: str, name: str, position: int, cause: str) -> FormatError:
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    return FormatError(f"{name}:{line}:{column}: {cause}")


def _check_limits(text: str, name: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise FormatError(f"{name}: program text is limited to {MAX_CHARACTERS} characters; bind data as materials")
    depth = 0
    for token in _BRACKETS.finditer(text):
        if token[0] in "([{<":
            depth += 1
            if depth > MAX_NESTING:
                raise _malformed(text, name, token.start(), f"brackets are nested more than {MAX_NESTING} deep")
        elif token[0] in ")]}>":
            depth = max(depth - 1, 0)


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    """The module that a text holds, not yet verified. Raises `FormatError` with line, column and cause."""
    _check_limits(text, name)
    parser = None
    try:
        parser = _Parser(text, name)
        return parser.parse_module()
    except ParseError as error:
        raise _malformed(text, name, error.span.start, error.msg) from None
    except Exception as error:  # xDSL's attribute and operation constructors raise many kinds on bad input.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise _malformed(text, name, parser.pos if parser else 0, cause) from None


class _Printer(Printer):
    """Spells each open type once, and can follow every operation with its location."""

    def __init__(self, stream: StringIO, generic: bool, locations: bool) -> None:
        super().__init__(stream, print_generic_format=generic)
        self.spellings: dict[Attribute, str] = {}
        self._locations = locations

    def print_attribute(self, attribute: Attribute) -> None:
        if not isinstance(attribute, OpenType):
            super().print_attribute(attribute)
            return
        if attribute not in self.spellings:
            self.spellings[attribute] = str(attribute)
        self.print_string(self.spellings[attribute])

    def print_op(self, op: Operation) -> None:
        generic = self.print_generic_format
        # The short form leaves out the operands' types, which a reader needs when a later block may define them.
        if isinstance(op, Op | UnregisteredOp) and op.parent and (op.parent.next_block or op.parent.prev_block):
            self.print_generic_format = True
        super().print_op(op)
        self.print_generic_format = generic
        if self._locations:
            self.print_string(" ")
            self.print_attribute(op.location)


def print_module(module: ModuleOp, *, generic: bool = False, locations: bool = False) -> str:
    """The text of a module. Long types that several values share are named by aliases at the top."""
    stream = StringIO()
    printer = _Printer(stream, generic, locations)
    counts: Counter[Attribute] = Counter()
    for op in module.walk():
        counts.update(op.result_types)
        counts.update(argument.type for region in op.regions for block in region.blocks for argument in block.args)
    numbers: Counter[str] = Counter()
    for kind, count in counts.items():
        if isinstance(kind, OpenType) and count > 2 and len(spelling := str(kind)) >= _ALIAS_FROM_LENGTH:
            stem = kind.name.rpartition(".")[2]
            printer.spellings[kind] = f"!{stem}{numbers[stem]}"
            numbers[stem] += 1
            stream.write(f"{printer.spellings[kind]} = {spelling}\n")
    printer.print_op(module)
    printer.print_metadata(create_ir_context().loaded_dialects)
    return stream.getvalue() + "\n"
