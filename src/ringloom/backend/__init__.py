"""Execution: the implementations of operations, the linker, and the executables that it makes."""

from ringloom.backend.linking.executable import ProgramExecutable
from ringloom.backend.linking.operation_backend import OperationBackend, ProgramDispatchTable
from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation

__all__ = ["ExecutionContext", "Implementation", "OperationBackend", "ProgramDispatchTable", "ProgramExecutable"]
