"""Traces a model into a graph of ATen calls, each with the user's source line and the name of its layer."""

import logging
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ringloom.compile.frontends.model.inputs import CallForm
from ringloom.compile.frontends.model.loops import keeping_loops
from ringloom.compile.frontends.model.mutation import STATEFUL
from ringloom.compile.frontends.model.sources import LIBRARIES
from ringloom.compile.frontends.model.watching import Watcher
from ringloom.support import trees
from ringloom.support.errors import CaptureError, RingloomError
from ringloom.support.torch_private import TRACER_LOGGERS, WITH_REAL_CONSTANTS, pytree
from ringloom.support.trees import Structure

_RESULTS = "the function must return a tensor, or a tuple, list or dict of tensors"
_lock = threading.RLock()


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Makes threads take turns. PyTorch's tracers patch the whole process, and put fake weights in the model."""
    with _lock:
        yield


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
    notes: tuple[str, ...] = ()


def trace(function: Any, examples: Sequence[Tensor], form: CallForm) -> Trace:
    if isinstance(function, ExportedProgram):
        if _has_gradients(function.graph_module):
            raise CaptureError(
                "torch.export gives a wrong graph for torch.func.grad; pass the function itself to build"
            )
        names = function.graph_signature.user_inputs
        values = [
            node.meta.get("val") for node in function.graph.nodes if node.op == "placeholder" and node.name in names
        ]
        shapes = [str(getattr(value, "shape", None)) for value in values]
        if shapes == [str(example.shape) for example in examples] and not (
            form.keywords or form.settings or form.masks
        ):
            outputs = [None if name is None else examples[0] for name in function.graph_signature.user_outputs]
            return _from_export(function, _structure(pytree.tree_unflatten(outputs, function.call_spec.out_spec)))
        function = function.module()
    if not callable(function):
        raise CaptureError(f"build takes an nn.Module, a function or an ExportedProgram, not {type(function).__name__}")
    if isinstance(function, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise CaptureError("TorchScript cannot be traced; pass the model from before torch.jit, or an ExportedProgram")
    entry = _Entry(function, form)
    with _quiet(), keeping_loops():
        try:
            try:
                exported = torch.export.export(entry, tuple(examples), strict=False)
            except Exception:
                if not entry.watcher.transformed:
                    raise
            if not entry.watcher.transformed:
                return replace(_from_export(exported, entry.watcher.structure), notes=entry.watcher.notes)
            # Export takes the operands of a gradient for constants, and keeps vmap. The tracer beneath it does neither.
            module = make_fx(lambda *inputs: entry(*inputs), tracing_mode="fake", **WITH_REAL_CONSTANTS)(*examples)
            return _finish(module, [None] * len(examples), module.graph.output_node().args[0], entry.watcher.structure)
        except Exception as error:
            raise explain(error) from error


def _has_gradients(module: GraphModule) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return any("_for_grad" in getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes)


def _from_export(exported: ExportedProgram, structure: Structure) -> Trace:
    tensors: dict[Any, Any] = {**exported.state_dict, **exported.constants}
    signature = exported.graph_signature
    if signature.buffers_to_mutate:
        raise CaptureError(STATEFUL)
    constants = [None if spec.kind == InputKind.USER_INPUT else tensors[spec.target] for spec in signature.input_specs]
    outputs = zip(exported.graph.output_node().args[0], signature.output_specs, strict=True)
    returned = [node for node, spec in outputs if spec.kind == OutputKind.USER_OUTPUT and node is not None]
    return _finish(exported.graph_module, constants, returned, structure)


def _finish(module: GraphModule, constants: Sequence[Tensor | None], outputs: Any, structure: Structure) -> Trace:
    values: list[Any] = [node.meta.get("val") if isinstance(node, Node) else node for node in outputs]
    if not values or not all(isinstance(value, Tensor) for value in values):
        raise CaptureError(_RESULTS)
    results = tuple((tuple(value.shape), value.dtype) for value in values)
    return Trace(module, tuple(constants), results, tuple(outputs), structure)


def without_objects(result: object) -> tuple[object, tuple[str, ...]]:
    """A library's record of results without the objects that it adds, such as a decoder's cache; and notes of them."""
    if not isinstance(result, Mapping) or type(result) is dict:
        return result, ()
    plain = Tensor | tuple | list | Mapping | Number | None
    others = {key: type(value).__name__ for key, value in result.items() if not isinstance(value, plain)}
    notes = tuple(f"The result leaves out {key!r}, as a {kind} is no tensor." for key, kind in others.items())
    return {key: value for key, value in result.items() if key not in others}, notes


def _structure(result: object) -> Structure:
    try:
        return trees.structure_of(result, Tensor)
    except TypeError as error:
        raise CaptureError(f"{_RESULTS}, not {error}") from None


class ValueNeeded(Exception):
    """The function reads a value that the trace does not have."""


class _Entry(nn.Module):
    def __init__(self, function: Callable[..., object], form: CallForm) -> None:
        super().__init__()
        self.function, self.form = function, form
        self.watcher = Watcher(_Entry.forward.__code__)
        self.watcher.buffers = dict(self.named_buffers())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.watcher.stand_ins = {id(buffer): name for name, buffer in self.named_buffers()}
        try:
            with torch.fx.traceback.preserve_node_meta(), self.watcher:
                result = self.form.call(self.function, inputs)
        except GuardOnDataDependentSymNode as error:
            # Under its own type, export would print the whole graph so far.
            raise ValueNeeded().with_traceback(error.__traceback__) from None
        finally:
            stateful = self.watcher.restore_modules()
        if stateful:
            raise CaptureError(STATEFUL)
        result, self.watcher.notes = without_objects(result)
        self.watcher.structure = _structure(result)
        return tuple(trees.leaves(result))


@contextmanager
def _quiet() -> Iterator[None]:
    """Keeps torch's advice to its own developers off the terminal; a failure is explained by `explain`."""
    loggers = [logging.getLogger(name) for name in TRACER_LOGGERS]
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


def explain(error: Exception) -> RingloomError:
    """An error of the user's function, with its place in the user's code."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(LIBRARIES)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    code = f"`{frames[-1].line}` " if frames and frames[-1].line else "the function "
    if isinstance(error, RingloomError):
        return type(error)(f"{place}{error}")
    if isinstance(error, ValueNeeded | GuardOnDataDependentSymNode):
        return CaptureError(
            f"{place}{code}needs the value of a tensor in Python, which the server cannot see. "
            "Use torch.where or torch.cond in place of `if`, and loop with ringloom.repeat or torch.while_loop"
        )
    cause = str(error).strip().partition("\n")[0]
    return CaptureError(f"{place}{code}fails on the example, or cannot be traced: {type(error).__name__}: {cause}")
