"""Runs preserved Torch calls: audited targets on public values, and others only through `torch_handlers`."""

from collections.abc import Callable, Mapping
from typing import Any

from xdsl.ir import Operation

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import Implementation, Step
from ringloom.ir import get_attribute
from ringloom.ir.dialects import torch
from ringloom.ir.locations import describe
from ringloom.support.errors import RingloomError


def authorised_callable(op: Operation, workspace: Mapping[Any, Any]) -> Callable[..., Any] | None:
    """What a call may run: its audited target, or else the workspace's handler for it."""
    handlers = workspace.get("torch_handlers", {})
    handler = handlers.get(get_attribute(op, torch.TARGET)) if isinstance(handlers, Mapping) else None
    return torch.audited_callable(op) or (handler if callable(handler) else None)


def _call(op: Operation, context: ExecutionContext) -> Step:
    function = authorised_callable(op, context.workspace)
    if function is None:
        target = get_attribute(op, torch.TARGET)
        raise RingloomError(
            f'{describe(op)} is not authorised. Bind a callable as workspace["torch_handlers"][{target!r}].'
        )

    def step(*operands: object) -> object:
        args, kwargs = torch.call_arguments(op, operands)
        return function(*args, **kwargs)

    return step


IMPLEMENTATIONS = (Implementation(torch.Call.name, _call),)
