"""Lowering to the `ckks` dialect, and the scheduling of relinearization and rescaling."""

from ringloom.compile.passes.ckks.assign_states import AssignCkksStatesPass
from ringloom.compile.passes.ckks.insert_relinearization import InsertRelinearizationPass
from ringloom.compile.passes.ckks.insert_rescale import InsertRescalePass
from ringloom.compile.passes.ckks.late_relinearization import LateRelinearizationPass
from ringloom.compile.passes.ckks.late_rescale import LateRescalePass
from ringloom.compile.passes.ckks.lower_logical import LowerLogicalToCkksPass
from ringloom.compile.passes.ckks.lower_preparation import LowerMessagePreparationPass
from ringloom.compile.passes.ckks.lower_semantic import LowerSemanticToLogicalPass
from ringloom.compile.passes.ckks.ntt_transitions import InsertMultiplyNttTransitionsPass
from ringloom.compile.passes.ckks.plaintext_preparation import InsertPlaintextPreparationPass
from ringloom.compile.passes.ckks.validate_states import StateValidator, ValidateCipherStatesPass

__all__ = [
    "AssignCkksStatesPass",
    "InsertMultiplyNttTransitionsPass",
    "InsertPlaintextPreparationPass",
    "InsertRelinearizationPass",
    "InsertRescalePass",
    "LateRelinearizationPass",
    "LateRescalePass",
    "LowerLogicalToCkksPass",
    "LowerMessagePreparationPass",
    "LowerSemanticToLogicalPass",
    "StateValidator",
    "ValidateCipherStatesPass",
]
