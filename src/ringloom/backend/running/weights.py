"""Computes each weight once, and keeps it for all the executables of a compilation while the budget allows."""

from collections.abc import Hashable
from typing import Any, cast

import torch
from xdsl.ir import Operation, SSAValue

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Step
from ringloom.backend.running.schedule import REFERENCES
from ringloom.ckks.cache import Cache
from ringloom.ir import operation_name
from ringloom.ir.analysis.weights import weight_values
from ringloom.support.ordering import postorder
from ringloom.support.torch_private import version


class WeightOwner:
    """What a cache files the weights of a compilation under: they last as long as its workspace or an executable."""

    def __init__(self) -> None:
        self.keys: dict[Hashable, Hashable] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightOwner, ()


class Weights:
    """The weights of one linked program. A tensor that is changed in place has its weights computed again."""

    def __init__(self, context: ExecutionContext, cache: Cache, device: torch.device, namespace: Hashable) -> None:
        self._context, self._cache, self._device, self._namespace = context, cache, device, namespace
        self._owner = context.workspace.setdefault(WeightOwner, WeightOwner())
        self._values = weight_values(context.program)
        self._steps: dict[Operation, Step] = {}

    def covers(self, op: Operation) -> bool:
        return bool(op.results) and op.results[0] in self._values

    def loader(self, value: SSAValue, shared: bool) -> Step:
        """A function that gives a weight: the one copy if it is `shared` and fits, and otherwise a new one."""
        ops = postorder([cast(Operation, value.owner)], lambda op: (cast(Operation, x.owner) for x in op.operands))
        for op in ops:
            if op not in self._steps:
                self._steps[op] = self._context.prepare(op)
        steps = [(op, self._steps[op]) for op in ops]

        def compute() -> Any:
            known: dict[SSAValue, Any] = {}
            for op, step in steps:
                result = step(*(known[x] for x in op.operands))
                known.update(zip(op.results, result if len(op.results) > 1 else [result], strict=True))
            return known[value]

        if not shared:
            return compute
        # An entry holds its materials, so that no other object can come to have their identities.
        materials = [step() for op, step in steps if isinstance(op, REFERENCES)]
        tensors = [x for x in materials if isinstance(x, torch.Tensor) and not x.is_inference()]
        implementations = tuple(self._context.registry.select(op) for op in ops)
        # A set remembers its hash, which a tuple would compute on every call.
        key: Hashable = frozenset(
            [(self._namespace, tuple(map(id, materials)), implementations, _structure(ops, value))]
        )
        key = self._owner.keys.setdefault(key, key)
        cache, owner, device = self._cache, self._owner, self._device

        def load() -> Any:
            versions, entry = list(map(version, tensors)), cache.find(owner, key)
            if entry is None or entry[1] != versions:
                cache.forget(owner, key)
                entry = (compute(), versions, materials)
                cache.get(owner, key, _size(entry[0]), lambda: entry, device, is_weight=True)
            return entry[0]

        return load


def _structure(ops: list[Operation], value: SSAValue) -> Hashable:
    """Equal for the same computation in another copy of the program."""
    numbers: dict[SSAValue, int] = {}

    def number(x: SSAValue) -> int:
        return numbers.setdefault(x, len(numbers))

    described = [
        (
            operation_name(op),
            tuple((op.attributes | op.properties).items()),
            tuple(map(number, op.operands)),
            tuple((number(x), x.type) for x in op.results),
        )
        for outer in ops
        for op in outer.walk()
    ]
    return *described, number(value)


def _size(weight: Any) -> int:
    data = getattr(weight, "data", None)
    return data.nbytes if isinstance(data, torch.Tensor) else 0
