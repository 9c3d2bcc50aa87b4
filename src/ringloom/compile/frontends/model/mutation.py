"""Gives in-place calls their meaning on immutable values, also where they write through a view."""

import itertools
import operator
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ringloom.compile.frontends.model.rules.table import Complex, Unsupported
from ringloom.compile.tensor.emitter import Traced
from ringloom.support.torch_private import FakeTensorMode, OpOverload, schema

STATEFUL = (
    "the model changes one of its own buffers or weights, and a circuit remembers nothing from call to call; "
    "call model.eval(), or take the state as an input and return it"
)


class Failed:
    """Stands for a value that could not be lowered, so that the walk can go on to find other faults."""


def functional_form(op: OpOverload) -> OpOverload:
    """For an in-place operation, the one that returns the new value."""
    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        name = "__" + name[3:] + "_"
    if any(argument.is_out for argument in schema(op).arguments):
        raise Unsupported(f"{name} with out= is not supported; assign its result instead")
    if not schema(op).is_mutable or not name.endswith("_"):
        return op
    packet = getattr(torch.ops.aten, name[:-1], None)
    wanted = [str(argument.type) for argument in schema(op).arguments]
    for overload in (getattr(packet, each) for each in (packet.overloads() if packet else ())):
        if [str(argument.type) for argument in schema(overload).arguments] == wanted:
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
        self._bases: dict[Node, Node | None] = {}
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
        if not isinstance(target, Node):
            raise Unsupported(f"{node.target} changes a list of tensors in place; write one call for each tensor")
        target = self._same.get(target, target)
        if _changes_view(node):
            self.values[node] = value
            return
        chain = [target]
        while (base := self._base(chain[-1])) is not None:
            chain.append(base)
        root = chain[-1]
        if root in self._weights:
            raise Unsupported(STATEFUL)
        if root in self.frozen:
            raise Unsupported("the body of repeat changes a tensor from outside in place; carry it in the state")
        self.values[root] = value if root is target else _scatter(self.read(root), self._positions(chain), value)
        self._same[node] = target
        pending = [root]
        while pending:
            base = pending.pop()
            names = [base, *(name for name, same in self._same.items() if same is base)]
            for user in (user for name in names for user in name.users if user in self.values):
                parts = [part for part in user.users if part.target is operator.getitem and part in self.values]
                if views := [view for view in (user, *parts) if self._base(view) is base]:
                    self._stale.update((user, *views))
                    pending += views

    def _base(self, node: Node) -> Node | None:
        """The operand whose storage this node shares. A schema cannot say: `einsum` may share it and `to` may not."""
        if node not in self._bases:
            result, operands = self._replay(node, {})
            storage = result.untyped_storage() if _is_dense(result) else None
            shared = (source for source, fake in operands.items() if fake.untyped_storage() is storage)
            self._bases[node] = next(shared, None)
        base = self._bases[node]
        return None if base is None else self._same.get(base, base)

    def _replay(self, node: Node, given: Mapping[Node, Tensor]) -> tuple[Any, dict[Node, Tensor]]:
        """A node's result and its operands as fake tensors. Those that are not `given` have a storage of their own."""
        target: Any = node.target
        if target is operator.getitem:
            results, operands = self._replay(node.all_input_nodes[0], given)
            return (None if results is None else results[node.args[1]]), operands
        if not isinstance(target, OpOverload) or target.overloadpacket.__name__.startswith("lift_fresh"):
            return None, {}
        if schema(target).is_mutable and not _changes_view(node):
            return None, {}
        metas = {source: source.meta.get("val") for source in node.all_input_nodes}
        numbers = {source: value for source in metas if isinstance(value := self.values.get(source), int | float)}
        tensors = [source for source in metas if source not in numbers]
        if not all(_is_dense(metas[source]) for source in tensors):
            if target.is_view:
                raise Unsupported("a write meets a view of a sparse tensor or one of unknown size; clone it first")
            return None, {}
        with self._fake_mode:
            operands = {
                source: given.get(self._same.get(source, source), _like(cast(Tensor, metas[source])))
                for source in tensors
            }
            args, kwargs = map_arg((node.args, node.kwargs), (numbers | operands).__getitem__)
            try:
                return functional_form(target)(*args, **kwargs), operands
            except RuntimeError:
                # Only a call whose result depends on its operands' values fails here, and that is no view.
                return None, {}

    def _positions(self, chain: list[Node]) -> Tensor:
        """The row-major position in the root of each element of the view."""
        with self._fake_mode:
            root = view = _like(chain[-1].meta["val"])
        for base, node in itertools.pairwise(reversed(chain)):
            view = self._replay(node, {base: view})[0]
        if view.dtype != root.dtype:
            raise Unsupported("a write through a view of another dtype is not supported; compute a new tensor instead")
        stored = torch.empty_strided(root.shape, root.stride(), dtype=torch.int64)
        stored.copy_(torch.arange(stored.numel()).reshape(root.shape))
        return stored.as_strided(view.shape, view.stride(), view.storage_offset())

    @cached_property
    def _fake_mode(self) -> FakeTensorMode:
        return FakeTensorMode()


def _is_dense(item: Any) -> bool:
    return isinstance(item, Tensor) and item.layout == torch.strided and all(type(n) is int for n in item.shape)


def _like(meta: Tensor) -> Tensor:
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=meta.device)


def _changes_view(node: Node) -> bool:
    """Whether it is a call like `t_` or `unsqueeze_`, whose result is a view of what its operand was."""
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _scatter(old: Any, positions: Tensor, new: Any) -> Any:
    if isinstance(old, Failed) or positions.numel() == 0:
        return old
    if isinstance(old, Complex) or isinstance(new, Complex):
        old, new = (z.parts if isinstance(z, Complex) else torch.view_as_real(z.cdouble()) for z in (old, new))
        return Complex.of(_scatter(old, torch.stack([2 * positions, 2 * positions + 1], -1), new))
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
