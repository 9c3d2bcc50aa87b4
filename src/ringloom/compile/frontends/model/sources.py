"""Finds the user's source line and the name of the layer behind each traced call."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from types import FrameType

import numpy as np
import torch
import torch.fx.traceback
from torch import nn
from torch.fx import Node

import ringloom
from ringloom.ir.locations import Source

_PACKAGES = os.path.dirname(os.path.dirname(np.__file__))
LIBRARIES = (
    *(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, ringloom)),
    # Compiled modules give their paths from the package on.
    *(os.path.join(root, name, "") for root in (_PACKAGES, "") for name in ("numpy", "scipy", "pandas", "sklearn")),
    "<eval",
    "<frozen",
)
_SOURCE = "ringloom.source"


def running_modules(frames: Iterable[FrameType], method: str) -> list[nn.Module]:
    """The modules whose `method` runs in these frames."""
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == method)
    return [owner for owner in owners if isinstance(owner, nn.Module)]


class Locator:
    """Names each module by its path in the outermost one that was seen to hold it."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def noting(self, frames: Sequence[FrameType], operation: str) -> AbstractContextManager[object]:
        """A context whose nodes come from these frames, the innermost first."""
        places = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        place = next((each for each in places if not each[0].startswith(LIBRARIES)), ("", 0))
        modules = running_modules(frames, "forward")
        for module in reversed(modules):
            if id(module) not in self._names:
                self._names |= {id(each): name for name, each in module.named_modules()}
        if modules:
            kind = type(modules[0])
            operation = _layer(self._names[id(modules[0])], f"{kind.__module__}.{kind.__name__}", operation)
        return torch.fx.traceback.annotate({_SOURCE: (*place, operation)})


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
    own = [place for place in places if not place[0].startswith(LIBRARIES) and f"{os.sep}torch{os.sep}" not in place[0]]
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    layer = _layer(path, str(kind), getattr(node.target, "__name__", "").split(".")[0].strip("_"))
    return Source(*own[-1], layer) if own else Source(layer=layer)
