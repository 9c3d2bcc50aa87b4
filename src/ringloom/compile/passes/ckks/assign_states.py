"""Writes the results of the state analysis into the types."""

from dataclasses import dataclass
from typing import ClassVar

from ringloom.errors import StateError
from ringloom.ir import value_role
from ringloom.ir.analysis.state import CkksStates, config_in
from ringloom.ir.ckks_state import FACTS
from ringloom.ir.locations import describe
from ringloom.ir.types import refine
from ringloom.pipeline import Compilation, RewritePass, Rewriter


@dataclass(frozen=True)
class AssignCkksStatesPass(RewritePass):
    """Gives each value the depth, scale, components and domain that follow, and leaves the rest open.

    It reads the workspace's `CkksConfig`, and raises `StateError` for an operation that cannot succeed.
    """

    name: ClassVar[str] = "assign-ckks-states"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        analysis = CkksStates(config_in(compilation.workspace))
        states = analysis.solve(compilation.program)
        for op, problem in analysis.problems.items():
            raise StateError(f"{describe(op)}: {problem}")
        for value, state in states.items():
            if value_role(value) in ("encrypted", "plaintext"):
                before = value.type
                refine(value, **{name: state.get(name) for name in FACTS})
                (rewriter.kept if value.type == before else rewriter.changed)()
        if analysis.config is None:
            rewriter.diagnostics.append("scales await a configuration: set workspace[CkksConfig]")
