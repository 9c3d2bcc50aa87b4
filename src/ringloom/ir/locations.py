"""Source locations: the user's line, and the layer of the model, that an operation came from."""

from dataclasses import dataclass, field
from functools import lru_cache

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, NameLoc, NoneAttr, StringAttr, UnknownLoc
from xdsl.ir import Operation

from ringloom.ir.operations import operation_name


@dataclass(frozen=True)
class Source:
    """Where an operation came from. An unknown part is empty or zero."""

    file: str = ""
    line: int = 0
    layer: str = ""
    column: int = field(default=0, compare=False)

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}{f':{self.column}' if self.column else ''}" if self.file else ""
        return f"{place} ({self.layer})" if place and self.layer else place or self.layer


@lru_cache(maxsize=4096)
def make_location(file: str = "", line: int = 0, layer: str = "", column: int = 0) -> LocationAttr:
    """The location for `Operation.location` or a `Builder`."""
    place = FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column)) if file else None
    if layer:
        return NameLoc(StringAttr(layer), place or NoneAttr())
    return place or UnknownLoc()


def source_of(op: Operation) -> Source:
    location: object = op.location
    layer = ""
    if isinstance(location, NameLoc):
        layer, location = location.desc.data, location.location
    if isinstance(location, FileLineColLoc):
        return Source(location.filename.data, location.line.data, layer, location.column.data)
    return Source(layer=layer)


def describe(op: Operation) -> str:
    """An operation's name and source, for a message."""
    source = str(source_of(op))
    return f"{operation_name(op)} at {source}" if source else operation_name(op)
