"""Runs copies and transfers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step
from ringloom.ckks.values import Value
from ringloom.ir.dialects import memory
from ringloom.ir.operations import Op
from ringloom.kernels import open_device
from ringloom.rns import Residues


def _on_storage(function: Callable[[torch.Tensor], torch.Tensor]) -> Step:
    def step(x: Any) -> Any:
        if isinstance(x, Value):
            return replace(x, residues=Residues(function(x.data), x.residues.basis))
        return function(x) if isinstance(x, torch.Tensor) else x

    return step


def _transfer(op: Op, context: ExecutionContext) -> Step:
    device = open_device(op.get("device")).torch_device
    return _on_storage(lambda data: data.to(device))


IMPLEMENTATIONS = (
    Implementation(memory.Copy.name, lambda op, context: _on_storage(torch.clone)),
    Implementation(memory.Transfer.name, _transfer),
)
