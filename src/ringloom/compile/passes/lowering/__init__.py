"""Passes from `ckks` to `rns` and `ntt`: the choice, the operands that it needs, and the rewrites that it allows."""

from ringloom.compile.passes.lowering.cancel_inverses import CancelInversesPass
from ringloom.compile.passes.lowering.hoist_rotations import HoistRotationsPass
from ringloom.compile.passes.lowering.lower_ckks import LowerCkksToRnsPass
from ringloom.compile.passes.lowering.prepare_operands import PrepareOperandsPass
from ringloom.compile.passes.lowering.resolve_facts import ResolveTensorFactsPass
from ringloom.compile.passes.lowering.resolve_keys import ResolveKeyOperandsPass
from ringloom.compile.passes.lowering.select_execution import SelectExecutionPass
from ringloom.compile.passes.lowering.select_ntt_schedule import SelectNttSchedulePass
from ringloom.compile.passes.lowering.share_divisions import ShareDivisionsPass

__all__ = [
    "CancelInversesPass",
    "HoistRotationsPass",
    "LowerCkksToRnsPass",
    "PrepareOperandsPass",
    "ResolveKeyOperandsPass",
    "ResolveTensorFactsPass",
    "SelectExecutionPass",
    "SelectNttSchedulePass",
    "ShareDivisionsPass",
]
