"""Orders a graph without recursion, since a chain of operations may be longer than Python's stack."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def postorder(roots: Sequence[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The roots and all that they need, depth first in the order given, each after what it needs."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    waiting = [iter(roots)]
    while waiting:
        for node in waiting[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                waiting.append(iter(needs(node)))
                break
        else:
            waiting.pop()
            if path:
                order.append(path.pop())
    return order
