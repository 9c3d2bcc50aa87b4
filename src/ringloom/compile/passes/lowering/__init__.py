"""Passes from `ckks` to `rns` and `ntt`: the choice, the operands that it needs, and the rewrites that it allows."""

from ringloom.compile.passes.lowering.cancel_inverses import CancelInversesPass
from ringloom.compile.passes.lowering.hoist_rotations import HoistRotationsPass
from ringloom.compile.passes.lowering.lower_ckks import LowerCkksToRnsPass, SelectExecutionPass
from ringloom.compile.passes.lowering.operands import (
    PrepareOperandsPass,
    ResolveKeyOperandsPass,
    ResolveTensorFactsPass,
)
from ringloom.compile.passes.lowering.select_ntt_schedule import SelectNttSchedulePass
from ringloom.compile.passes.lowering.share_divisions import ShareDivisionsPass
