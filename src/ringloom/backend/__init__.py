"""Execution: the implementations of operations, the linker, and the executables that it makes."""

from ringloom.backend.context import ExecutionContext
from ringloom.backend.executable import ProgramExecutable
from ringloom.backend.linking import ProgramDispatchTable
from ringloom.backend.operation_backend import OperationBackend
from ringloom.backend.registry import Implementation

__all__ = ["ExecutionContext", "Implementation", "OperationBackend", "ProgramDispatchTable", "ProgramExecutable"]
