"""`repeat`: a loop that runs in plain PyTorch, and stays a loop in a circuit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor

from ringloom.ckks.capturing import current_capture
from ringloom.support.errors import CaptureError, InputError
from ringloom.support.torch_private import pytree, under_transform
from ringloom.support.trees import ordered_like

State = TypeVar("State")


class _Capture(threading.local):
    active = False


_capture = _Capture()

# While `build` traces, the body runs once between these two markers. They exist only on fake tensors.
_library = torch.library.Library("ringloom", "DEF")
_library.define("enter_loop(int rounds, Tensor[] state) -> Tensor[]")
_library.define("leave_loop(Tensor[] entered, Tensor[] state) -> Tensor[]")
for _name in ("enter_loop", "leave_loop"):
    _library.impl(_name, lambda _, state: [torch.empty_like(tensor) for tensor in state], "Meta")


@contextmanager
def keeping_loops() -> Iterator[None]:
    before, _capture.active = _capture.active, True
    try:
        yield
    finally:
        _capture.active = before


def repeat(n: int, body: Callable[[State], State], state: State) -> State:
    """Applies `body` to `state` n times, and returns the last state.

    `state` is a tensor, or a tuple, list or dict of tensors, and `body` returns the same shapes. In a circuit it is
    compiled once, so it must do the same in each round: carry a counter in `state`, not in a Python variable.
    """
    if isinstance(n, bool) or not isinstance(n, Integral) or n < 0:
        raise InputError(
            f"repeat needs a fixed count from zero up, not {n!r}; for one given at run time use torch.while_loop"
        )
    if not torch.compiler.is_dynamo_compiling() and (eager := current_capture.get()) is not None:
        return eager.repeat(int(n), body, state)
    # A gradient through the loop needs every round, and the markers mean nothing inside `torch.cond`'s own tracer.
    if torch.compiler.is_dynamo_compiling() or not _capture.active or n < 2 or under_transform():
        for _ in range(n):
            state = body(state)
        return state
    before, nesting = pytree.tree_flatten(state)
    if not all(isinstance(leaf, Tensor) for leaf in before):
        raise CaptureError("the state of repeat must hold only tensors; write a number as torch.tensor(number)")
    entered = torch.ops.ringloom.enter_loop(int(n), before)
    returned = ordered_like(body(pytree.tree_unflatten(entered, nesting)), state)
    after = pytree.tree_leaves(returned)
    shapes = [[tuple(getattr(leaf, "shape", ["no tensor"])) for leaf in leaves] for leaves in (before, after)]
    if shapes[0] != shapes[1]:
        raise CaptureError(
            f"the body of repeat takes a state of shapes {shapes[0]} and returns {shapes[1]}; they must agree"
        )
    return pytree.tree_unflatten(torch.ops.ringloom.leave_loop(entered, after), pytree.tree_structure(returned))
