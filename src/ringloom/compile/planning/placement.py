"""Chooses the level of each node of a graph, and the values to bootstrap, for the least time.

A *level* counts the rescalings that a value can still take. Every operation is cheapest at the lowest level that its
users accept, so a search that runs from the results to the inputs has one thing to choose: which users of a value
take a bootstrapped copy of it. Its state is the set of levels demanded of each live value. On a chain this is the
shortest path of Orion (Ebel, Garimella and Reagen 2025); on any other graph a beam keeps the states few.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SEARCH_STEPS = 60_000
_WIDTHS = range(12, 257)


@dataclass(frozen=True)
class Node:
    """An operation, or several that share their levels. `operands` number earlier nodes.

    It uses up `levels`, and takes `seconds[l]` to leave a result at level l, where floor <= l <= ceiling.
    `bootstrap[l]` is the time to restore that result to level l; it is empty where that is not allowed.
    """

    operands: tuple[int, ...]
    levels: int
    seconds: Sequence[float]
    ceiling: int
    floor: int = 0
    bootstrap: Sequence[float] = ()


@dataclass(frozen=True)
class Placement:
    """The level of each node's result, and the level of the bootstrapped copy of those that have one."""

    levels: tuple[int, ...]
    restored: dict[int, int]
    seconds: float


class _Choice(NamedTuple):
    level: int
    restored: int | None
    later: "_Choice | None"


class _Path(NamedTuple):
    """`owed` estimates the bootstraps that the open demands will cause, so that unlike paths can be ranked."""

    seconds: float
    owed: float
    choices: _Choice | None


def place(nodes: Sequence[Node]) -> Placement | None:
    """The cheapest placement found, or None if there is none."""
    reach = _highest_levels(nodes)
    if any(level < node.floor for level, node in zip(reach, nodes, strict=True)):
        return None
    width = min(max(_SEARCH_STEPS // max(len(nodes), 1), _WIDTHS.start), _WIDTHS[-1])
    price = [node.bootstrap[-1] / len(node.bootstrap) if node.bootstrap else 0.0 for node in nodes]
    for number, node in enumerate(nodes):
        price[number] = price[number] or max((price[operand] for operand in node.operands), default=0.0)

    # A state has a bit mask of demanded levels for each entry of `live`.
    live: list[int] = []
    paths: dict[tuple[int, ...], _Path] = {(): _Path(0.0, 0.0, None)}
    for number in reversed(range(len(nodes))):
        node = nodes[number]
        own = live.index(number) if number in live else None
        if own is not None:
            del live[own]
        added = [operand for operand in dict.fromkeys(node.operands) if operand not in live]
        live += added
        columns = [(live.index(operand), price[operand]) for operand in set(node.operands)]
        extended: dict[tuple[int, ...], _Path] = {}
        for state, path in paths.items():
            others = [*state, *[0] * len(added)]
            demands = 0 if own is None else others.pop(own)
            settled = path.owed - price[number] * _highest(demands)
            for level, restored in _options(node, demands, reach[number]):
                seconds = path.seconds + node.seconds[level] + (0.0 if restored is None else node.bootstrap[restored])
                masks, owed = others.copy(), settled
                for column, each in columns:
                    owed += each * max(level + node.levels - _highest(masks[column]), 0)
                    masks[column] |= 1 << level + node.levels
                key = tuple(masks)
                if key not in extended or seconds < extended[key].seconds:
                    extended[key] = _Path(seconds, owed, _Choice(level, restored, path.choices))
        paths = _prune(extended, width)
    return _unwind(paths[()])


def depth_needed(nodes: Sequence[Node]) -> int:
    """The levels that the longest path uses up, without bootstrapping."""
    used: list[int] = []
    for node in nodes:
        used.append(node.levels + max((used[operand] for operand in node.operands), default=0))
    return max((level + node.floor for level, node in zip(used, nodes, strict=True)), default=0)


def _highest_levels(nodes: Sequence[Node]) -> list[int]:
    """The highest level that each node can leave. A choice within these bounds never leads to a dead end."""
    reach: list[int] = []
    offered: list[int] = []
    for node in nodes:
        reach.append(min([node.ceiling, *(offered[operand] - node.levels for operand in node.operands)]))
        offered.append(max(reach[-1], len(node.bootstrap) - 1))
    return reach


def _highest(demands: int) -> int:
    return max(demands.bit_length() - 1, 0)


def _options(node: Node, demands: int, reach: int) -> list[tuple[int, int | None]]:
    """(level, restored level): the users that demand more than `level` take the bootstrapped copy."""
    top = max(_highest(demands), node.floor)
    options: list[tuple[int, int | None]] = [(top, None)] if top <= reach else []
    if top < len(node.bootstrap):
        lower = range(node.floor, min(top, reach + 1))
        options += [(level, top) for level in lower if level == node.floor or demands >> level & 1]
    return options


def _prune(paths: dict[tuple[int, ...], _Path], width: int) -> dict[tuple[int, ...], _Path]:
    """The `width` most promising paths, and the best one for each highest demand, as `owed` is only an estimate."""
    if len(paths) <= width:
        return paths
    ranked = heapq.nsmallest(4 * width, paths.items(), key=lambda item: item[1].seconds + item[1].owed)
    leaders = {_highest(max(state)): (state, path) for state, path in reversed(ranked)}
    return dict([*ranked[:width], *leaders.values()])


def _unwind(path: _Path) -> Placement:
    levels: list[int] = []
    restored = {}
    choice = path.choices
    while choice is not None:
        if choice.restored is not None:
            restored[len(levels)] = choice.restored
        levels.append(choice.level)
        choice = choice.later
    return Placement(tuple(levels), restored, path.seconds)
