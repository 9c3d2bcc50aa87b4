"""Stands between a model and Torch during a trace: it labels calls, swaps some, and keeps the model as it was."""

import dis
import os
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ringloom.compile.frontends.model import substitutes
from ringloom.compile.frontends.model.sources import LIBRARIES, Locator, running_modules
from ringloom.support import torch_private
from ringloom.support.errors import CaptureError
from ringloom.support.trees import Structure

_IN_PLACE = re.compile(r"(?!requires_grad)[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv|ipow)__")
_INSTALLED = tuple(f"{os.sep}{folder}{os.sep}" for folder in ("site-packages", "dist-packages"))


class Watcher(TorchFunctionMode):
    """Sees the calls made below `entry`. `transformed` says whether a gradient or `vmap` was at work."""

    def __init__(self, entry: CodeType) -> None:
        super().__init__()
        self.transformed = False
        self.structure = Structure()
        self.notes: tuple[str, ...] = ()
        self.buffers: dict[str, Tensor] = {}
        self.stand_ins: dict[int, str] = {}
        """The name among `buffers` of each tensor that export has put in the place of one, by its identity."""
        self._entry, self._locator = entry, Locator()
        self._before: dict[int, tuple[nn.Module, dict[str, Any], dict[str, Tensor | None]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        frames = list(self._frames(sys._getframe(1)))
        name = getattr(func, "__name__", "").split(".")[0]
        for module in running_modules(frames, torch_private.MODULE_CALL) + running_modules(frames, "forward"):
            if id(module) not in self._before:
                self._before[id(module)] = module, dict(vars(module)), dict(torch_private.own_buffers(module))
        if func in (Tensor.backward, torch.autograd.backward):
            raise CaptureError("backward() writes to the model; take the gradient with torch.func.grad")
        if torch_private.under_transform() or func is torch.autograd.grad:
            self.transformed = True
            func = substitutes.UNDER_GRADIENTS.get(func, func)
        if _IN_PLACE.fullmatch(name) and args and _is_real(args[0]):
            # A batch norm counts its calls in training mode, which is reported later and with more to say.
            if not isinstance(sys._getframe(1).f_locals.get("self"), torch_private.BatchNorm):
                raise CaptureError("a tensor from outside the function is changed in place; clone it first")
            return args[0]
        if name == "__bool__" and (flag := self._known(args[0])) is not None:
            return bool(flag)
        if name == "__bool__" and (passing := _passing_answer(frames)) is not None:
            return passing
        if name == "__getitem__":
            args = args[0], tuple(self._indices(args[1])) if isinstance(args[1], tuple) else self._index(args[1])
        if name != "__get__":
            args = tuple(map(_uncompressed, args))
        with self._locator.noting(frames, "repeat" if name in ("enter_loop", "leave_loop") else name.strip("_")):
            return substitutes.ALWAYS.get(func, func)(*args, **(kwargs or {}))

    def restore_modules(self) -> bool:
        """Takes back what modules stored on themselves, and says whether one replaced a buffer by its next value."""
        stateful = False
        for module, attributes, buffers in self._before.values():
            restore_attributes(module, attributes)
            for name, new in list(torch_private.own_buffers(module).items()):
                if new is None or new is buffers.get(name) or _is_real(new) or id(new) in self.stand_ins:
                    continue
                if name in buffers:
                    old = torch_private.own_buffers(module)[name] = buffers[name]
                    stateful |= old is not None and old.shape == new.shape
                else:
                    del torch_private.own_buffers(module)[name]
        return stateful

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame.f_code is not self._entry:
            yield frame
            frame = frame.f_back

    def _known(self, item: Tensor) -> Any:
        """The value of a buffer or of a tensor from outside, as an array, or None."""
        original = self.buffers.get(self.stand_ins.get(id(item), ""), item)
        if not _is_real(original):
            return None
        with torch_private.without_tracers(), torch_private.without_transforms():
            return original.detach().cpu().double().numpy()

    def _indices(self, items: tuple[object, ...]) -> Iterator[object]:
        """With each known Boolean mask as the positions that it selects, so that the result has a known shape."""
        for item in items:
            mask = self._known(item) if isinstance(item, Tensor) and item.dtype == torch.bool and item.dim() else None
            yield from (
                [item] if mask is None else (torch.tensor(each.tolist(), dtype=torch.int64) for each in mask.nonzero())
            )

    def _index(self, item: object) -> object:
        return tuple(self._indices((item,))) if isinstance(item, Tensor) else item


def _uncompressed(item: Any) -> Any:
    """A sparse matrix from outside by its coordinates, the only sparse layout that can be traced."""
    if not _is_real(item) or item.layout in (torch.strided, torch.sparse_coo):
        return item
    with torch_private.without_tracers(), torch_private.without_transforms():
        return item.to_sparse_coo()


def _is_real(item: Any) -> bool:
    return type(item) in (Tensor, nn.Parameter) and not torch_private.is_transformed(item)


def restore_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    for name in vars(module).keys() - attributes.keys():
        del vars(module)[name]
    vars(module).update(attributes)


def _passing_answer(frames: Sequence[FrameType]) -> bool | None:
    """If a library asks for a tensor's truth only to raise an error, the answer with which it does not."""
    frame = next((each for each in frames if each.f_code.co_name != "__torch_function__"), None)
    if frame is None:
        return None
    file = frame.f_code.co_filename
    if not (file.startswith(LIBRARIES) or any(folder in file for folder in _INSTALLED)):
        return None
    names = [each.opname for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]
    jump, *rest = (name for name in names if name not in ("TO_BOOL", "EXTENDED_ARG"))
    if not (jump.startswith("POP_JUMP") and jump.endswith(("TRUE", "FALSE"))):
        return None
    end = next((name for name in rest if "JUMP" in name or name.startswith(("RETURN", "RAISE", "YIELD"))), "")
    return jump.endswith("TRUE") if end.startswith("RAISE") else None
