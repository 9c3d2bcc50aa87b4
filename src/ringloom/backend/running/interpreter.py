"""Runs one entry function of a program, operation by operation, once it has passed the readiness check."""

from collections.abc import MutableMapping
from typing import Any

from ringloom.backend.running import interface
from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.readiness import (
    ProgramNotReadyError,
    ReadinessReport,
    check_readiness,
    public_key_diagnostics,
)
from ringloom.ir import Program
from ringloom.support.memory import reports_exhaustion


@reports_exhaustion
def run_program(
    program: Program,
    /,
    *arguments: object,
    workspace: MutableMapping[Any, Any] | None = None,
    entry: str = "main",
    **keywords: object,
) -> Any:
    """Runs `entry` on the arguments. A tensor given for an encrypted one is encrypted with `workspace["public_key"]`.

    Raises `ProgramNotReadyError` before any resolver, handler or operation has run.
    """
    workspace = {} if workspace is None else workspace
    report = check_readiness(program, workspace, entry=entry)
    if not report.runnable:
        raise ProgramNotReadyError(report)
    function = program.function(entry)
    names = interface.argument_names(program, function)
    bound = list(zip(names, function.args, interface.bind_arguments(names, arguments, keywords), strict=True))
    clear = [name for name, argument, value in bound if interface.needs_encryption(argument, value)]
    if clear and (problems := tuple(public_key_diagnostics(workspace, clear))):
        raise ProgramNotReadyError(ReadinessReport(report.diagnostics + problems))

    context = ExecutionContext(program, workspace)
    values = [interface.argument_reader(name, argument, context)(value) for name, argument, value in bound]
    return interface.result_builder(program, function)(context.prepare_function(entry)(*values))
