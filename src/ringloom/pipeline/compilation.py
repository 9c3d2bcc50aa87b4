"""`Compilation`: a program with the state that passes share."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from ringloom.ir import Program
from ringloom.pipeline.results import PassReport


class CompileWorkspace(dict[Any, Any]):
    """The caller's inputs and the passes' products, by type or by name. An entry's owner defines its meaning."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(getattr(key, '__name__', None) or repr(key) for key in self)})"


@dataclass(frozen=True, eq=False)
class Compilation:
    """A program, its workspace, the reports of the passes so far, and the data behind its material symbols.

    A pipeline clones the program and shares the rest: copy the two mappings for assignments of your own.
    """

    program: Program
    workspace: MutableMapping[Any, Any] = field(default_factory=CompileWorkspace)
    reports: tuple[PassReport, ...] = ()
    material_bindings: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.program, Program):
            raise TypeError(f"a Compilation holds a Program, not a {type(self.program).__name__}")
        if not isinstance(self.workspace, MutableMapping):
            raise TypeError(f"a workspace is a mutable mapping, not a {type(self.workspace).__name__}")

    def _through(self, step: object, run: Callable[["Compilation"], "Compilation"]) -> "Compilation":
        """How a pipeline takes this compilation through one pass. A subclass may check what comes out."""
        return run(self)

    def bind(self, stem: str, material: object) -> str:
        """Binds a material under a new symbol that starts with `stem`, and returns the symbol."""
        symbol, number = stem, len(self.material_bindings)
        while symbol in self.material_bindings:
            symbol, number = f"{stem}.{number}", number + 1
        self.material_bindings[symbol] = material
        return symbol
