"""What a pass returns, and what a pipeline keeps of it."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Self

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
