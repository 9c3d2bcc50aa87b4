"""Optimisations of loops, branches and calls."""

from ringloom.compile.passes.control.hoist_invariants import HoistInvariantsPass
from ringloom.compile.passes.control.inline_calls import InlineCallsPass
from ringloom.compile.passes.control.propagate_constants import PropagateConstantsPass
from ringloom.compile.passes.control.unroll_loops import UnrollLoopsPass

__all__ = ["HoistInvariantsPass", "InlineCallsPass", "PropagateConstantsPass", "UnrollLoopsPass"]
