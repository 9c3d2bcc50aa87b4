"""The place in a pipeline for checks that depend on the parameters."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ringloom.ir import Program
from ringloom.ir.analysis.state import CkksStates, config_in
from ringloom.ir.locations import describe
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.errors import StateError

StateValidator = Callable[[Program, MutableMapping[Any, Any]], None]
"""Raises if a program's states do not suit the workspace's parameters."""


def _validate_equations(program: Program, workspace: MutableMapping[Any, Any]) -> None:
    if (config := config_in(workspace)) is None:
        raise StateError("States are checked against parameters: set workspace[CkksConfig] or the workspace's engine.")
    analysis = CkksStates(config)
    analysis.solve(program)
    if analysis.problems:
        raise StateError("\n".join(f"{describe(op)}: {problem}" for op, problem in analysis.problems.items()))


@dataclass(frozen=True)
class ValidateCipherStatesPass(RewritePass):
    """Checks the depths, scales and components in a program, by calling `validator(program, workspace)`.

    The default validator raises `StateError` for an operation that cannot succeed on the states of its operands.
    """

    validator: StateValidator = _validate_equations
    name: ClassVar[str] = "validate-cipher-states"

    def __post_init__(self) -> None:
        if not callable(self.validator):
            raise TypeError("a validator is a function of a program and a workspace")

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        self.validator(compilation.program, compilation.workspace)
        rewriter.kept()
