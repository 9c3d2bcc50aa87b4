"""Passes that hold for every dialect."""

from ringloom.compile.passes.program.dead_values import EliminateDeadValuesPass
from ringloom.compile.passes.program.reuse import ReuseIntermediatesPass
from ringloom.compile.passes.program.validate_graph import ValidateExecutableGraphPass

__all__ = ["EliminateDeadValuesPass", "ReuseIntermediatesPass", "ValidateExecutableGraphPass"]
