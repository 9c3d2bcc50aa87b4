"""`RewritePass`: the base of the built-in passes, which keeps their counters and serves both pass protocols."""

from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping
from typing import Any, ClassVar

from xdsl.ir import Operation, SSAValue

from ringloom.ir import Program, rewriting
from ringloom.ir.analysis.requirements import material_symbols
from ringloom.ir.locations import describe
from ringloom.pipeline.compilation import Compilation, DecisionRecord, PassResult, PassStats
from ringloom.support.errors import InputError

_MAX_DIAGNOSTICS = 100


class Rewriter:
    """What a `RewritePass` edits a program with, and which counts its edits for the pass's report.

    A candidate is an operation that the pass has matched. Call one method for each: `replace`, `erase`, `changed`,
    `kept` or `skip`. Other insertions and removals are counted for you.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._original = set(program.walk())
        self._successors: set[Operation] = set()
        self._matched = self._transformed = self._skipped = 0
        self.diagnostics: list[str] = []
        self.decisions: list[DecisionRecord] = []

    def replace(self, op: Operation, *values: SSAValue) -> None:
        """Transforms a candidate: its uses move to `values`, and it is removed."""
        if values and op in self._original and isinstance(successor := values[0].owner, Operation):
            self._successors.add(successor)
        rewriting.replace(op, values)
        self.changed()

    def erase(self, op: Operation) -> None:
        """Transforms a candidate by removing it."""
        rewriting.erase(op)
        self.changed()

    def changed(self, count: int = 1) -> None:
        """Counts candidates that were transformed in some other way."""
        self._matched += count
        self._transformed += count

    def kept(self, count: int = 1) -> None:
        """Counts candidates that needed no change."""
        self._matched += count

    def skip(self, op: Operation, reason: str) -> None:
        """Counts a candidate that failed a check and stays, with the reason as a diagnostic."""
        self._matched += 1
        self._skipped += 1
        if self._skipped <= _MAX_DIAGNOSTICS:
            self.diagnostics.append(f"{describe(op)}: {reason}")

    def result(self) -> PassResult:
        """The program with the counts so far. `RewritePass.run` calls it after `apply`."""
        current = set(self._program.walk())
        new, gone = current - self._original, self._original - current
        # An operation that takes the place of a candidate is that candidate, transformed.
        principals = min(len(new & self._successors), len(gone))
        stats = PassStats(
            self._matched, self._transformed, len(new) - principals, len(gone) - principals, self._skipped
        )
        more = [f"and {self._skipped - _MAX_DIAGNOSTICS} more were skipped"] if self._skipped > _MAX_DIAGNOSTICS else []
        return PassResult(self._program, stats, (*self.diagnostics, *more), tuple(self.decisions))


class RewritePass(ABC):
    """A pass that edits the program in place. Subclass it as a frozen dataclass whose fields are its options."""

    name: ClassVar[str]

    @abstractmethod
    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        """Edits `compilation.program`. Signatures and the types at the edges of regions are reconciled afterwards."""

    def run(self, subject: Compilation | Program, workspace: MutableMapping[Any, Any] | None = None, /) -> PassResult:
        """Runs on a `Compilation`, or on a program and its workspace."""
        if not isinstance(subject, Compilation):
            return run_in_workspace(self.run, subject, {} if workspace is None else workspace)
        rewriter = Rewriter(subject.program)
        try:
            self.apply(subject, rewriter)
        except KeyError as error:
            unbound = sorted(material_symbols(subject.program.walk()) - subject.material_bindings.keys())
            if not (error.args and error.args[0] in unbound):
                raise
            more = f" and {len(unbound) - 1} more" * (len(unbound) > 1)
            raise InputError(
                f"The pass {self.name} needs the data of the material {error.args[0]!r}{more}. Program text holds no "
                "materials: run the pass on a Compilation that has them in its material_bindings."
            ) from None
        rewriting.reconcile_types(subject.program)
        return rewriter.result()


def run_in_workspace(
    run: Callable[[Compilation], PassResult], program: Program, workspace: MutableMapping[Any, Any]
) -> PassResult:
    """Runs a pass on a compilation whose material bindings are the workspace's `materials`."""
    bindings = workspace.get("materials", {})
    result = run(Compilation(program, workspace, material_bindings=bindings))
    if bindings:
        workspace.setdefault("materials", bindings)
    return result
