"""Turns a circuit's program into a function of ciphertexts, for one set of keys and one device."""

from collections.abc import Callable
from contextlib import nullcontext
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ringloom.backend import OperationBackend
from ringloom.backend.running.schedule import is_observed
from ringloom.backend.running.weights import WeightOwner
from ringloom.ckks import Ciphertext, CkksConfig, EvaluationKeys
from ringloom.ckks.cache import Cache, shared_cache
from ringloom.client.interface import Interface
from ringloom.compile.pipelines.lower_and_fuse import is_queued, server_pipeline
from ringloom.pipeline import Compilation, CompileWorkspace
from ringloom.rns.queueing import queueing
from ringloom.support import threads
from ringloom.support.arrays import is_cpu
from ringloom.support.collector import collector_paused
from ringloom.support.errors import DeviceError, InputError

_lowered: WeakKeyDictionary[Compilation, dict[object, Compilation]] = WeakKeyDictionary()


def lower_circuit(compilation: Compilation, config: CkksConfig, backend: OperationBackend) -> Compilation:
    """The fused program, which holds no key. All the servers on one device share it, and so its encoded weights."""
    by_device = _lowered.setdefault(compilation, {})
    if backend.kernels not in by_device:
        workspace = CompileWorkspace({**compilation.workspace, CkksConfig: config, WeightOwner: WeightOwner()})
        own = Compilation(compilation.program, workspace, material_bindings=dict(compilation.material_bindings))
        by_device.setdefault(backend.kernels, server_pipeline(backend, own.program).run(own))
    return by_device[backend.kernels]


@collector_paused()
def cache_within(memory: float, compilation: Compilation, interface: Interface) -> Cache:
    """The cache of a server that may add so many bytes to its process: what its working set leaves of them."""
    from ringloom.compile.planning.costs import Costs
    from ringloom.compile.planning.memory import reused_bytes, working_bytes

    if isinstance(memory, bool) or not isinstance(memory, Real) or not 0 <= float(memory) < 2**63:
        raise InputError(f"memory is a number of bytes, such as 8e9, not {memory!r}.")
    program, config = compilation.program, interface.config
    costs = Costs(config, compilation.material_bindings)
    work = {op: costs.ckks(op) for op in program.function().body.walk()}
    if memory < (least := working_bytes(program, config, work)):
        raise DeviceError(
            f"This circuit needs at least memory={least} ({least / 1e9:.2f} GB) beside its keys, and was given "
            f"{memory:.0f}. Allow more, or build it for a smaller example."
        )
    budget = int(memory) - least
    return Cache(budget, min(reused_bytes(config, interface.keys, work), budget))


@collector_paused()
def link_circuit(
    compilation: Compilation, keys: EvaluationKeys, device: str | torch.device, cache: Cache = shared_cache
) -> Callable[..., tuple[Ciphertext, ...]]:
    """The program as a function, with an argument for each ciphertext and public tensor, that returns ciphertexts."""
    backend = OperationBackend(device)
    backend.cache = cache
    lowered = lower_circuit(compilation, keys.config, backend)
    workspace = CompileWorkspace({**lowered.workspace, "evaluation_keys": keys})
    executable = backend.link(Compilation(lowered.program, workspace, material_bindings=lowered.material_bindings))
    may_queue = is_cpu(backend.kernels.torch_device) and is_queued(compilation.program)

    def call(*arguments: Any) -> tuple[Ciphertext, ...]:
        # An observer times each operation, and so has to see it run.
        queue = queueing(keys.config.n) if may_queue and threads.allowed() > 1 and not is_observed() else nullcontext()
        with executable.showing_progress("Running"), queue:
            return tuple(executable.run_flat(*arguments))

    return call
