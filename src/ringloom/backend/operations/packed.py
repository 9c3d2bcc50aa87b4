"""Lays out public tensors in slots."""

import torch

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step
from ringloom.ir.dialects import packed
from ringloom.ir.operations import Op


def _pack(op: Op, context: ExecutionContext) -> Step:
    layout = packed.layout_of(op)

    def pack(values: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        whole = torch.as_tensor(values, dtype=torch.float64).detach().cpu().broadcast_to(layout.shape)
        parts = torch.from_numpy(layout.pack(whole.numpy())).unbind()
        return parts if len(parts) > 1 else parts[0]

    return pack


IMPLEMENTATIONS = (Implementation(packed.Pack.name, _pack),)
