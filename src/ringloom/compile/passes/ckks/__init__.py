"""Lowering to the `ckks` dialect, and the scheduling of relinearization and rescaling."""

from ringloom.compile.passes.ckks.lower_logical import InsertMultiplyNttTransitionsPass, LowerLogicalToCkksPass
from ringloom.compile.passes.ckks.lower_semantic import LowerSemanticToLogicalPass
from ringloom.compile.passes.ckks.obligations import InsertRelinearizationPass, InsertRescalePass
from ringloom.compile.passes.ckks.plaintext_preparation import (
    InsertPlaintextPreparationPass,
    LowerMessagePreparationPass,
)
from ringloom.compile.passes.ckks.states import AssignCkksStatesPass, StateValidator, ValidateCipherStatesPass
from ringloom.compile.passes.ckks.sums import LateRelinearizationPass, LateRescalePass
