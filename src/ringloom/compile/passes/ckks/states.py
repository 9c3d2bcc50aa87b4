"""Writes the results of the state analysis into the types, or checks them against the parameters."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from ringloom.ir import Program, state_of, value_role
from ringloom.ir.analysis.control import is_sealed
from ringloom.ir.analysis.state import CkksStates, config_in
from ringloom.ir.ckks_state import FACTS, STORAGE_FACTS, Facts, storage_facts
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import definer
from ringloom.ir.types import refine
from ringloom.pipeline import Compilation, RewritePass, Rewriter
from ringloom.support.errors import StateError

StateValidator = Callable[[Program, MutableMapping[Any, Any]], None]
"""Raises if a program's states do not suit the workspace's parameters."""


@dataclass(frozen=True)
class AssignCkksStatesPass(RewritePass):
    """Gives each value the depth, scale, components and domain that follow, and leaves the rest open.

    It reads the workspace's `CkksConfig`, and raises `StateError` for an operation that cannot succeed.
    With `storage`, a value also gets its primes, the form of its residues, and the device of the workspace's engine.
    """

    storage: bool = False
    name = "assign-ckks-states"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        analysis = CkksStates(config_in(compilation.workspace))
        states = analysis.solve(compilation.program)
        for op, problem in analysis.problems.items():
            if not is_sealed(op):
                raise StateError(f"{describe(op)}: {problem}")
        device = getattr(compilation.workspace.get("engine"), "device", None)
        for value, state in states.items():
            if value_role(value) in ("encrypted", "plaintext") and not is_sealed(definer(value)):
                before, facts = value.type, {name: state.get(name) for name in FACTS}
                if self.storage or not state_of(value).keys().isdisjoint(STORAGE_FACTS):
                    facts |= _storage(value, storage_facts(analysis.config, facts["depth"], device))
                refine(value, **facts)
                (rewriter.kept if value.type == before else rewriter.changed)()
        if analysis.config is None:
            rewriter.diagnostics.append("scales await a configuration: set workspace[CkksConfig]")


def _storage(value: SSAValue, derived: Facts) -> Facts:
    """What the caller must supply stays as it is declared. The facts of a computed value follow from its depth."""
    if isinstance(value.owner, Operation) or not isinstance(value.owner.parent_op(), FuncOp):
        return derived
    known = {name: fact for name, fact in derived.items() if fact is not None}
    for name, fact in known.items():
        if (declared := state_of(value).get(name, fact)) != fact:
            raise StateError(f"An argument declares {name} {declared}, but has {fact} with this workspace.")
    return known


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
    name = "validate-cipher-states"

    def __post_init__(self) -> None:
        if not callable(self.validator):
            raise TypeError("a validator is a function of a program and a workspace")

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        self.validator(compilation.program, compilation.workspace)
        rewriter.kept()
