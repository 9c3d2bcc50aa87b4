"""Chooses the layouts of a whole program by cost: a beam search along it, then local improvement.

Tensors that elementwise operations join form one node and share a layout. Linear maps are the edges. A
contraction is a node that takes a `Scheme` in place of a layout, with edges that convert its operands and its result.

Each node's candidates are its axes in several orders and tilings, and whatever leaves in place the axes that a
neighbouring map walks in step. A beam search goes along the program and prices each map from a sample of its entries;
then each node in turn takes a cheaper candidate if it has one. The weights, in `compile/packing/costs.py`, count
rotations, products, levels, keys and the ciphertexts to be sent. The search is a heuristic, and the same program always
gets the same layouts.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import xor
from typing import Any, NamedTuple

from ringloom.ckks.layout import Layout
from ringloom.compile.packing import costs
from ringloom.compile.packing.candidates import layouts_after, layouts_before, plain_layouts
from ringloom.compile.packing.gathers import useful_gather
from ringloom.compile.packing.products import Scheme, Schemes
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.sheared import ShearedSchemes
from ringloom.compile.packing.sliding import sliding_layouts
from ringloom.compile.tensor.maps.linear_map import LinearMap

# The partial choices that the beam search keeps after each node.
_BEAM = 6
# The most rounds of local improvement.
_ROUNDS = 2


@dataclass
class LayoutNode:
    """`work` is the cost for each ciphertext, and `polynomial_work` the part of it that may need a bootstrap.

    A contraction has `schemes`, and its `work` is how often it runs.
    """

    shape: tuple[int, ...]
    work: float = 0.0
    polynomial_work: float = 0.0
    is_result: bool = False
    fixed: Layout | None = None
    schemes: Schemes | ShearedSchemes | None = None


@dataclass(frozen=True)
class Edge:
    """A map between two nodes, which runs `rounds` times. It `may_overflow` if its users clear unused slots.

    At a contraction, `port` is the number of the operand, or 2 for the result.
    """

    source: int
    target: int
    linear: LinearMap
    rounds: float = 1.0
    may_overflow: bool = False
    port: int = 0

    def other(self, node: int) -> int:
        return self.source if node == self.target else self.target

    def at(self, end: "_Option") -> tuple[LinearMap, Layout]:
        """The map, and the layout at one of its ends."""
        return (end.maps[self.port], end.layouts[self.port]) if isinstance(end, Scheme) else (self.linear, end)


_Option = Layout | Scheme


class _State(NamedTuple):
    """A point of the beam. `live` has the nodes with a neighbour still to be placed, and `earlier` links to the others.

    `key` is a hash of `live`, and `outlook` about the least that the maps out of it will cost.
    """

    total: float
    live: dict[int, _Option]
    earlier: tuple[Any, ...] = ()
    key: int = 0
    outlook: float = 0.0


def choose_layouts(nodes: Sequence[LayoutNode], edges: Sequence[Edge], router: Router) -> list[Any]:
    """A layout or a scheme for each node. Nodes come in the order in which the program first makes their values."""
    search = _Search(nodes, edges, router)
    layouts = search.improve(search.sweep())
    return [layouts[node] for node in range(len(nodes))]


class _Search:
    def __init__(self, nodes: Sequence[LayoutNode], edges: Sequence[Edge], router: Router) -> None:
        self._nodes, self._router, self._slots = nodes, router, router.keys.slots
        self._edges: list[list[Edge]] = [[] for _ in nodes]
        self._between: dict[frozenset[int], list[Edge]] = defaultdict(list)
        for edge in edges:
            self._between[ends := frozenset((edge.source, edge.target))].append(edge)
            for node in ends:
                self._edges[node].append(edge)
        made = {edge.target for edge in edges}
        self._free_inputs = {edge.source for edge in edges if not (edge.source in made or nodes[edge.source].fixed)}
        self._gather = cache(useful_gather)
        self._cheapest, self._cost_after = cache(self._find_cheapest), cache(self._find_cost_after)

    def sweep(self) -> dict[int, _Option]:
        """The beam search, node by node. An input that the client packs freely comes after its first user, to suit
        that.
        """
        order: list[list[int]] = []
        placed: set[int] = set()
        for node in range(len(self._nodes)):
            if node not in self._free_inputs:
                sources = dict.fromkeys(edge.source for edge in self._edges[node] if edge.source in self._free_inputs)
                order.append([node, *(source for source in sources if source not in placed)])
                placed.update(order[-1])

        beam = [_State(0.0, {})]
        done: set[int] = set()
        waiting = [{edge.other(node) for edge in edges} | {node} for node, edges in enumerate(self._edges)]
        for group in order:
            beam = [state for old in beam for state in self._extend(old, group[0])]
            for node in group[1:]:
                keep = 1 if len(self._edges[node]) == 1 else 3
                beam = [state for old in beam for state in self._extend(old, node)[:keep]]
                beam = sorted(beam, key=lambda state: state.total)[: 4 * _BEAM]
            met = [edge for node in group for edge in self._edges[node] if edge.target == node and edge.source in done]
            done.update(group)
            ahead = [edge for node in group for edge in self._edges[node] if edge.target not in done]
            touched = {*group, *(edge.other(node) for node in group for edge in self._edges[node])}
            for node in touched:
                waiting[node].difference_update(group)
            closed = [node for node in touched if not waiting[node]]
            best: dict[int, _State] = {}
            for state in sorted(beam, key=lambda state: state.total):
                key = reduce(xor, (hash((node, state.live[node])) for node in (*group, *closed)), state.key)
                if key not in best and len(best) < 4 * _BEAM:
                    change = self._outlook(ahead, state.live) - self._outlook(met, state.live)
                    outlook = state.outlook if math.isinf(state.outlook) else state.outlook + change
                    earlier = {node: state.live.pop(node) for node in closed}, state.earlier
                    best[key] = _State(state.total, state.live, earlier, key, outlook)
            beam = sorted(best.values(), key=lambda state: state.total + state.outlook)[:_BEAM]
        layouts, link = beam[0].live, beam[0].earlier
        while link:
            layouts |= link[0]
            link = link[1]
        return layouts

    def improve(self, layouts: dict[int, _Option]) -> dict[int, _Option]:
        for _ in range(_ROUNDS):
            before = dict(layouts)
            for node in reversed(range(len(self._nodes))):
                options = dict.fromkeys([layouts[node], *self._candidates(node, layouts)])
                layouts[node] = self._rank(node, options, layouts)[0][1]
            if layouts == before:
                break
        return layouts

    def _outlook(self, edges: Iterable[Edge], layouts: Mapping[int, _Option]) -> float:
        """About the least that these maps will cost, with the tensors that they make."""
        return sum(self._cheapest(edge, layouts[edge.source]) for edge in edges)

    def _find_cheapest(self, edge: Edge, source: _Option) -> float:
        plain = self._router.without_gather(*edge.at(source))
        fixed = self._nodes[edge.target].fixed
        options: set[_Option] = {fixed} if fixed else set(layouts_after(*plain, self._slots)) if plain else set()
        if schemes := self._nodes[edge.target].schemes:
            options = set(schemes.beside([(edge.port, edge.at(source)[1])], has_inputs=False))
        return min((self._cost_after(edge.source, source, edge.target, each) for each in options), default=math.inf)

    def _find_cost_after(self, before: int, source: _Option, node: int, layout: _Option) -> float:
        edges = self._between[frozenset((before, node))] + self._between[frozenset((node,))]
        return self._cost(node, layout, {before: source}, edges)

    def _extend(self, state: _State, node: int) -> list[_State]:
        ranked = self._rank(node, dict.fromkeys(self._candidates(node, state.live)), state.live)
        return [state._replace(total=state.total + cost, live=state.live | {node: layout}) for cost, layout in ranked]

    def _rank(
        self, node: int, options: Iterable[_Option], layouts: Mapping[int, _Option]
    ) -> list[tuple[float, _Option]]:
        edges = self._edges[node]
        return sorted(((self._cost(node, each, layouts, edges), each) for each in options), key=lambda pair: pair[0])

    def _cost(self, node: int, layout: _Option, layouts: Mapping[int, _Option], edges: Iterable[Edge]) -> float:
        """The cost of a node in this layout, and of its `edges` to the nodes that have a layout already."""
        facts = self._nodes[node]
        if isinstance(layout, Scheme):
            cost = facts.work * layout.work
        else:
            cost = layout.count * (facts.work + costs.PERIOD_BIT * len(layout.bits) * facts.polynomial_work)
        for edge in edges:
            source, target = (layout if end == node else layouts.get(end) for end in (edge.source, edge.target))
            if source and target:
                (first, start), (second, end) = edge.at(source), edge.at(target)
                linear = first if isinstance(source, Scheme) else second
                cost += edge.rounds * self._router.cost(linear, start, end, edge.may_overflow)
        return cost

    def _candidates(self, node: int, layouts: Mapping[int, _Option]) -> Iterator[_Option]:
        facts = self._nodes[node]
        if facts.fixed:
            yield facts.fixed
            return
        if facts.schemes:
            ends = ((edge.port, layouts.get(edge.other(node))) for edge in self._edges[node])
            has_inputs = any(edge.other(node) in self._free_inputs for edge in self._edges[node])
            yield from facts.schemes.beside(((port, end) for port, end in ends if isinstance(end, Layout)), has_inputs)
            return
        beside = [(each, edge.port) for edge in self._edges[node] if (each := self._nodes[edge.other(node)].schemes)]
        for schemes, port in beside:
            yield from schemes.dense_layouts(port)
        # Padding several axes can multiply the ciphertexts, and such a layout is slow even to estimate.
        most = 8 * math.ceil(math.prod(facts.shape) / self._slots) + 64
        plain = () if beside else plain_layouts(facts.shape, self._slots)
        yield from (layout for layout in plain if layout.count <= most)
        for edge in self._edges[node]:
            if edge.source == edge.target:
                continue
            if edge.target == node:
                yield from sliding_layouts(edge.linear, self._slots)
            if edge.target == node and edge.source in layouts:
                if ungathered := self._router.without_gather(*edge.at(layouts[edge.source])):
                    yield from layouts_after(*ungathered, self._slots)
            elif edge.target == node and edge.source in self._free_inputs:
                for source in plain_layouts(edge.linear.input_shape, self._slots):
                    yield next(layouts_after(edge.linear, source, self._slots))
            elif edge.source == node and edge.target in layouts:
                linear, target = edge.at(layouts[edge.target])
                yield from layouts_before(linear, target, self._slots)
                yield from self._gathered(node, edge, target)

    def _gathered(self, node: int, edge: Edge, target: Layout) -> Iterator[Layout]:
        facts = self._nodes[node]
        if len(self._edges[node]) == 1 and not facts.is_result and (gather := self._gather(edge.linear)):
            gathered = self._router.gathered(edge.linear, gather)
            for layout in layouts_before(gathered, target, self._slots) if gathered else ():
                yield replace(layout, shape=facts.shape, gather=gather)
