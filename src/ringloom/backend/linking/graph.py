"""Replays a linked program on a GPU as one CUDA graph, with no Python between its kernels.

From its second run on, each plan is one graph launch. A whole linked program, a circuit's included, is one graph launch
from its fourth call with arguments of the same states and shapes. Its temporaries then share one workspace. Changing a
weight in place starts the count again.

A program stays at one graph for each plan in these cases:

- It has a clear argument, which the host encodes on each call.
- It has an operation with an effect, such as a transfer, a handler or an exchange between ranks.
- Its weights do not fit the GPU, and are encoded on use.
- It is so long that its table of addresses would pass 256 MiB.
- The profiler is watching its operations.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.schedule import is_observed
from ringloom.ckks import Ciphertext, CkksEngine, Plaintext
from ringloom.ckks.values import Value
from ringloom.ir import operation_name
from ringloom.ir.analysis.effects import Effects
from ringloom.ir.dialects import core
from ringloom.ir.operations import Effect
from ringloom.kernels.cpu.runtime import CpuDevice
from ringloom.rns import Residues
from ringloom.support.torch_private import version

if TYPE_CHECKING:
    from ringloom.kernels.gpu.runtime import TritonDevice

Run = Callable[..., tuple[Any, ...]]
# The most kinds of arguments that one executable remembers.
_MAX_SIGNATURES = 16


def replayed(run: Run, context: ExecutionContext) -> Run:
    """`run`, which is the context's program, as a graph wherever one can stand for it."""
    ops = [op for function in context.program.functions for op in function.body.walk()]
    if not any(operation_name(op).startswith(("ringloom.ckks.", "ringloom.fusion.")) for op in ops):
        return run
    engine = context.engine
    if not isinstance(engine, CkksEngine) or isinstance(device := engine.evaluator.runner.kernels, CpuDevice):
        return run
    effects = Effects(context.program)
    if any(effects.of(op) is not Effect.NONE for op in ops):
        return run
    materials = [context.prepare(op)() for op in ops if isinstance(op, core.MaterialRef)]
    tensors = [x for x in materials if isinstance(x, torch.Tensor) and not x.is_inference()]
    return _Replayed(run, device, tensors)  # type: ignore[arg-type]


def _holding(x: Value, data: torch.Tensor) -> Value:
    residues = Residues(data, x.residues.basis)
    return replace(x, residues=residues, seeds=None) if isinstance(x, Ciphertext) else replace(x, residues=residues)


def _signature(x: Value) -> tuple[object, ...]:
    key_id = x.key_id if isinstance(x, Ciphertext) else None
    return type(x), x.config, x.state, x.content, key_id, x.residues.basis, x.data.shape, x.data.stride()


class _Replayed:
    """For each signature, the first call encodes weights and loads keys, the second is recorded, and the rest replay.

    The third loads the merged plan's kernels, so the fourth is the first that is a single graph launch.

    A call with clear arguments, which are encoded on the host, runs as it is: there each plan is a graph of its own.
    """

    def __init__(self, run: Run, device: "TritonDevice", materials: Sequence[torch.Tensor]) -> None:
        self._run, self._device, self._materials = run, device, materials
        self._known: dict[Hashable, Run | None] = {}

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if is_observed() or not all(type(x) in (Ciphertext, Plaintext) for x in arguments):
            return self._run(*arguments)
        values = [_holding(x, x.data.to(self._device.torch_device)) for x in arguments]
        # A weight that was changed in place is encoded again, and then a graph would still read the old one.
        key = (*map(_signature, values), *map(version, self._materials))
        if key not in self._known:
            if len(self._known) >= _MAX_SIGNATURES:
                self._known = {}
            self._known[key] = None
            return self._run(*values)
        if (known := self._known.get(key)) is not None:
            return known(*values)
        results, self._known[key] = self._record(values)
        return results

    def _record(self, values: Sequence[Value]) -> tuple[tuple[Any, ...], Run]:
        results: list[Any] = []

        def function(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            results.extend(self._run(*values))
            return [x.data for x in results if isinstance(x, Value)]

        _, replay = self._device.record(function, [x.data for x in values])
        if replay is None or not all(isinstance(x, Value) for x in results):
            return tuple(results), self._run
        models = [_holding(x, torch.empty(0)) for x in results]
        return tuple(results), lambda *given: tuple(map(_holding, models, replay([x.data for x in given])))
