"""Chooses the level of each node of a graph, and the values to bootstrap, for the least time.

A *level* counts the rescalings that a value can still take. Every operation is cheapest at the lowest level that its
users accept, so a search that runs from the results to the inputs has one thing to choose: which users of a value
take a bootstrapped copy of it. Its state is the set of levels demanded of each live value. On a chain this is the
shortest path of Orion (Ebel, Garimella and Reagen 2025); on any other graph a beam keeps the states few.

The beam has up to 128 states, and the tests hold it to 5% of exhaustive search on small random graphs. The rules:

- An input is encrypted at the level that it needs, and a result leaves at the lowest with room for it (smaller files
  and keys).
- A bootstrap restores only the levels that are used before the next (less time).
- Two ciphertexts of one tensor share a bootstrap, as its real and imaginary part (they share its transforms).
- A tensor that repeats in the slots gets a sparse bootstrap (shorter transforms).
- A bootstrap's price includes its noise, so a delicate value gets a precise one or none (`sites` has the prices).
- Nothing is bootstrapped inside a polynomial or a linear map (partial sums have no tight bound).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from ringloom.support.bits import lowest_bit

# A beam's width times the number of nodes, and its largest width. They bound the time of one placement, of which the
# search makes many. The second pair is for deep models, whose plans gain 1 to 3% from it.
_BEAMS = ((30_000, 128), (100_000, 48))
_LEAST_WIDTH = 12


@dataclass(frozen=True)
class Node:
    """An operation, or several that share their levels. `operands` number earlier nodes.

    It uses up `levels`, and takes `seconds[l]` to leave a result at level l, where floor <= l <= ceiling.
    `bootstrap[f][l]` is the price of restoring that result to level l, if it has level f or more.
    """

    operands: tuple[int, ...]
    levels: int
    seconds: Sequence[float]
    ceiling: int
    floor: int = 0
    bootstrap: Mapping[int, Sequence[float]] = field(default_factory=dict)

    def restoring(self, level: int) -> Sequence[float]:
        """The prices for a result at that level."""
        return self.bootstrap.get(max((floor for floor in self.bootstrap if floor <= level), default=-1), ())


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
    """`demands` has a bit mask of levels for each live value. `owed` estimates the time that they will still cost, so
    that unlike paths can be ranked."""

    demands: list[int]
    seconds: float
    owed: float
    choices: _Choice | None


def place(nodes: Sequence[Node]) -> Placement | None:
    """The cheapest placement found, or None if there is none."""
    reach = _highest_levels(nodes)
    if any(level < node.floor for level, node in zip(reach, nodes, strict=True)):
        return None
    width = max(_LEAST_WIDTH, *(min(steps // max(len(nodes), 1), most) for steps, most in _BEAMS))
    outlooks = _outlooks(nodes, reach)
    # A fresh input meets any demand for free, so the search need not tell its demands apart.
    top = max((node.ceiling + node.levels for node in nodes), default=0)
    free = {n for n, node in enumerate(nodes) if reach[n] == top and not (node.operands or any(node.seconds))}

    live: list[int] = []
    paths = [_Path([], 0.0, 0.0, None)]
    for number in reversed(range(len(nodes))):
        own = live.index(number) if number in live else None
        if own is not None:
            del live[own]
        operands = sorted(set(nodes[number].operands) - free)
        added = [operand for operand in operands if operand not in live]
        live += added
        columns = [(live.index(operand), outlooks[operand]) for operand in operands]
        step = _Step(nodes[number], reach[number], outlooks[number], own, len(added), columns, {})
        paths = _prune([extended for path in paths for extended in step.extend(path)], width)

    levels, restored = _unwind(paths[0])
    for node, level in zip(nodes, levels, strict=True):
        for operand in free.intersection(node.operands):
            levels[operand] = max(levels[operand], level + node.levels)
    return Placement(tuple(levels), restored, paths[0].seconds)


class _Step(NamedTuple):
    """A node's turn: it settles the demands in column `own`, and makes its own in `columns`, each with its outlook."""

    node: Node
    reach: int
    outlook: Sequence[float]
    own: int | None
    new_columns: int
    columns: Sequence[tuple[int, Sequence[float]]]
    known: dict[int, list[tuple[int, int | None, float]]]

    def extend(self, path: _Path) -> Iterator[_Path]:
        node, others = self.node, path.demands + [0] * self.new_columns
        demands = 0 if self.own is None else others.pop(self.own)
        if demands not in self.known:
            self.known[demands] = _options(node, demands, self.reach)
        rest = path.owed - self.outlook[_highest(demands)]
        for level, restored, seconds in self.known[demands]:
            masks, owed, needed = others.copy(), rest, level + node.levels
            for column, outlook in self.columns:
                if (more := outlook[needed] - outlook[_highest(masks[column])]) > 0:
                    owed += more
                masks[column] |= 1 << needed
            yield _Path(masks, path.seconds + seconds, owed, _Choice(level, restored, path.choices))


def _highest_levels(nodes: Sequence[Node]) -> list[int]:
    """The highest level that each node can leave. A choice within these bounds never leads to a dead end."""
    reach: list[int] = []
    offered: list[int] = []
    for node in nodes:
        reach.append(min([node.ceiling, *(offered[operand] - node.levels for operand in node.operands)]))
        offered.append(max(reach[-1], len(node.restoring(reach[-1])) - 1))
    return reach


def _outlooks(nodes: Sequence[Node], reach: Sequence[int]) -> list[list[float]]:
    """For each node and level, about how much more time it takes to supply that level than the lowest.

    It takes the graph for a tree, in which no two users share a value's work.
    """
    outlooks: list[list[float]] = []
    for node, top in zip(nodes, reach, strict=True):
        operands = [outlooks[operand] for operand in set(node.operands)]
        direct = {
            level: node.seconds[level] + sum(each[level + node.levels] for each in operands)
            for level in range(node.floor, top + 1)
        }
        least = [direct[max(level, node.floor)] for level in range(top + 1)]
        for floor, row in node.bootstrap.items():
            if (start := direct.get(max(floor, node.floor))) is not None:
                least = [min(pair) for pair in zip_longest(least, (start + each for each in row), fillvalue=math.inf)]
        outlooks.append([each - least[0] for each in least])
    return outlooks


def _highest(demands: int) -> int:
    return (demands >> 1).bit_length()


@lru_cache(maxsize=1 << 14)
def _extremes(demands: int) -> int:
    """The same number for all sets of demands that have the same highest and the same lowest level."""
    return 1 << demands.bit_length() | lowest_bit(demands)


def _options(node: Node, demands: int, reach: int) -> list[tuple[int, int | None, float]]:
    """(level, restored level, seconds): the users that demand more than `level` take the bootstrapped copy."""
    top = max(_highest(demands), node.floor)
    options: list[tuple[int, int | None, float]] = [(top, None, node.seconds[top])] if top <= reach else []
    for level in range(node.floor, min(top, reach + 1)) if node.bootstrap else ():
        if (level == node.floor or level in node.bootstrap or demands >> level & 1) and top < len(
            row := node.restoring(level)
        ):
            options.append((level, top, node.seconds[level] + row[top]))
    return options


def _prune(paths: list[_Path], width: int) -> list[_Path]:
    """Keeps the fastest of the paths that agree in the highest and the lowest demand on each value. Of those it keeps
    the `width` most promising, and the best for each highest demand, as `owed` is only an estimate."""
    unlike: dict[tuple[int, ...], _Path] = {}
    for path in paths:
        key = tuple(map(_extremes, path.demands))
        if key not in unlike or path.seconds < unlike[key].seconds:
            unlike[key] = path
    if len(unlike) <= width:
        return list(unlike.values())
    ranked = sorted(unlike.values(), key=lambda path: path.seconds + path.owed)
    leaders = {_highest(max(path.demands)): rank for rank, path in reversed(list(enumerate(ranked)))}
    return ranked[:width] + [ranked[rank] for rank in leaders.values() if rank >= width]


def _unwind(path: _Path) -> tuple[list[int], dict[int, int]]:
    levels: list[int] = []
    restored = {}
    choice = path.choices
    while choice is not None:
        if choice.restored is not None:
            restored[len(levels)] = choice.restored
        levels.append(choice.level)
        choice = choice.later
    return levels, restored
