"""Reads and writes program text.

An operation reads `%result = name(%operands) {attributes} : result types`. MLIR's generic form also parses, and
`to_text(generic=True)` prints it. The prefix `fhelium.` reads as `ringloom.`, also in the name of a handler or an
implementation. `save` and `to_text(locations=True)` add source locations, which every pass keeps; an operation that has
none is located in its text. Materials are never in the text.

Parsing checks syntax and SSA structure only. It keeps unknown operations and types, with any aliases in such a type
written out, and accepts one of ringloom's with wrong operands. A fault raises `FormatError` with line, column and
cause, and so does text past a limit: 2^26 characters, 64 nested brackets, 4,096 bits in an integer type, 2^22 elements
in all dense literals, or 2^22 characters of aliases written out.
"""

import math
import re
from collections import Counter
from contextlib import suppress
from io import SEEK_END, StringIO
from typing import Any

from xdsl.dialects.builtin import IntegerType, LocationAttr, ModuleOp, UnregisteredAttr, UnregisteredOp
from xdsl.ir import Attribute, Block, Operation, SSAValue, TypeAttribute
from xdsl.parser import Parser, ParserState
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

from ringloom.ir.attributes import own_name
from ringloom.ir.catalog import create_ir_context
from ringloom.ir.locations import make_location
from ringloom.ir.operations import Op
from ringloom.ir.types import OpenType
from ringloom.support.errors import FormatError

MAX_CHARACTERS = 64 * 2**20
MAX_NESTING = 64
MAX_INTEGER_BITS = 4096
MAX_DENSE_ELEMENTS = 2**22
MAX_EXPANSION = 2**22

_ALIAS_FROM_LENGTH = 72
_NUMBERED = re.compile(r"(_\d+)+$")
_ALIAS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[!#][\w$.]+')
_BRACKETS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*|->|>=|[(\[{<>}\])]')


class _Lexer(MLIRLexer):
    """Reads strings in linear time, and beyond ASCII. xDSL's own pattern is exponential on a malformed one."""

    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        if self._unescaped_characters_regex.match(self.input.content, start_pos) is None:
            raise ParseError(Span(start_pos, self.pos, self.input), "a string is not closed, or has a bad escape")
        token = super()._lex_string_literal(start_pos)
        if token.kind is MLIRTokenKind.BYTES_LIT and isinstance(token.span, StringLiteral):
            with suppress(UnicodeDecodeError):
                token.span.bytes_contents.decode()
                return MLIRToken(MLIRTokenKind.STRING_LIT, token.span)
        return token


class _Expansions(StringIO):
    """Aliases of aliases can double in length with each line."""

    def write(self, text: str) -> int:
        if self.tell() + len(text) > MAX_EXPANSION:
            raise ValueError(f"aliases within unknown types and attributes are limited to {MAX_EXPANSION} characters")
        return super().write(text)


class _Parser(Parser):
    """Reads the prefix `fhelium.` as `ringloom.`, and locates in the text each operation that states no location."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__(create_ir_context(), "", name)
        self._parser_state = ParserState(_Lexer(Input(text, name)))
        self._line, self._counted = 1, 0
        self._located_until = -1
        self._dense_elements = 0
        self._expansions = _Expansions()

    def _get_op_by_name(self, name: str) -> type[Operation]:
        return super()._get_op_by_name(own_name(name))

    def _parse_attribute_entry(self) -> tuple[str, Attribute]:
        name, attribute = super()._parse_attribute_entry()
        return own_name(name), attribute

    def _parse_dialect_type_or_attribute_body(
        self, attr_name: str, is_type: bool, is_opaque: bool, starting_opaque_pos: int | None
    ) -> Attribute:
        parsed = super()._parse_dialect_type_or_attribute_body(
            own_name(attr_name), is_type, is_opaque, starting_opaque_pos
        )
        if isinstance(parsed, UnregisteredAttr):
            # Its body is kept as text, and the aliases of this text are not printed again.
            body = _ALIAS.sub(self._expand, parsed.value.data)
            _check_limits(body, self.lexer.input.name)
            return type(parsed)(parsed.attr_name, parsed.is_type, parsed.is_opaque, body)
        return parsed.of(parsed.state) if isinstance(parsed, OpenType) else parsed

    def _expand(self, token: re.Match[str]) -> str:
        if token[0] not in self.attribute_aliases:
            return token[0]
        start = self._expansions.seek(0, SEEK_END)
        Printer(self._expansions).print_attribute(self.attribute_aliases[token[0]])
        self._expansions.seek(start)
        return self._expansions.read()

    def _parse_optional_integer_or_float_type(self) -> TypeAttribute | None:
        kind = super()._parse_optional_integer_or_float_type()
        if isinstance(kind, IntegerType) and kind.width.data > MAX_INTEGER_BITS:
            self.raise_error(f"an integer type is limited to {MAX_INTEGER_BITS} bits")
        return kind

    def _parse_dense_literal_type(self) -> Any:
        """One value can stand for a whole tensor, so the length of the text is no bound."""
        kind = super()._parse_dense_literal_type()
        self._dense_elements += abs(math.prod(kind.get_shape()))
        if self._dense_elements > MAX_DENSE_ELEMENTS:
            self.raise_error(f"dense literals are limited to {MAX_DENSE_ELEMENTS} elements; bind data as materials")
        return kind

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


def _needs_generic_form(op: Operation) -> bool:
    """Whether the short form would lose attributes, or operand types that only a later block may define."""
    if op.attributes and op.name.startswith(("scf.", "arith.")):
        return True
    return isinstance(op, Op) and op.parent is not None and bool(op.parent.next_block or op.parent.prev_block)


class _Printer(Printer):
    """Spells each open type once, and can follow every operation with its location."""

    def __init__(self, stream: StringIO, generic: bool, locations: bool) -> None:
        super().__init__(stream, print_generic_format=generic)
        self.spellings: dict[Attribute, str] = {}
        self._generic, self._locations = generic, locations

    def print_attribute(self, attribute: Attribute) -> None:
        if not isinstance(attribute, OpenType):
            super().print_attribute(attribute)
            return
        if attribute not in self.spellings:
            self.spellings[attribute] = str(attribute)
        self.print_string(self.spellings[attribute])

    def print_ssa_value(self, value: SSAValue) -> str:
        # The printer numbers equal hints with suffixes, which a hint of its own must not look like.
        if value not in self._ssa_values and value.name_hint is not None:
            value.name_hint = _NUMBERED.sub("", value.name_hint) or None
        return super().print_ssa_value(value)

    def print_block(self, block: Block, print_block_args: bool = True, print_block_terminator: bool = True) -> None:
        # A reader would take an unregistered operation for the terminator that was left out.
        hidden = block.last_op is not None and isinstance(block.last_op.prev_op, UnregisteredOp)
        super().print_block(block, print_block_args, print_block_terminator or hidden)

    def print_op(self, op: Operation) -> None:
        self.print_generic_format = self._generic or _needs_generic_form(op)
        super().print_op(op)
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
            stem = kind.short_name
            printer.spellings[kind] = f"!{stem}{numbers[stem]}"
            numbers[stem] += 1
            stream.write(f"{printer.spellings[kind]} = {spelling}\n")
    printer.print_op(module)
    printer.print_metadata(create_ir_context().loaded_dialects)
    return stream.getvalue() + "\n"
