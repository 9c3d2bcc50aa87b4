"""Turns a program of CKKS operations into the part of it that one rank runs."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from ringloom.ckks import CkksConfig
from ringloom.compile.distribution.emission import RankWriter
from ringloom.compile.distribution.prices import Network, Prices
from ringloom.compile.distribution.schedule import Divide, Move, Run, Schedule, schedule
from ringloom.ir import state_of
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.state import config_in
from ringloom.ir.locations import describe
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter
from ringloom.support.errors import InputError, PlanningError


@dataclass(frozen=True)
class PartitionPass(RewritePass):
    """Cuts `main` down to the part that process number `rank` of `ranks` runs, and adds its transfers to the others.

    Independent ciphertexts and bootstraps go to different ranks, and a linear transform is divided by its diagonals,
    wherever that repays messages of `latency` seconds at `bandwidth` bytes a second. Every rank takes all the arguments
    and gets all the results. Bind the process group to the resource "ranks".
    """

    rank: int = 0
    ranks: int = 2
    latency: float = Network.latency
    bandwidth: float = Network.bandwidth
    name: ClassVar[str] = "partition"

    def __post_init__(self) -> None:
        if not (isinstance(self.rank, int) and isinstance(self.ranks, int) and 0 <= self.rank < self.ranks):
            raise InputError(f"A rank is an integer from 0 to ranks - 1, not {self.rank!r} of {self.ranks!r}.")
        if not (0 <= self.latency < math.inf and self.bandwidth > 0):
            raise InputError("The latency must be a finite number of seconds, and the bandwidth positive.")

    def schedule(self, compilation: Compilation) -> Schedule:
        """What all the ranks will do, and its estimated `seconds`. The program stays as it is."""
        config, function = _config(compilation), compilation.program.function()
        for op in function.body.walk():
            for value in filter(is_encrypted, op.operands):
                if not {"depth", "scale", "components"} <= state_of(value).keys():
                    raise PlanningError(
                        f"{describe(op)} has an operand of open state, so its cost is unknown. "
                        "Partition a program after the states of its CKKS operations are assigned."
                    )
        prices = Prices(config, compilation.material_bindings, self.ranks, Network(self.latency, self.bandwidth))
        return schedule(function.body.block, prices, Effects(compilation.program))

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        plan, body = self.schedule(compilation), compilation.program.function().body
        actions = [action for actions in plan.actions.values() for action in actions]
        counts = Counter(type(action) for action in actions if not isinstance(action, Run) or action.rank is not None)
        rewriter.changed(counts[Run] + counts[Divide])
        rewriter.kept(len(actions) - counts.total())
        selected = f"{counts[Run]} operations placed, {counts[Divide]} transforms divided, {counts[Move]} transfers"
        reason = f"an estimated {plan.seconds:.3g} s"
        rewriter.decisions.append(DecisionRecord(f"{self.ranks} ranks", selected, reason=reason))
        if counts:
            own = RankWriter(compilation, _config(compilation), plan, self.rank).copy(body.block)
            body.erase_block(0, safe_erase=False)
            body.add_block(own)


def _config(compilation: Compilation) -> CkksConfig:
    if (config := config_in(compilation.workspace)) is None:
        raise PlanningError("Partitioning weighs the size of ciphertexts, so it needs workspace[CkksConfig].")
    return config
