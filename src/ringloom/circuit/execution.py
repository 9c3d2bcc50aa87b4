"""Turns a circuit's program into a function of ciphertexts, for one set of keys and one device."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ringloom.backend import OperationBackend
from ringloom.backend.running.weights import WeightOwner
from ringloom.ckks import Ciphertext, CkksConfig, EvaluationKeys
from ringloom.compile.pipelines.lower_and_fuse import default_lower_and_fuse_pipeline
from ringloom.pipeline import Compilation, CompileWorkspace

_lowered: WeakKeyDictionary[Compilation, dict[object, Compilation]] = WeakKeyDictionary()


def lower_circuit(compilation: Compilation, config: CkksConfig, backend: OperationBackend) -> Compilation:
    """The fused program, which holds no key. All the servers on one device share it, and so its encoded weights."""
    by_device = _lowered.setdefault(compilation, {})
    if backend.kernels not in by_device:
        workspace = CompileWorkspace({**compilation.workspace, CkksConfig: config, WeightOwner: WeightOwner()})
        own = Compilation(compilation.program, workspace, material_bindings=dict(compilation.material_bindings))
        by_device.setdefault(backend.kernels, default_lower_and_fuse_pipeline(backend).run(own))
    return by_device[backend.kernels]


def link_circuit(
    compilation: Compilation, keys: EvaluationKeys, device: str | torch.device
) -> Callable[..., tuple[Ciphertext, ...]]:
    """It takes an argument for each ciphertext and public tensor. Its results show nothing without the key."""
    backend = OperationBackend(device)
    lowered = lower_circuit(compilation, keys.config, backend)
    workspace = CompileWorkspace({**lowered.workspace, "evaluation_keys": keys})
    executable = backend.link(Compilation(lowered.program, workspace, material_bindings=lowered.material_bindings))

    def call(*arguments: Any) -> tuple[Ciphertext, ...]:
        with executable.showing_progress("Running"):
            return tuple(executable.run_flat(*arguments))

    return call
