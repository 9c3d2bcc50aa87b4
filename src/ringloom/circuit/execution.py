"""Turns a circuit's program into a function of ciphertexts, for one set of keys and one device."""

import math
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
from ringloom.compile.pipelines.lower_and_fuse import server_pipeline
from ringloom.pipeline import Compilation, CompileWorkspace
from ringloom.rns.queueing import queueing
from ringloom.support import threads
from ringloom.support.arrays import is_cpu
from ringloom.support.collector import collector_paused
from ringloom.support.errors import DeviceError, InputError

# Room for a second bootstrap beside the first, and for the diagonals of the next few kernels.
_QUEUE_LIMBS = 1024
QUEUE_SHARE = 1 / 4
"""Of the memory that is to spare."""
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
def cache_within(memory: float, compilation: Compilation, interface: Interface) -> tuple[Cache, int]:
    """The cache and the bytes for the queue of a server that may add so many bytes to its process.

    They have what its working set leaves.
    """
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
    queue = queue_bytes(interface, int(memory) - least)
    budget = int(memory) - least - queue
    return Cache(budget, min(reused_bytes(config, interface.keys, work), budget)), queue


def queue_bytes(interface: Interface, spare: float = math.inf) -> int:
    """What each call gives of so many `spare` bytes to its queue of kernels.

    It is none for a circuit that does not bootstrap, whose kernels are too few to repay it.
    """
    config = interface.config
    return int(min(_QUEUE_LIMBS * 8 * config.n, QUEUE_SHARE * spare)) if config.precision_bits else 0


@collector_paused()
def link_circuit(
    compilation: Compilation,
    keys: EvaluationKeys,
    device: str | torch.device,
    cache: Cache = shared_cache,
    queue: int = 0,
) -> Callable[..., tuple[Ciphertext, ...]]:
    """The program as a function, with an argument for each ciphertext and public tensor, that returns ciphertexts.

    On several threads of a CPU, its kernels run out of order within `queue` bytes.
    """
    backend = OperationBackend(device)
    backend.cache = cache
    lowered = lower_circuit(compilation, keys.config, backend)
    workspace = CompileWorkspace({**lowered.workspace, "evaluation_keys": keys})
    executable = backend.link(Compilation(lowered.program, workspace, material_bindings=lowered.material_bindings))

    def call(*arguments: Any) -> tuple[Ciphertext, ...]:
        # An observer times each operation, and so has to see it run.
        is_queued = queue and is_cpu(backend.kernels.torch_device) and threads.allowed() > 1 and not is_observed()
        with executable.showing_progress("Running"), queueing(queue) if is_queued else nullcontext():
            return tuple(executable.run_flat(*arguments))

    return call
