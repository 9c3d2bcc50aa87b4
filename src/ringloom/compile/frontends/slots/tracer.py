"""Traces a function with torch.fx, leaving it untouched, and notes the source line of each node."""

import inspect
import operator
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx
from xdsl.dialects.builtin import LocationAttr

import ringloom
from ringloom.backend.running.interface import as_tensor
from ringloom.compile.frontends.draws import refusing_draws
from ringloom.ir.locations import Source, make_location
from ringloom.ir.specs import InputSpec
from ringloom.support.errors import CaptureError, RingloomError

_STANDARD = sysconfig.get_path("stdlib")
_LIBRARIES = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch, ringloom))


@dataclass
class SlotTrace:
    """A graph, the tensors that its `get_attr` nodes name, and the source of each node."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    sources: dict[fx.Node, Source] = field(default_factory=dict)

    def location(self, node: fx.Node) -> LocationAttr:
        return make_location(self.sources[node].file, self.sources[node].line)


def _is_standard(frame: FrameType) -> bool:
    """By both name and place, since a user's module may have a standard name, and packages lie below that place."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names and frame.f_code.co_filename.startswith(_STANDARD)


def user_source(frames: Iterable[tuple[FrameType, int]]) -> Source:
    """The first of the frames that belongs to none of torch, ringloom and the standard library."""
    places = (Source(frame.f_code.co_filename, line) for frame, line in frames if not _is_standard(frame))
    return next((place for place in places if not place.file.startswith(_LIBRARIES)), Source())


def _here() -> Source:
    return user_source(traceback.walk_stack(inspect.currentframe()))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The signature of a function, or of a module's `forward`."""
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):
        raise CaptureError(f"{function!r} has no parameters to capture. Give a Python function or a module.") from None


def call_with(function: Callable[..., Any], values: Mapping[str, object]) -> Any:
    """Calls a function with values by name, also for parameters that are positional only."""
    bound = signature_of(function).bind_partial()
    bound.arguments.update(values)
    bound.apply_defaults()
    return function(*bound.args, **bound.kwargs)


def _augmented(operation: Callable[[Any, Any], Any]) -> Callable[["SlotProxy", object], Any]:
    def assign(self: "SlotProxy", other: object) -> Any:
        result = operation(self, other)
        self.tracer.overwritten[self.node] = _here()
        return result

    return assign


class SlotProxy(fx.Proxy):
    """What the function sees of a value. torch.fx takes `a += b` for `a = a + b`, where PyTorch changes a itself."""

    tracer: "_Tracer"
    # NumPy then leaves `array * x` to this class.
    __array_ufunc__ = None
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(
        _augmented, (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
    )


class _Tracer(fx.Tracer):
    def __init__(self, function: Callable[..., Any], specs: Mapping[str, InputSpec]) -> None:
        super().__init__()
        self.found = SlotTrace(
            tensors=dict(function.named_parameters()) if isinstance(function, torch.nn.Module) else {}
        )
        self._function, self._specs = function, specs
        self._constants: dict[int, fx.Node] = {}
        self.overwritten: dict[fx.Node, Source] = {}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return SlotProxy(node, self)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> tuple[Any, list[Any]]:
        values = {
            name: spec.static_value if spec.role == "static" else self.create_proxy("placeholder", name, (), {})
            for name, spec in self._specs.items()
        }
        function = self._function.forward if isinstance(self._function, torch.nn.Module) else self._function
        return (lambda: call_with(function, values)), []

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(kind, target, *args, **kwargs)
        self.found.sources[node] = _here()
        return node

    def create_arg(self, a: Any) -> Any:
        """A tensor is kept here, where fx would store it on the user's module."""
        if isinstance(a, SlotProxy) and a.node in self.overwritten:
            raise CaptureError(
                f"{self.overwritten[a.node]}: this changes a tensor in place that is read again under another name. "
                "Write `a = a + b` for `a += b`."
            )
        if isinstance(a, np.ndarray | np.generic):
            a = as_tensor(a) if isinstance(a, np.ndarray) else a.item()
        if not isinstance(a, torch.Tensor):
            return super().create_arg(a)
        if id(a) not in self._constants:
            buffers = (name for name, buffer in self.root.named_buffers() if buffer is a)
            symbol = next(buffers, f"captured/{len(self._constants)}")
            self.found.tensors[symbol] = a
            self._constants[id(a)] = self.create_node("get_attr", symbol, (), {})
        return self._constants[id(a)]

    def call_module(self, m: torch.nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A module that the function only closes over has no path to be called by, so it is traced through."""
        owned = m is not self.root and m in (self.submodule_paths or ())
        return super().call_module(m, forward, args, kwargs) if owned else forward(*args, **kwargs)

    def to_bool(self, obj: fx.Proxy) -> NoReturn:
        raise CaptureError(
            f"{_here()}: Python cannot branch on a value that is known only when the program runs. "
            "Declare it with static(value), or compute both sides and combine them."
        )

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        raise CaptureError(f"{_here()}: Python cannot iterate over a value that is known only when the program runs.")


def trace_function(function: Callable[..., Any], specs: Mapping[str, InputSpec]) -> SlotTrace:
    """Runs a function once, with the static values and a proxy for each other input."""
    tracer = _Tracer(function, specs)
    root = function if isinstance(function, torch.nn.Module) or inspect.isfunction(function) else lambda: None
    try:
        with refusing_draws(function, _here):
            tracer.found.graph = tracer.trace(root)
    except RingloomError:
        raise
    except Exception as error:
        source = user_source(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise CaptureError(f"{source}: tracing failed with {type(error).__name__}: {error}") from error
    return tracer.found
