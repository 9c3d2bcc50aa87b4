"""What passes take and give: a `Compilation`, a `PassResult`, and the report that a pipeline keeps of it."""

from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import astuple, dataclass, field
from typing import Any, Self

from ringloom.ir import Program


@dataclass(frozen=True)
class PassStats:
    """The candidates that a pass `matched`, those of them that it `transformed` or `skipped`, and the further
    operations that it `inserted` and `removed`."""

    matched: int = 0
    transformed: int = 0
    inserted: int = 0
    removed: int = 0
    skipped: int = 0

    def __post_init__(self) -> None:
        if any(type(count) is not int or count < 0 for count in astuple(self)):
            raise ValueError(f"the counters of a pass are integers from zero up: {self}")
        if self.transformed + self.skipped > self.matched:
            raise ValueError(f"transformed + skipped cannot exceed matched: {self}")


@dataclass(frozen=True)
class DecisionRecord:
    """A choice that a pass made: what it was about, what it `selected`, from which `candidates`, and why."""

    subject: str
    selected: str
    candidates: tuple[str, ...] = ()
    reason: str = ""


@dataclass(frozen=True)
class PassResult:
    """The program after a pass, with the pass's account of what it did."""

    program: Program
    stats: PassStats = PassStats()
    diagnostics: tuple[str, ...] = ()
    decisions: tuple[DecisionRecord, ...] = ()

    @classmethod
    def unchanged(
        cls,
        program: Program,
        *,
        matched: int = 0,
        skipped: int = 0,
        diagnostics: Iterable[str] = (),
        decisions: Iterable[DecisionRecord] = (),
    ) -> Self:
        """The successful result of a pass that changed nothing."""
        return cls(program, PassStats(matched=matched, skipped=skipped), tuple(diagnostics), tuple(decisions))

    @property
    def changed(self) -> bool:
        """Whether the pass transformed, inserted or removed anything."""
        return bool(self.stats.transformed or self.stats.inserted or self.stats.removed)


@dataclass(frozen=True)
class PassReport:
    """What a pipeline records of one pass. It holds no program."""

    name: str
    stats: PassStats
    diagnostics: tuple[str, ...] = ()
    decisions: tuple[DecisionRecord, ...] = ()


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
