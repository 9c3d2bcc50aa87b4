"""Gives in-place calls their meaning on immutable values, also where they write through a view."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg

from ringloom.compile.export.rules import Unsupported
from ringloom.compile.tensor.emitter import Traced

STATEFUL = (
    "the model changes one of its own buffers or weights, and a circuit remembers nothing from call to call; "
    "call model.eval(), or take the state as an input and return it"
)


def functional_form(op: OpOverload) -> OpOverload:
    """For an in-place operation, the one that returns the new value."""
    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        name = "__" + name[3:] + "_"
    if any(argument.is_out for argument in op._schema.arguments):
        raise Unsupported(f"{name} with out= is not supported; assign its result instead")
    if not op._schema.is_mutable or not name.endswith("_"):
        return op
    packet = getattr(torch.ops.aten, name[:-1], None)
    wanted = [str(argument.type) for argument in op._schema.arguments]
    for overload in (getattr(packet, each) for each in (packet.overloads() if packet else ())):
        if [str(argument.type) for argument in overload._schema.arguments] == wanted:
            return overload
    raise Unsupported(f"{name} is not supported; write it without changing a tensor in place")


class Mutations:
    """The values of a graph's nodes. A write goes to the tensor behind a view, and views are taken anew after it."""

    def __init__(
        self, values: dict[Node, Any], evaluate: Callable[[Node, "Mutations"], Any], weights: set[Node]
    ) -> None:
        self.values = values
        self.frozen: set[Node] = set()
        """The nodes from outside the loop that is being lowered."""
        self._evaluate, self._weights = evaluate, weights
        self._same: dict[Node, Node] = {}
        self._stale: set[Node] = set()

    def read(self, node: Node) -> Any:
        node = self._same.get(node, node)
        if node not in self.values:
            raise Unsupported("a value leaves the body of repeat other than through its state; return it in the state")
        if node in self._stale:
            self._stale.remove(node)
            self.values[node] = self._evaluate(node, self)
        return self.values[node]

    def write(self, node: Node, value: Any) -> None:
        """Records the new value of the first operand of an in-place call."""
        target = node.args[0]
        assert isinstance(target, Node)
        target = self._same.get(target, target)
        if _changes_view(node) or tuple(value.shape) != tuple(self.read(target).shape):
            self.values[node] = value
            return
        self._same[node] = target
        chain = [target]
        while (base := self._base(chain[-1])) is not None:
            chain.append(base)
        root = chain[-1]
        if root in self._weights:
            raise Unsupported(STATEFUL)
        if root in self.frozen:
            raise Unsupported("the body of repeat changes a tensor from outside in place; carry it in the state")
        self.values[root] = value if root is target else _scatter(self.read(root), self._positions(chain), value)
        pending = [root]
        while pending:
            base = pending.pop()
            names = [base, *(name for name, same in self._same.items() if same is base)]
            views = [user for name in names for user in name.users if user in self.values and self._base(user) is base]
            self._stale.update(views)
            pending += views

    def _base(self, node: Node) -> Node | None:
        """The node whose storage this one shares."""
        if node.op != "call_function" or not node.args or not isinstance(first := node.args[0], Node):
            return None
        base = self._same.get(first, first)
        if node.target is operator.getitem:
            return base if self._base(base) is not None else None
        if _changes_view(node):
            return base
        if not isinstance(node.target, OpOverload) or node.target._schema.is_mutable:
            return None
        name = node.target.overloadpacket.__name__
        if "dropout" in name:
            return base
        if not (node.target.is_view or name.startswith("unsafe_")) or name.startswith("lift_fresh"):
            return None
        meta = first.meta["val"]
        probe = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="meta")
        view = self._replay(node, probe)
        return base if isinstance(view, list | tuple) or view.untyped_storage() is probe.untyped_storage() else None

    def _replay(self, node: Node, first: Any) -> Any:
        def value(source: Node) -> Any:
            meta = source.meta.get("val")
            return (
                torch.empty(meta.shape, dtype=meta.dtype, device="meta")
                if isinstance(meta, Tensor)
                else self.read(source)
            )

        target: Any = node.target
        target = functional_form(target) if _changes_view(node) else target
        if getattr(target, "overloadpacket", None) is torch.ops.aten.to:
            return first if node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype else first.clone()
        return target(first, *map_arg(node.args[1:], value), **map_arg(node.kwargs, value))

    def _positions(self, chain: list[Node]) -> Tensor:
        """The row-major position in the root of each element of the view."""
        meta = chain[-1].meta["val"]
        positions = torch.empty_like(torch.empty_strided(meta.shape, meta.stride()), dtype=torch.int64)
        positions.copy_(torch.arange(positions.numel()).reshape(meta.shape))
        for node in reversed(chain[:-1]):
            positions = self._replay(node, positions)
        return positions


def _changes_view(node: Node) -> bool:
    """Whether it is a call like `t_` or `unsqueeze_`, whose result is a view of what its operand was."""
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _scatter(old: Traced | Tensor, positions: Tensor, new: Traced | Tensor) -> Traced | Tensor:
    source = torch.full(old.shape, -1)
    source.view(-1)[positions.flatten()] = torch.arange(positions.numel())
    kept = source < 0
    if isinstance(new, Traced):
        written: Traced | Tensor = new.gather(source)
    else:
        written = torch.where(kept, new.new_zeros(()), new.flatten()[source])
    if isinstance(old, Tensor):
        return written + torch.where(kept, old, old.new_zeros(()))
    return old * kept + written if kept.any() else written
