"""Placement against exhaustive search."""

import math
import random

import pytest

from ringloom.compile.planning.placement import Node, place


def random_graph(rng, size, top):
    nodes = []
    for number in range(size):
        weight, width = rng.choice([0.1, 1, 5]), rng.choice([1, 1, 2, 4])
        seconds = [weight * (level + 2) ** 1.5 for level in range(top + 1)]
        floors = rng.choice([(0,), (0,), (1,), (0, 1), (0, 2)]) if rng.random() < 0.9 else ()
        bootstrap = {floor: [width * (80 - 9 * floor + 4 * level) for level in range(top + 1)] for floor in floors}
        if number == 0:
            nodes.append(Node((), 0, seconds, rng.randint(1, top), 0, bootstrap))
        else:
            operands = (rng.randrange(max(number - 2, 0), number), *rng.sample(range(number), rng.randint(0, 1)))
            nodes.append(Node(operands, rng.choice([0, 1, 1, 2]), seconds, top, int(rng.random() < 0.1), bootstrap))
    return nodes


def exhaustive(nodes):
    """Tries every level for every node, and every level to bootstrap it to, from the inputs onward."""
    best = math.inf

    def extend(offered, seconds):
        nonlocal best
        if seconds >= best:
            return
        if len(offered) == len(nodes):
            best = seconds
            return
        node = nodes[len(offered)]
        for level in range(node.floor, min([node.ceiling, *(offered[o] - node.levels for o in node.operands)]) + 1):
            extend([*offered, level], seconds + node.seconds[level])
            for row in (row for floor, row in node.bootstrap.items() if floor <= level):
                for restored in range(level + 1, len(row)):
                    extend([*offered, restored], seconds + node.seconds[level] + row[restored])

    extend([], 0.0)
    return best


def checked_seconds(nodes, placement):
    total = 0.0
    for number, (node, level) in enumerate(zip(nodes, placement.levels, strict=True)):
        assert node.floor <= level <= node.ceiling
        for operand in node.operands:
            assert placement.restored.get(operand, placement.levels[operand]) >= level + node.levels
        total += node.seconds[level]
        if number in placement.restored:
            total += min(row[placement.restored[number]] for floor, row in node.bootstrap.items() if floor <= level)
    return total


def test_placement_is_within_five_percent_of_exhaustive_search():
    rng, bootstrapped = random.Random(1), 0
    for _ in range(80):
        nodes = random_graph(rng, rng.randint(4, 9), 3)
        placement, best = place(nodes), exhaustive(nodes)
        if placement is None:
            assert best == math.inf
            continue
        assert checked_seconds(nodes, placement) == pytest.approx(placement.seconds)
        assert best * 0.999999 <= placement.seconds <= best * 1.05
        bootstrapped += bool(placement.restored)
    assert bootstrapped > 40


def chain(length, top, bootstrap):
    seconds = [level + 1.0 for level in range(top + 1)]
    return [Node((n - 1,) if n else (), int(n > 0), seconds, top, 0, {0: bootstrap}) for n in range(length + 1)]


def test_a_long_chain_takes_the_fewest_bootstraps():
    nodes = chain(1200, 12, [500.0 + level for level in range(13)])
    placement = place(nodes)
    assert len(placement.restored) == 99
    assert checked_seconds(nodes, placement) == pytest.approx(placement.seconds)


def test_a_bootstrap_restores_only_the_levels_that_are_used():
    placement = place(chain(14, 12, [500.0 + 30 * level for level in range(13)]))
    assert list(placement.restored.values()) == [2]


def test_a_graph_too_deep_has_no_placement():
    nodes = chain(5, 4, [])
    assert place(nodes) is None


def test_a_wide_random_graph_gets_a_valid_placement():
    nodes = [
        Node(n.operands, n.levels, n.seconds, 9, 0, {0: [90.0] * 10}) for n in random_graph(random.Random(2), 200, 9)
    ]
    placement = place(nodes)
    assert checked_seconds(nodes, placement) == pytest.approx(placement.seconds)
