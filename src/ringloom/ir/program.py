"""`Program`: one xDSL module, with the ways to make, copy, print and run it."""

import os
from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue

from ringloom.ir import text as program_text
from ringloom.ir.attributes import PlainData, own_name, to_attribute
from ringloom.ir.migration import migrate
from ringloom.ir.verification import verify_module
from ringloom.storage import check_path, write_text
from ringloom.support.errors import FormatError, InputError

if TYPE_CHECKING:
    from ringloom.ckks import CkksConfig

AnyOperation = TypeVar("AnyOperation", bound=Operation)

VERSIONS = {"ringloom.schema_version": "1", "ringloom.dialect_version": "0.1"}


class Program:
    """A computation as typed SSA values, at any mixture of levels. Only its structure is verified."""

    def __init__(self, module: ModuleOp) -> None:
        if not isinstance(module, ModuleOp):
            raise TypeError(f"a Program holds a ModuleOp, not a {type(module).__name__}")
        self.module = module
        self.verify()

    @classmethod
    def parse(cls, text: str, *, source_name: str = "<text>") -> Self:
        """Reads program text, also of an earlier version. Raises `FormatError` with the line, column and cause."""
        if not isinstance(text, str):
            raise InputError(f"Program text is a string, not a {type(text).__name__}. For a file, use load.")
        return cls(migrate(program_text.parse_module(text, source_name), source_name))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file of program text."""
        check_path(path)
        try:
            with open(path, encoding="utf-8-sig") as file:
                text = file.read(program_text.MAX_CHARACTERS + 1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise FormatError(f"{path} is not program text: it is not UTF-8") from None
        return cls.parse(text, source_name=str(path))

    @classmethod
    def empty(cls, *, module_attributes: Mapping[str, PlainData] | None = None) -> Self:
        """A program with no function, and the current version attributes unless `module_attributes` replaces them."""
        return cls(_module([], module_attributes))

    @classmethod
    def from_function(
        cls, function: FuncOp | Block, *, name: str = "main", module_attributes: Mapping[str, PlainData] | None = None
    ) -> Self:
        """A program that takes over a function, or a block that ends in `func.return` as the function `name`."""
        if isinstance(function, Block):
            results = function.last_op.operand_types if function.last_op else ()
            function = FuncOp(name, (function.arg_types, results), Region(function))
        return cls(_module([function], module_attributes))

    def verify(self) -> None:
        """Raises `FormatError` unless the structure is valid."""
        verify_module(self.module)

    def clone(self) -> Self:
        """A copy that shares nothing mutable."""
        copy = object.__new__(type(self))
        copy.module = clone_operation(self.module, {})
        return copy

    def walk(self) -> Iterator[Operation]:
        """Every operation, the module first, in structural preorder."""
        return self.module.walk()

    @property
    def functions(self) -> tuple[FuncOp, ...]:
        """The top-level `func.func` operations."""
        return tuple(op for op in self.module.ops if isinstance(op, FuncOp))

    def function(self, name: str = "main") -> FuncOp:
        """The top-level function of that name."""
        for function in self.functions:
            if function.sym_name.data == name:
                return function
        others = ", ".join(f"@{function.sym_name.data}" for function in self.functions)
        raise InputError(f"The program has no function @{name}. It has: {others or 'none'}.")

    def to_text(self, *, generic: bool = False, locations: bool = False) -> str:
        """The program's text, in xDSL's generic form or with source locations if asked."""
        return program_text.print_module(self.module, generic=generic, locations=locations)

    def save(self, path: str | os.PathLike[str], *, generic: bool = False) -> None:
        """Writes the text, with source locations. Materials and the workspace are no part of it."""
        write_text(self.to_text(generic=generic, locations=True), path)

    def run(
        self,
        /,
        *arguments: object,
        workspace: MutableMapping[Any, Any] | None = None,
        entry: str = "main",
        **keywords: object,
    ) -> Any:
        """Interprets the function `entry`, after the readiness check. Raises `ProgramNotReadyError` if that fails."""
        from ringloom.backend.running.interpreter import run_program

        return run_program(self, *arguments, workspace=workspace, entry=entry, **keywords)

    def to_svg(self, *, entry: str = "main", config: "CkksConfig | None" = None) -> str:
        """A picture of a function, with depth and scale on its edges where they are known or follow from `config`."""
        from ringloom.ir.picture import draw_function

        return draw_function(self, entry, config)

    def _repr_svg_(self) -> str | None:
        names = [function.sym_name.data for function in self.functions if not function.is_declaration]
        return self.to_svg(entry="main" if "main" in names else names[0]) if names else None

    def __str__(self) -> str:
        return self.to_text()

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return type(self).parse, (self.to_text(locations=True),)


def _module(functions: list[FuncOp], attributes: Mapping[str, PlainData] | None) -> ModuleOp:
    return ModuleOp(
        functions, {own_name(name): to_attribute(value) for name, value in {**VERSIONS, **(attributes or {})}.items()}
    )


def clone_operation(op: AnyOperation, values: dict[SSAValue, SSAValue]) -> AnyOperation:
    """A copy of an operation and its regions, whose operands are mapped by `values`, which gains the new values."""
    return _clone(op, values, {})


def _clone(op: AnyOperation, values: dict[SSAValue, SSAValue], blocks: dict[Block, Block]) -> AnyOperation:
    """In one walk, where xDSL takes three, and with every name hint as it is."""
    copy = op.create(
        operands=[values.get(operand, operand) for operand in op.operands],
        result_types=op.result_types,
        properties=op.properties,
        attributes=op.attributes,
        location=op.location,
        successors=[blocks.get(successor, successor) for successor in op.successors],
        regions=[_clone_region(region, values, blocks) for region in op.regions],
    )
    for old, new in zip(op.results, copy.results, strict=True):
        values[old], new._name = new, old.name_hint
    return copy


def _clone_region(region: Region, values: dict[SSAValue, SSAValue], blocks: dict[Block, Block]) -> Region:
    for block in region.blocks:
        blocks[block] = Block(arg_types=block.arg_types)
        blocks[block]._name = block.name_hint
        for old, new in zip(block.args, blocks[block].args, strict=True):
            values[old], new._name, new.location = new, old.name_hint, old.location
    for block in region.blocks:
        blocks[block].add_ops(_clone(op, values, blocks) for op in block.ops)
    copy = Region([blocks[block] for block in region.blocks])
    if region.first_block is not region.last_block:
        # A block may use what a later one defines.
        for op in copy.walk():
            op.operands = [values.get(operand, operand) for operand in op.operands]
    return copy
