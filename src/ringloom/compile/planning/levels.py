"""Gives each vertex of a level graph its level under one configuration, the carried ones included."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from ringloom.ckks.parameters.config import CkksConfig
from ringloom.compile.checks.guard import is_evidence
from ringloom.compile.packing.lowerings import Recipes
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import Carry, LevelGraph, Vertex
from ringloom.compile.planning.noise import can_bootstrap, lowest_level
from ringloom.compile.planning.placement import Node, Placement, place
from ringloom.compile.tensor.values import layout_of
from ringloom.ir.dialects import logical

# So many levels are tried for the values that a loop carries, evenly spaced. Each then falls to what is used of it.
_CARRIED_LEVELS = 4


@dataclass(frozen=True)
class Levels:
    """A placement on a graph's vertices, the level of each carry, and the depth of the inputs that were fixed."""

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
        self.graph, self._vertices, config = graph, graph.vertices, costs.config
        self.top, self._input_depths = config.max_depth, input_depths
        self._fixed = {position: self.top - depth for position, depth in input_depths.items()}
        self._floors = [
            0 if vertex.result is None else lowest_level(config, vertex.magnitude) for vertex in graph.vertices
        ]
        self.lowest = dict.fromkeys(graph.carries, 0)
        for vertex, floor in zip(graph.vertices, self._floors, strict=True):
            if vertex.carry is not None:
                fixed = 0 if vertex.argument is None else self._fixed.get(vertex.argument, 0)
                self.lowest[vertex.carry] = max(self.lowest[vertex.carry], floor, fixed)
        self._pinned = {vertex.carry for vertex in graph.vertices if vertex.argument in self._fixed}
        self.free = [carry for carry in graph.carries if carry not in self._pinned]
        self._seconds = [_seconds(vertex, graph.recipes, costs) for vertex in graph.vertices]
        restoring = cache(partial(_bootstrap_seconds, costs))
        self._bootstrap = [
            restoring(vertex.times, vertex.count, vertex.period)
            if may_bootstrap and _restorable(vertex, config)
            else []
            for vertex in graph.vertices
        ]
        self._solved: dict[tuple[int, ...], Levels | None] = {}

    def solve(self, carried: Mapping[Carry, int]) -> Levels | None:
        """The placement with these carried levels, each then lowered to what its users take of it."""
        if any(level > self.top or (c in self._pinned and level != self.lowest[c]) for c, level in carried.items()):
            return None
        key = tuple(carried[carry] for carry in self.lowest)
        if key not in self._solved:
            placement = place([self._node(number, carried) for number in range(len(self._vertices))])
            best = self._solved[key] = None if placement is None else Levels(placement, carried, self._input_depths)
            if placement is not None and (used := self._used(placement)) != carried:
                self._solved[key] = self.better(self.solve(used), best)
        return self._solved[key]

    @staticmethod
    def better(first: Levels | None, second: Levels | None) -> Levels | None:
        return min(filter(None, (first, second)), key=lambda levels: levels.placement.seconds, default=None)

    def _node(self, number: int, carried: Mapping[Carry, int]) -> Node:
        vertex, floor = self._vertices[number], self._floors[number]
        ceiling = self.top if vertex.argument is None else self._fixed.get(vertex.argument, self.top)
        if vertex.carry is not None:
            floor, ceiling = (0, carried[vertex.carry]) if vertex.values else (carried[vertex.carry], self.top)
        ceiling = min(ceiling, self.top - vertex.levels)
        return Node(vertex.operands, vertex.levels, self._seconds[number], ceiling, floor, self._bootstrap[number])

    def _used(self, placement: Placement) -> dict[Carry, int]:
        used = dict(self.lowest)
        for vertex, level in zip(self._vertices, placement.levels, strict=True):
            if vertex.carry is not None and vertex.values:
                used[vertex.carry] = max(used[vertex.carry], level)
        return used


def _seconds(vertex: Vertex, recipes: Recipes, costs: Costs) -> list[float]:
    """By the level of the results."""
    depths = range(costs.config.max_depth - vertex.levels, -1, -1)
    if isinstance(vertex.op, logical.Bootstrap):
        return [vertex.times * costs.bootstraps(vertex.count, vertex.period, depth) for depth in depths]
    return [
        vertex.times * costs.operation(vertex.op, recipes[vertex.op], depth) if vertex.op else 0.0 for depth in depths
    ]


def _restorable(vertex: Vertex, config: CkksConfig) -> bool:
    if not vertex.values or is_evidence(vertex.values[0]) or layout_of(vertex.values[0]).digits:
        return False
    return can_bootstrap(config, vertex.magnitude, vertex.sensitivity)


def _bootstrap_seconds(costs: Costs, times: int, count: int, period: int) -> list[float]:
    return [times * costs.bootstraps(count, period, depth) for depth in range(costs.config.max_depth, -1, -1)]


def _demands(graph: LevelGraph, carried: Mapping[Carry, int]) -> list[int]:
    """The level that each vertex has to have when nothing is bootstrapped."""
    demands = [carried[vertex.carry] if vertex.carry and not vertex.values else 0 for vertex in graph.vertices]
    for number in reversed(range(len(demands))):
        vertex = graph.vertices[number]
        for operand in vertex.operands:
            demands[operand] = max(demands[operand], demands[number] + vertex.levels)
    return demands


def _least_carried_levels(graph: LevelGraph, lowest: Mapping[Carry, int]) -> dict[Carry, int] | None:
    """The least fixed point of the demands on the carries. It exists unless a cycle among them uses up a level."""
    carried = dict(lowest)
    for _ in range(len(carried) + 1):
        before = dict(carried)
        for vertex, demand in zip(graph.vertices, _demands(graph, before), strict=True):
            if vertex.carry is not None:
                carried[vertex.carry] = max(carried[vertex.carry], demand)
        if carried == before:
            return carried
    return None
