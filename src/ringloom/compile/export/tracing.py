"""Traces a model into a graph of ATen calls, each with the user's source line and the name of its layer."""

import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

import ringloom
from ringloom.compile.export import substitutes
from ringloom.compile.export.loops import keeping_loops
from ringloom.compile.tensor.signature import Structure
from ringloom.errors import CaptureError, RingloomError
from ringloom.ir.locations import Source

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(ringloom.__file__) + os.sep, "<eval", "<frozen")
_SOURCE = "ringloom.source"
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv|ipow)__")


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph whose placeholders are `constants` and, where that is `None`, the inputs in order.

    Its last outputs are the `results`, each a shape and a dtype.
    """

    module: GraphModule
    constants: tuple[Tensor | None, ...]
    results: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    outputs: tuple[Node, ...]
    structure: Structure


def trace(function: Any, examples: Sequence[Tensor], nesting: pytree.TreeSpec) -> Trace:
    if isinstance(function, ExportedProgram):
        if _has_gradients(function.graph_module):
            raise CaptureError(
                "torch.export gives a wrong graph for torch.func.grad; pass the function itself to build"
            )
        names = function.graph_signature.user_inputs
        values = [
            node.meta.get("val") for node in function.graph.nodes if node.op == "placeholder" and node.name in names
        ]
        if [str(getattr(value, "shape", None)) for value in values] == [str(example.shape) for example in examples]:
            outputs = [None if name is None else examples[0] for name in function.graph_signature.user_outputs]
            return _from_export(function, _structure(pytree.tree_unflatten(outputs, function.call_spec.out_spec)))
        function = function.module()
    if not callable(function):
        raise CaptureError(f"build takes an nn.Module, a function or an ExportedProgram, not {type(function).__name__}")
    entry = _Entry(function, nesting)
    with _quiet(), keeping_loops():
        try:
            try:
                exported = torch.export.export(entry, tuple(examples), strict=False)
            except Exception:
                if not entry.notes.transformed:
                    raise
            if not entry.notes.transformed:
                return _from_export(exported, entry.notes.structure)
            # Export takes the operands of a gradient for constants, and keeps vmap. The tracer beneath it does neither.
            module = make_fx(lambda *inputs: entry(*inputs), tracing_mode="fake", _allow_non_fake_inputs=True)(
                *examples
            )
            return _finish(module, [None] * len(examples), module.graph.output_node().args[0], entry.notes.structure)
        except Exception as error:
            raise _explain(error) from error


def _has_gradients(module: GraphModule) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return any("_for_grad" in getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes)


def _from_export(exported: ExportedProgram, structure: Structure) -> Trace:
    tensors: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    signature = exported.graph_signature
    constants = [None if spec.kind == InputKind.USER_INPUT else tensors[spec.target] for spec in signature.input_specs]
    outputs = zip(exported.graph.output_node().args[0], signature.output_specs, strict=True)
    returned = [node for node, spec in outputs if spec.kind == OutputKind.USER_OUTPUT and node is not None]
    return _finish(exported.graph_module, constants, returned, structure)


def _finish(module: GraphModule, constants: Sequence[Tensor | None], outputs: Any, structure: Structure) -> Trace:
    values: list[Any] = [node.meta.get("val") if isinstance(node, Node) else node for node in outputs]
    if not values or not all(isinstance(value, Tensor) for value in values):
        raise CaptureError("the function must return a tensor, or a tuple, list or dict of tensors")
    results = tuple((tuple(value.shape), value.dtype) for value in values)
    return Trace(module, tuple(constants), results, tuple(outputs), structure)


def _structure(result: object) -> Structure:
    if isinstance(result, Tensor) or result is None:
        return Structure("none" if result is None else "tensor")
    if isinstance(result, tuple | list):
        return Structure("list" if isinstance(result, list) else "tuple", tuple(map(_structure, result)))
    if isinstance(result, Mapping) and all(isinstance(key, str | int) for key in result):
        return Structure("dict", tuple(map(_structure, result.values())), tuple(result))
    raise CaptureError(
        f"the function must return a tensor, or a tuple, list or dict of tensors, not {type(result).__name__}"
    )


def _leaves(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor) or result is None:
        return [] if result is None else [result]
    return [leaf for item in (result.values() if isinstance(result, Mapping) else result) for leaf in _leaves(item)]


class _Notes(TorchFunctionMode):
    """Watches a trace: notes where each call comes from, and whether `grad` or `vmap` is at work."""

    def __init__(self) -> None:
        super().__init__()
        self.structure = Structure()
        self.transformed = False
        self._names: dict[int, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if torch._C._are_functorch_transforms_active():
            self.transformed = True
            func = substitutes.UNDER_GRADIENTS.get(func, func)
        name = getattr(func, "__name__", "").split(".")[0]
        source = self._source(
            sys._getframe(1), "repeat" if name.endswith("_loop") and "while" not in name else name.strip("_")
        )
        if _IN_PLACE.fullmatch(name) and args and isinstance(args[0], Tensor) and _is_real(args[0]):
            # A batch norm counts its calls in training mode, which is reported later and with more to say.
            if not isinstance(sys._getframe(1).f_locals.get("self"), nn.modules.batchnorm._BatchNorm):
                raise CaptureError("a tensor from outside the function is changed in place; clone it first")
            return args[0]
        with torch.fx.traceback.annotate({_SOURCE: (source.file, source.line, source.layer)}):
            return substitutes.ALWAYS.get(func, func)(*args, **(kwargs or {}))

    def _source(self, frame: FrameType | None, operation: str) -> Source:
        place, modules = ("", 0), []
        while frame is not None and frame.f_code is not _Entry.forward.__code__:
            if not place[0] and not frame.f_code.co_filename.startswith(_LIBRARIES):
                place = frame.f_code.co_filename, frame.f_lineno
            if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), nn.Module):
                modules.append(module)
            frame = frame.f_back
        for module in reversed(modules):
            if id(module) not in self._names:
                self._names |= {id(each): name for name, each in module.named_modules()}
        if not modules:
            return Source(*place, operation)
        kind = type(modules[0])
        return Source(*place, _layer(self._names[id(modules[0])], f"{kind.__module__}.{kind.__name__}", operation))


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _layer(path: str, kind: str, operation: str) -> str:
    """A layer of `torch.nn` goes by its path, and other work by the enclosing module's path and the operation."""
    if not kind.startswith("torch.nn."):
        return f"{path}.{operation}" if path else operation
    title = kind.rpartition(".")[2]
    return path if path and not path.rpartition(".")[2].isdigit() else f"{path}.{title}" if path else title


def source_of_node(node: Node) -> Source | None:
    """Where a node came from, by our own notes or by those of `torch.export`."""
    if noted := node.meta.get("custom", {}).get(_SOURCE):
        return Source(*noted)
    if not node.meta.get("stack_trace"):
        return None
    lines = [
        line.strip().split(", ") for line in node.meta["stack_trace"].splitlines() if line.strip().startswith('File "')
    ]
    places = [(parts[0][6:-1], int(parts[1][5:])) for parts in lines if len(parts) > 1 and parts[1][5:].isdigit()]
    own = [
        place for place in places if not place[0].startswith(_LIBRARIES) and f"{os.sep}torch{os.sep}" not in place[0]
    ]
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    layer = _layer(path, str(kind), getattr(node.target, "__name__", "").split(".")[0].strip("_"))
    return Source(*own[-1], layer) if own else Source(layer=layer)


class _Entry(nn.Module):
    def __init__(self, function: Callable[..., object], nesting: pytree.TreeSpec) -> None:
        super().__init__()
        self.function, self.nesting, self.notes = function, nesting, _Notes()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.fx.traceback.preserve_node_meta(), self.notes:
            result = self.function(*pytree.tree_unflatten(inputs, self.nesting))
        self.notes.structure = _structure(result)
        return tuple(_leaves(result))


@contextmanager
def _quiet() -> Iterator[None]:
    """Keeps torch's advice to its own developers off the terminal; a failure is explained by `_explain`."""
    loggers = [
        logging.getLogger(name) for name in ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")
    ]
    before = [logger.disabled for logger in loggers]
    for logger in loggers:
        logger.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch|contextlib|copyreg")
            yield
    finally:
        for logger, disabled in zip(loggers, before, strict=True):
            logger.disabled = disabled


def _explain(error: Exception) -> RingloomError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    code = f"`{frames[-1].line}` " if frames and frames[-1].line else "the function "
    if isinstance(error, RingloomError):
        return type(error)(f"{place}{error}")
    if isinstance(error, GuardOnDataDependentSymNode):
        return CaptureError(
            f"{place}{code}needs the value of a tensor in Python, which the server cannot see. "
            "Use torch.where or torch.cond in place of `if`, and loop with ringloom.repeat or torch.while_loop"
        )
    cause = str(error).strip().partition("\n")[0]
    return CaptureError(f"{place}{code}fails on the example, or cannot be traced: {type(error).__name__}: {cause}")
