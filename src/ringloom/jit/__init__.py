"""The compiler as a program and a workspace: trace or parse, transform, check readiness, and interpret."""

from ringloom.backend.running.interpreter import run_program
from ringloom.backend.running.readiness import ProgramNotReadyError, check_readiness
from ringloom.compile.passes.ckks import (
    InsertMultiplyNttTransitionsPass,
    InsertPlaintextPreparationPass,
    InsertRelinearizationPass,
    InsertRescalePass,
    LateRelinearizationPass,
    LateRescalePass,
    LowerLogicalToCkksPass,
    LowerSemanticToLogicalPass,
    StateValidator,
    ValidateCipherStatesPass,
)
from ringloom.compile.passes.program import EliminateDeadValuesPass, ValidateExecutableGraphPass
from ringloom.ir import Program, create_ir_context, value_role
from ringloom.ir.analysis.requirements import analyze_requirements
from ringloom.ir.specs import encrypted, message, plaintext, static
from ringloom.jit.pipeline import Pass, PassPipeline, Workspace, default_pipeline, load, parse, trace
from ringloom.pipeline import PassError, PassReport, PassResult, PassStats

JitPassError = PassError

__all__ = [
    "EliminateDeadValuesPass",
    "InsertMultiplyNttTransitionsPass",
    "InsertPlaintextPreparationPass",
    "InsertRelinearizationPass",
    "InsertRescalePass",
    "JitPassError",
    "LateRelinearizationPass",
    "LateRescalePass",
    "LowerLogicalToCkksPass",
    "LowerSemanticToLogicalPass",
    "Pass",
    "PassPipeline",
    "PassReport",
    "PassResult",
    "PassStats",
    "Program",
    "ProgramNotReadyError",
    "StateValidator",
    "ValidateCipherStatesPass",
    "ValidateExecutableGraphPass",
    "Workspace",
    "analyze_requirements",
    "check_readiness",
    "create_ir_context",
    "default_pipeline",
    "encrypted",
    "load",
    "message",
    "parse",
    "plaintext",
    "run_program",
    "static",
    "trace",
    "value_role",
]
