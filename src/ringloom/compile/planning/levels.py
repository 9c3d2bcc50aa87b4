"""Gives each vertex of a level graph its level under one configuration, the carried ones included."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ringloom.compile.packing.lowerings import Recipes
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.graph import Carry, LevelGraph, Vertex
from ringloom.compile.planning.noise import lowest_level
from ringloom.compile.planning.placement import Node, Placement, place
from ringloom.compile.planning.sites import Site
from ringloom.ir.dialects import logical

# So many levels are tried for the values that a loop carries, evenly spaced. Each then falls to what is used of it.
_CARRIED_LEVELS = 4


Prices = Mapping[int, Mapping[int, Sequence[float]]]
"""`Node.bootstrap`, by the number of each vertex that is a bootstrap or may get one."""


@dataclass(frozen=True)
class Levels:
    """A placement on a graph's vertices, the level of each carry, and the depth of the inputs that were fixed.

    `sites` has the bootstrap of each vertex that is one or gets one, and `price` is that of their shares' squares.
    """

    placement: Placement
    carried: Mapping[Carry, int]
    input_depths: Mapping[int, int]
    sites: Mapping[int, Site] = field(default_factory=dict)
    price: float = 0.0

    @property
    def share(self) -> float:
        return math.hypot(*(site.share for site in self.sites.values()))


def depth_without_bootstrapping(graph: LevelGraph) -> int | None:
    """The levels that a graph needs, or None when each round of a loop or feedback step uses up more of them."""
    floors = [0] * len(graph.vertices)
    carried = _least_carried_levels(graph, dict.fromkeys(graph.carries, 0), floors)
    return None if carried is None or graph.has_bootstraps else max(_demands(graph, carried, floors), default=0)


class LevelSearch:
    """`input_depths` holds the inputs whose depth is fixed already."""

    def __init__(self, graph: LevelGraph, costs: Costs, input_depths: Mapping[int, int]) -> None:
        self._graph, self._vertices, config = graph, graph.vertices, costs.config
        self._top, self._input_depths, self._bootstraps = config.max_depth, input_depths, bool(config.precision_bits)
        self._fixed = {position: self._top - depth for position, depth in input_depths.items()}
        self._floors = [
            0 if vertex.result is None else lowest_level(config, vertex.magnitude) for vertex in graph.vertices
        ]
        self._lowest = dict.fromkeys(graph.carries, 0)
        for vertex, floor in zip(graph.vertices, self._floors, strict=True):
            if vertex.carry is not None:
                fixed = 0 if vertex.argument is None else self._fixed.get(vertex.argument, 0)
                self._lowest[vertex.carry] = max(self._lowest[vertex.carry], floor, fixed)
        self._pinned = {vertex.carry for vertex in graph.vertices if vertex.argument in self._fixed}
        self._seconds = [_seconds(vertex, graph.recipes, costs) for vertex in graph.vertices]
        self._given = {
            number: graph.demand_of[vertex.op, 0]
            for number, vertex in enumerate(graph.vertices)
            if isinstance(vertex.op, logical.Bootstrap)
        }
        self.typical_seconds = sum(each[len(each) // 2] for each in self._seconds if each)

    def best(self, prices: Prices) -> Levels | None:
        """The cheapest levels found, or None. It adds to the bootstraps of a program only if those do not suffice."""
        if not all(prices.get(number) for number in self._given):
            return None
        for number, demand in self._given.items():
            self._floors[demand] = max(self._floors[demand], floor := min(prices[number]))
            self._seconds[number] = list(prices[number][floor])
        others = {number: rows for number, rows in prices.items() if number not in self._given}
        return (self._best({}) if self._given and others else None) or self._best(others)

    def sites(self, levels: Levels) -> dict[int, tuple[int, int]]:
        """The levels before and after each bootstrap."""
        own = levels.placement.levels
        given = {number: (own[demand], own[number]) for number, demand in self._given.items()}
        return given | {number: (own[number], level) for number, level in levels.placement.restored.items()}

    def _best(self, prices: Prices) -> Levels | None:
        self._prices, self._solved = prices, dict[tuple[int, ...], Levels | None]()
        best = self._solve(_least_carried_levels(self._graph, self._lowest, self._floors) or self._lowest)
        if not self._bootstraps:
            return best
        best, free = self._better(best, self._solve(self._lowest)), [c for c in self._lowest if c not in self._pinned]
        # A carry at the level from which it is bootstrapped is worth a try too.
        tries = {self._top * part // _CARRIED_LEVELS for part in range(1, _CARRIED_LEVELS + 1)}
        tries |= {min(rows) for number, rows in prices.items() if rows and self._vertices[number].carry}
        for owner in dict.fromkeys(carry.owner for carry in free):
            own, start = [carry for carry in free if carry.owner is owner], best.carried if best else self._lowest
            for level in sorted(tries):
                levels = {carry: max(level, self._lowest[carry]) for carry in own}
                best = self._better(best, self._solve({**start, **levels}))
        return best

    def _solve(self, carried: Mapping[Carry, int]) -> Levels | None:
        """The placement with these carried levels, each then lowered to what its users take of it."""
        if any(level > self._top or (c in self._pinned and level != self._lowest[c]) for c, level in carried.items()):
            return None
        key = tuple(carried[carry] for carry in self._lowest)
        if key not in self._solved:
            placement = place([self._node(number, carried) for number in range(len(self._vertices))])
            best = self._solved[key] = None if placement is None else Levels(placement, carried, self._input_depths)
            if placement is not None and (used := self._used(placement)) != carried:
                self._solved[key] = self._better(self._solve(used), best)
        return self._solved[key]

    @staticmethod
    def _better(first: Levels | None, second: Levels | None) -> Levels | None:
        return min(filter(None, (first, second)), key=lambda levels: levels.placement.seconds, default=None)

    def _node(self, number: int, carried: Mapping[Carry, int]) -> Node:
        vertex, floor = self._vertices[number], self._floors[number]
        ceiling = self._top if vertex.argument is None else self._fixed.get(vertex.argument, self._top)
        if vertex.carry is not None:
            floor, ceiling = (0, carried[vertex.carry]) if vertex.values else (carried[vertex.carry], self._top)
        ceiling = min(ceiling, len(self._seconds[number]) - 1)
        return Node(vertex.operands, vertex.levels, self._seconds[number], ceiling, floor, self._prices.get(number, {}))

    def _used(self, placement: Placement) -> dict[Carry, int]:
        used = dict(self._lowest)
        for vertex, level in zip(self._vertices, placement.levels, strict=True):
            if vertex.carry is not None and vertex.values:
                used[vertex.carry] = max(used[vertex.carry], level)
        return used


def _seconds(vertex: Vertex, recipes: Recipes, costs: Costs) -> list[float]:
    """By the level of the results."""
    depths = range(costs.config.max_depth - vertex.levels, -1, -1)
    return [
        vertex.times * costs.operation(vertex.op, recipes[vertex.op], depth) if vertex.op else 0.0 for depth in depths
    ]


def _demands(graph: LevelGraph, carried: Mapping[Carry, int], floors: Sequence[int]) -> list[int]:
    """The level that each vertex has to have when nothing is bootstrapped."""
    demands = [
        carried[vertex.carry] if vertex.carry and not vertex.values else floor
        for vertex, floor in zip(graph.vertices, floors, strict=True)
    ]
    for number in reversed(range(len(demands))):
        vertex = graph.vertices[number]
        for operand in vertex.operands:
            demands[operand] = max(demands[operand], demands[number] + vertex.levels)
    return demands


def _least_carried_levels(
    graph: LevelGraph, lowest: Mapping[Carry, int], floors: Sequence[int]
) -> dict[Carry, int] | None:
    """The least fixed point of the demands on the carries. It exists unless a cycle among them uses up a level."""
    carried = dict(lowest)
    for _ in range(len(carried) + 1):
        before = dict(carried)
        for vertex, demand in zip(graph.vertices, _demands(graph, before, floors), strict=True):
            if vertex.carry is not None:
                carried[vertex.carry] = max(carried[vertex.carry], demand)
        if carried == before:
            return carried
    return None
