"""Records what a captured function does to public tensors, as `torch.call` operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name
from xdsl.ir import SSAValue

from ringloom.compile.frontends.draws import DRAWS, is_draw
from ringloom.ir import MessageType
from ringloom.ir.dialects.torch import audited_target
from ringloom.support.errors import CaptureError
from ringloom.support.torch_private import DataDependentOutputException, FakeTensor, FakeTensorMode, pytree

if TYPE_CHECKING:
    from ringloom.compile.frontends.eager.capture import EagerCapture

# These give no tensor, and read no data.
_METADATA = frozenset(
    ("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_complex", "is_floating_point")
)
_AUGMENTED = frozenset(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor"))
_OPERATORS = {"__getitem__": "_operator.getitem", "__rsub__": "torch.rsub", "__pow__": "torch.pow"}


def message_type(tensor: torch.Tensor) -> MessageType:
    return MessageType.of(role="message", shape=tuple(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))


class TensorRecorder(TorchFunctionMode):
    """An argument is a fake tensor, with a shape and no data. A tensor that the function refers to is itself.

    Work on either is recorded, so that the program reads the tensors when it runs. `was_read` tells that Python has
    seen the data of one, which the program then has built in.
    """

    def __init__(self, capture: "EagerCapture") -> None:
        super().__init__()
        self.was_read = False
        self._capture = capture
        self._values: dict[int, tuple[torch.Tensor, SSAValue | None]] = {}

    @cached_property
    def _fakes(self) -> FakeTensorMode:
        return FakeTensorMode(allow_non_fake_inputs=True)

    def argument(self, example: torch.Tensor, value: SSAValue) -> torch.Tensor:
        fake = FakeTensor(self._fakes, torch.empty(example.shape, dtype=example.dtype, device="meta"), example.device)
        self._values[id(fake)] = fake, value
        return fake

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._values.setdefault(id(tensor), (tensor, None))

    def value_of(self, tensor: torch.Tensor) -> SSAValue:
        """The program's value for a tensor: a material, unless it is an argument or the result of a recorded call."""
        value = self._values.get(id(tensor), (tensor, None))[1]
        if value is None:
            value = self._capture.material("tensor", tensor, message_type(tensor))
            self._values[id(tensor)] = tensor, value
        return value

    def read(self, item: object) -> None:
        """Notes that the capture depends on the data of the tensors in `item`."""
        for leaf in pytree.tree_leaves(item):
            if isinstance(leaf, FakeTensor):
                raise _unknown_data()
            self.was_read |= id(leaf) in self._values

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if is_draw(func):
            raise CaptureError(DRAWS)
        if not any(id(leaf) in self._values for leaf in pytree.tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        symbol = (resolve_name(func) or f"{func.__module__}.{func.__name__}").removesuffix(".__get__")
        name = symbol.rpartition(".")[2]
        writes = name in _AUGMENTED or name in ("__setitem__", "__set__") or (name.endswith("_") and name[-2:] != "__")
        if writes or kwargs.get("out") is not None or kwargs.get("inplace"):
            raise CaptureError(f"{name} changes a tensor in place, which cannot be captured. Make a new tensor.")
        if name in _METADATA:
            return func(*args, **kwargs)
        if name in ("__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"):
            self.read((args, kwargs))
        try:
            result = func(*args, **kwargs)
        except DataDependentOutputException:
            raise _unknown_data() from None
        parts = list(result) if isinstance(result, tuple | list) else [result]
        if not all(isinstance(part, torch.Tensor) for part in parts):
            self.was_read = True
        elif id(result) not in self._values:
            self._record(func, symbol, args, kwargs, result)
        return result

    def _record(self, func: Callable[..., Any], symbol: str, args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.value_of, (args, kwargs))
        symbol = _OPERATORS.get(symbol.rpartition(".")[2], symbol)
        kind = "method" if symbol.startswith("torch.Tensor.") else "function"
        if audited_target(kind, symbol) is None:
            # The function itself makes this call, which is authority enough.
            self._capture.workspace.setdefault("torch_handlers", {})[symbol] = func
        builder = self._capture.here()
        if isinstance(result, torch.Tensor):
            self._values[id(result)] = result, builder.call(symbol, args, kwargs, type=message_type(result), kind=kind)
            return
        whole = builder.call(symbol, args, kwargs, kind=kind)
        for index, part in enumerate(result):
            self._values[id(part)] = part, builder.call("_operator.getitem", (whole, index), type=message_type(part))


def _unknown_data() -> CaptureError:
    return CaptureError(
        "The data of a tensor argument is known only when the program runs, so Python cannot read it or branch on it. "
        "Pass a Python number, which is fixed at capture, or close over the tensor."
    )
