"""The executable-graph part of the readiness check, as a step of a pipeline."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.backend.running.readiness import ReadinessReport, graph_diagnostics
from ringloom.pipeline import Compilation, PassError, RewritePass, Rewriter


@dataclass(frozen=True)
class ValidateExecutableGraphPass(RewritePass):
    """Raises `PassError` unless each operation of `entry` has its schema, owes nothing, and can be run.

    It needs no engine, keys or materials. `Program.run` checks again, whatever this pass found.
    """

    entry: str = "main"
    name: ClassVar[str] = "validate-executable-graph"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        report = ReadinessReport(tuple(graph_diagnostics(compilation.program, compilation.workspace, entry=self.entry)))
        if not report.runnable:
            raise PassError(f"the pass {self.name!r} found that @{self.entry} cannot run:\n{report}")
        rewriter.kept(sum(1 for _ in compilation.program.function(self.entry).body.walk()))
        rewriter.diagnostics += (diagnostic.message for diagnostic in report.diagnostics)
