"""The table of rules, and what a rule is told about its call."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from ringloom.compile.frontends.model.integers import Indices
from ringloom.compile.tensor.emitter import Emitter, Traced
from ringloom.support.torch_private import OpOverload, pytree, schema

Function = TypeVar("Function", bound=Callable[..., Any])
Value = Any
"""A `Traced`, a constant tensor or a number."""


@dataclass(frozen=True, eq=False)
class Complex:
    """An encrypted tensor of complex numbers, as real and imaginary parts along a last axis."""

    parts: Traced

    @staticmethod
    def of(parts: Traced | Tensor) -> "Complex | Tensor":
        return Complex(parts) if isinstance(parts, Traced) else torch.view_as_complex(parts.contiguous())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts.shape[:-1]


class Unsupported(Exception):
    """One fault for the list in the `CaptureError`: its cause and the way out, without the place."""


TRAINING = (
    "the model is in training mode, in which {}; call model.eval() before build, also on modules that it closes over"
)


@dataclass(frozen=True, eq=False)
class Call:
    """One ATen call, with lowered arguments."""

    emitter: Emitter
    op: OpOverload
    node: Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    indices: Indices

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def result(self) -> Any:
        """Fake tensors with the shapes and dtypes of the result."""
        return self.node.meta.get("val")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.shape)

    @property
    def has_fixed_shapes(self) -> bool:
        leaves = [leaf for leaf in pytree.tree_leaves(self.result) if leaf is not None]
        return all(isinstance(leaf, Tensor) and all(isinstance(size, int) for size in leaf.shape) for leaf in leaves)

    @property
    def named(self) -> dict[str, Any]:
        """The arguments by their names in the schema, with its defaults."""
        defaults = {argument.name: argument.default_value for argument in schema(self.op).arguments}
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    @property
    def tensors(self) -> list[Traced | Tensor | Complex]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Traced | Tensor | Complex)]

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The dtype that the source gave each of `tensors`."""
        nodes = [leaf for leaf in pytree.tree_leaves((self.node.args, self.node.kwargs)) if isinstance(leaf, Node)]
        return [node.meta["val"].dtype for node in nodes if isinstance(node.meta.get("val"), Tensor)]

    @property
    def on_integers(self) -> bool:
        """Whether every operand holds whole numbers."""
        whole = all(number % 1 == 0 for number in self.args if isinstance(number, float))
        return whole and not any(dtype.is_floating_point for dtype in self.dtypes)

    def changed(self, changes: Mapping[str, Any]) -> "Call":
        """The call with other values for some of its named arguments."""
        named = self.named | dict(changes)
        given = schema(self.op).arguments[: len(self.args)]
        args = tuple(named[each.name] for each in given)
        kwargs = {name: named[name] for name in self.kwargs}
        return replace(self, args=args, kwargs=kwargs)

    def mapped(self, kinds: Any, function: Callable[[Any], Any]) -> "Call":
        """The call with `function` of each of its arguments that is of these kinds."""
        args, kwargs = pytree.tree_map_only(kinds, function, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def converted(self, dtypes: Iterable[torch.dtype]) -> "Call":
        """The call with its constant and public `tensors` in these dtypes."""
        wanted = iter(dtypes)

        def convert(leaf: Value) -> Value:
            dtype = next(wanted)
            return leaf if isinstance(leaf, Complex) else leaf.to(dtype)

        return self.mapped((Traced, Tensor, Complex), convert)

    def widened(self) -> "Call":
        """The call as rules take it, with every floating dtype at its widest."""
        return self.mapped(torch.dtype, widest).converted(map(widest, self.dtypes))

    def run(self) -> Any:
        """The call in the clear."""
        return self.op(*self.args, **self.kwargs)

    def broadcast(self, value: Value) -> Value:
        """A rule's result in the shape of the call's."""
        if not isinstance(self.result, Tensor):
            return value
        return (value if isinstance(value, Traced) else torch.as_tensor(value)).expand(self.shape)

    def refuse_randomness(self) -> None:
        if torch.Tag.nondeterministic_seeded not in self.op.tags and "dropout" not in self.name:
            return
        named = self.named
        chances = [named[name] for name in ("p", "dropout", "dropout_p") if name in named]
        if "dropout" in self.name or "train" in named or "dropout_p" in named:
            if named.get("train", True) and any(chances):
                raise Unsupported(TRAINING.format("dropout is random"))
        elif named.get("training", True):
            raise Unsupported(
                f"{self.name} draws random numbers, which would be fixed at build; pass them as a public input"
            )


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


class Rule(NamedTuple):
    """`function` takes the call and then the ATen arguments. `NotImplemented` has the call decomposed.

    A `public` rule also serves when no operand is encrypted.
    """

    function: Callable[..., Any]
    public: bool


RULES: dict[str, Rule] = {}


def rule(names: str, public: bool = False) -> Callable[[Function], Function]:
    """Enters a function as the rule for all overloads of the named ATen operations."""

    def enter(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, public)))
        return function

    return enter


_ADVICE = {
    "mode": "return the scores and apply {} after decrypt",
    "nonzero masked_select unique _unique2": "keep the shape, and mask with torch.where",
    "index": "mask with torch.where, or make the Boolean mask outside the function or in a buffer",
    "item _local_scalar_dense": "keep the value in a tensor",
    "floor ceil round trunc frac remainder fmod floor_divide": "CKKS is approximate, so round after decrypt",
}


def explain_missing(name: str, cause: str = "") -> str:
    default = "write it with the operations in docs/models.md, or apply it before encrypt or after decrypt"
    advice = next((text for names, text in _ADVICE.items() if name in names.split()), default)
    return f"{name} {cause or 'is not supported on encrypted data'}; {advice.format(name)}"
