"""How a function takes its flat list of input tensors: nested in positional arguments first, and then by keyword."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ringloom.support.torch_private import pytree


@dataclass(frozen=True, eq=False)
class CallForm:
    """`nesting` is that of the positional arguments. `settings` are the keyword arguments that are no tensors."""

    nesting: pytree.TreeSpec
    keywords: tuple[str, ...] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    masks: Mapping[int, tuple[float, torch.dtype]] = field(default_factory=dict)
    """The Boolean inputs that the function takes as 0 for true and a very low number for false."""

    @property
    def names(self) -> tuple[str | None, ...]:
        """The name of each input, or None for a positional one."""
        return (*[None] * self.nesting.num_leaves, *self.keywords)

    def positional(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        return tuple(pytree.tree_unflatten(inputs[: self.nesting.num_leaves], self.nesting))

    def named(self, inputs: Sequence[Tensor]) -> dict[str, object]:
        return {**dict(zip(self.keywords, inputs[self.nesting.num_leaves :], strict=True)), **self.settings}

    def call(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        inputs = list(inputs)
        for at, (low, dtype) in self.masks.items():
            inputs[at] = torch.zeros(inputs[at].shape, dtype=dtype).masked_fill(~inputs[at], low)
        return function(*self.positional(inputs), **self.named(inputs))
