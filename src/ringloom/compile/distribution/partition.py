"""Turns a program of CKKS operations into the part of it that one rank runs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from ringloom.ckks import CkksConfig
from ringloom.compile.distribution.prices import Network, Prices
from ringloom.compile.distribution.schedule import Divide, Move, Run, Schedule, schedule
from ringloom.ir import Builder, state_of
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.analysis.state import config_in
from ringloom.ir.dialects import ckks, core, distributed
from ringloom.ir.locations import describe
from ringloom.ir.types import ENCRYPTED, RESOURCE, EncryptedType, is_encrypted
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
    name = "partition"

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


class RankWriter:
    """Copies blocks, keeping what `rank` runs and adding its ends of the transfers."""

    def __init__(self, compilation: Compilation, config: CkksConfig, schedule: Schedule, rank: int) -> None:
        self._compilation, self._config, self._schedule, self._rank = compilation, config, schedule, rank
        self._values: dict[SSAValue, SSAValue] = {}
        self._copies: dict[Block, Block] = {}
        self._groups: dict[Block, SSAValue] = {}

    def copy(self, block: Block) -> Block:
        copy = self._copies[block] = Block(arg_types=block.arg_types)
        for old, new in zip(block.args, copy.args, strict=True):
            self._values[old], new.name_hint = new, old.name_hint
        for action in self._schedule.actions[block]:
            match action:
                case Run(op, rank) if rank in (None, self._rank):
                    self._run(op)
                case Move():
                    self._move(action, copy)
                case Divide():
                    self._divide(action, copy)
        return copy

    def _local(self, value: SSAValue) -> SSAValue:
        """A public value is computed just before its first use here, and not at all on a rank that has none."""
        waiting = [value]
        while waiting:
            if waiting[-1] in self._values:
                waiting.pop()
                continue
            op = waiting[-1].owner
            assert isinstance(op, Operation)
            if missing := [x for x in op.operands if x not in self._values]:
                waiting += missing
            else:
                self._run(op)
        return self._values[value]

    def _run(self, op: Operation) -> None:
        assert op.parent is not None
        for operand in op.operands:
            self._local(operand)
        copy = op.clone_without_regions(self._values)
        for region, empty in zip(op.regions, copy.regions, strict=True):
            empty.add_block([self.copy(block) for block in region.blocks])
        self._copies[op.parent].add_op(copy)
        copy.location = op.location

    def _group(self, builder: Builder) -> SSAValue:
        if builder.block not in self._groups:
            self._groups[builder.block] = builder.emit(core.ResourceRef, type=RESOURCE, symbol=distributed.GROUP)
        return self._groups[builder.block]

    def _move(self, move: Move, block: Block) -> None:
        value, owner = move.value, move.value.owner
        builder = Builder(block, location=owner.location if isinstance(owner, Operation) else None)
        own = [self._values[value]] if self._rank == move.source else []
        if move.target is None:
            operands = [self._group(builder), *own]
            self._values[value] = builder.emit(distributed.Broadcast, *operands, type=value.type, rank=move.source)
        elif own:
            builder.create(distributed.Send, [self._group(builder), *own], [], {"rank": move.target})
        elif self._rank == move.target:
            group = self._group(builder)
            self._values[value] = builder.emit(distributed.Receive, group, type=value.type, rank=move.source)

    def _divide(self, divide: Divide, block: Block) -> None:
        """Partial sums are added before their one rescale, so that more ranks do not mean more noise."""
        op, builder = divide.op, Builder(block, location=divide.op.location)
        shared = [index for index in range(len(op.results)) if len(divide.contributors(index)) > 1]
        parts = self._share(divide, builder, shared) if self._rank < len(divide.shares) else {}
        for index in shared:
            own = [parts[index]] if index in parts else []
            kind = self._unrescaled(op.results[index])
            parts[index] = builder.emit(distributed.AllReduce, self._group(builder), *own, type=kind)
        for index, x in parts.items():
            result = op.results[index]
            done = x.type == result.type
            self._values[result] = x if done else builder.emit(ckks.Rescale, x, type=result.type, condition="always")

    def _share(self, divide: Divide, builder: Builder, shared: Sequence[int]) -> dict[int, SSAValue]:
        op, share = divide.op, divide.shares[self._rank]
        reference = op.operands[-1].owner
        assert isinstance(reference, core.MaterialRef)
        symbol = self._compilation.bind(f"{reference.get('symbol')}.rank{self._rank}", share.matrix())
        matrix = builder.material(symbol, op.operands[-1].type, reference.get("kind"))
        operands = [*(self._values[op.operands[index]] for index in share.inputs), matrix]
        partial = not set(shared).isdisjoint(share.outputs)
        types = [self._unrescaled(op.results[i]) if partial else op.results[i].type for i in share.outputs]
        attributes = {**op.attributes, "rescale": False if partial else None}
        results = builder.create(ckks.BlockTransform, operands, types, attributes).results
        return dict(zip(share.outputs, results, strict=True))

    def _unrescaled(self, result: SSAValue) -> EncryptedType:
        state = state_of(result)
        depth = state["depth"] - 1
        return ENCRYPTED.refine(depth=depth, scale=state["scale"] * self._config.group(depth), components=2)
