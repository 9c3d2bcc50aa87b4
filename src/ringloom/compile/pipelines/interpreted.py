"""The passes that take captured arithmetic to `ckks` operations that the interpreter runs."""

from ringloom.compile.passes import ckks, program
from ringloom.pipeline import RewritePass


def interpreted_passes() -> tuple[RewritePass, ...]:
    return (
        program.EliminateDeadValuesPass(),
        ckks.LowerSemanticToLogicalPass(),
        ckks.InsertPlaintextPreparationPass(),
        ckks.InsertMultiplyNttTransitionsPass(),
        ckks.LowerLogicalToCkksPass(),
        ckks.InsertRelinearizationPass(),
        ckks.InsertRescalePass(),
        ckks.LateRescalePass(),
        ckks.LateRelinearizationPass(),
    )
