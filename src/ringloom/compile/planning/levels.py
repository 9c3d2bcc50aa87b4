"""Gives each group of a level graph its level under one configuration, the carried ones included."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from ringloom.compile.packing.lowerings import Recipes
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import Carry, Group, LevelGraph
from ringloom.compile.planning.noise import can_bootstrap, lowest_level
from ringloom.compile.planning.placement import Node, Placement, place
from ringloom.ir.dialects import logical

# So many levels are tried for the values that a loop carries, evenly spaced. Each then falls to what is used of it.
_CARRIED_LEVELS = 4


@dataclass(frozen=True)
class Levels:
    """A placement on a graph's groups, the level of each carry, and the depth of the inputs that were fixed."""

    placement: Placement
    carried: Mapping[Carry, int]
    input_depths: Mapping[int, int]


def depth_without_bootstrapping(graph: LevelGraph) -> int | None:
    """The levels that a graph needs, or None when each round of a loop or feedback step uses up more of them."""
    carried = _least_carried_levels(graph, dict.fromkeys(graph.carries, 0))
    return None if carried is None or graph.has_bootstraps else max(_demands(graph, carried), default=0)


def assign_levels(graph: LevelGraph, costs: Costs, input_depths: Mapping[int, int] | None = None) -> Levels | None:
    """The cheapest levels found, or None. `input_depths` holds the inputs whose depth is fixed already."""
    if graph.has_bootstraps:
        if costs.config.bootstrap_levels is None:
            return None
        if given := _best(_Search(graph, costs, input_depths or {}, may_bootstrap=False), costs):
            return given
    return _best(_Search(graph, costs, input_depths or {}), costs)


def _best(search: "_Search", costs: Costs) -> Levels | None:
    graph = search.graph
    best = search.solve(_least_carried_levels(graph, search.lowest) or search.lowest)
    if costs.config.bootstrap_levels is None:
        return best
    best = search.better(best, search.solve(search.lowest))
    for owner in dict.fromkeys(carry.owner for carry in search.free):
        own = [carry for carry in search.free if carry.owner is owner]
        start = best.carried if best else search.lowest
        for level in sorted({search.top * part // _CARRIED_LEVELS for part in range(1, _CARRIED_LEVELS + 1)}):
            levels = {carry: max(level, search.lowest[carry]) for carry in own}
            best = search.better(best, search.solve({**start, **levels}))
    return best


class _Search:
    def __init__(self, graph: LevelGraph, costs: Costs, input_depths: Mapping[int, int], may_bootstrap: bool = True):
        self.graph, self._groups, config = graph, graph.groups, costs.config
        self.top, self._input_depths = config.max_depth, input_depths
        self._fixed = {position: self.top - depth for position, depth in input_depths.items()}
        self._floors = [0 if group.result is None else lowest_level(config, group.magnitude) for group in graph.groups]
        self.lowest = dict.fromkeys(graph.carries, 0)
        for group, floor in zip(graph.groups, self._floors, strict=True):
            if group.carry is not None:
                fixed = 0 if group.argument is None else self._fixed.get(group.argument, 0)
                self.lowest[group.carry] = max(self.lowest[group.carry], floor, fixed)
        self._pinned = {group.carry for group in graph.groups if group.argument in self._fixed}
        self.free = [carry for carry in graph.carries if carry not in self._pinned]
        self._seconds = [_seconds(group, graph.recipes, costs) for group in graph.groups]
        restoring = cache(partial(_bootstrap_seconds, costs))
        self._bootstrap = [
            restoring(group.times, group.count, group.period)
            if may_bootstrap and group.values and can_bootstrap(config, group.magnitude, group.sensitivity)
            else []
            for group in graph.groups
        ]
        self._solved: dict[tuple[int, ...], Levels | None] = {}

    def solve(self, carried: Mapping[Carry, int]) -> Levels | None:
        """The placement with these carried levels, each then lowered to what its users take of it."""
        if any(level > self.top or (c in self._pinned and level != self.lowest[c]) for c, level in carried.items()):
            return None
        key = tuple(carried[carry] for carry in self.lowest)
        if key not in self._solved:
            placement = place([self._node(number, carried) for number in range(len(self._groups))])
            best = self._solved[key] = None if placement is None else Levels(placement, carried, self._input_depths)
            if placement is not None and (used := self._used(placement)) != carried:
                self._solved[key] = self.better(self.solve(used), best)
        return self._solved[key]

    @staticmethod
    def better(first: Levels | None, second: Levels | None) -> Levels | None:
        return min(filter(None, (first, second)), key=lambda levels: levels.placement.seconds, default=None)

    def _node(self, number: int, carried: Mapping[Carry, int]) -> Node:
        group, floor = self._groups[number], self._floors[number]
        ceiling = self.top if group.argument is None else self._fixed.get(group.argument, self.top)
        if group.carry is not None:
            floor, ceiling = (0, carried[group.carry]) if group.values else (carried[group.carry], self.top)
        ceiling = min(ceiling, self.top - group.levels)
        return Node(group.operands, group.levels, self._seconds[number], ceiling, floor, self._bootstrap[number])

    def _used(self, placement: Placement) -> dict[Carry, int]:
        used = dict(self.lowest)
        for group, level in zip(self._groups, placement.levels, strict=True):
            if group.carry is not None and group.values:
                used[group.carry] = max(used[group.carry], level)
        return used


def _seconds(group: Group, recipes: Recipes, costs: Costs) -> list[float]:
    """By the level of the results."""
    depths = range(costs.config.max_depth - group.levels, -1, -1)
    if isinstance(group.op, logical.Bootstrap):
        return [group.times * costs.bootstraps(group.count, group.period, depth) for depth in depths]
    return [group.times * costs.operation(group.op, recipes[group.op], depth) if group.op else 0.0 for depth in depths]


def _bootstrap_seconds(costs: Costs, times: int, count: int, period: int) -> list[float]:
    return [times * costs.bootstraps(count, period, depth) for depth in range(costs.config.max_depth, -1, -1)]


def _demands(graph: LevelGraph, carried: Mapping[Carry, int]) -> list[int]:
    """The level that each group has to have when nothing is bootstrapped."""
    demands = [carried[group.carry] if group.carry and not group.values else 0 for group in graph.groups]
    for number in reversed(range(len(demands))):
        group = graph.groups[number]
        for operand in group.operands:
            demands[operand] = max(demands[operand], demands[number] + group.levels)
    return demands


def _least_carried_levels(graph: LevelGraph, lowest: Mapping[Carry, int]) -> dict[Carry, int] | None:
    """The least fixed point of the demands on the carries. It exists unless a cycle among them uses up a level."""
    carried = dict(lowest)
    for _ in range(len(carried) + 1):
        before = dict(carried)
        for group, demand in zip(graph.groups, _demands(graph, before), strict=True):
            if group.carry is not None:
                carried[group.carry] = max(carried[group.carry], demand)
        if carried == before:
            return carried
    return None
