"""Orders a graph without recursion, since a chain of operations may be longer than Python's stack."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def postorder(roots: Sequence[Node], needs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The roots and all that they need, depth first in the order given, each after what it needs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((other, False) for other in reversed(list(needs(node))))]
    return order
