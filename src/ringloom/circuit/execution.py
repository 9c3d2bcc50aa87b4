"""Turns a circuit's program into a function of ciphertexts, for one set of keys and one device."""

from collections.abc import Callable
from typing import Any

import torch

from ringloom.backend.context import ExecutionContext
from ringloom.ckks import Ciphertext, CkksEngine, EvaluationKeys
from ringloom.pipeline import Compilation


def link_circuit(
    compilation: Compilation, keys: EvaluationKeys, device: str | torch.device
) -> Callable[..., tuple[Ciphertext, ...]]:
    """It takes an argument for each ciphertext and public tensor, and gives results that show nothing without the key."""
    engine = CkksEngine(keys.config, keys=keys, device=device)
    workspace = {**compilation.workspace, "engine": engine}
    run = ExecutionContext(compilation.program, workspace, materials=compilation.material_bindings).prepare_function(
        "main"
    )

    def call(*arguments: Any) -> tuple[Ciphertext, ...]:
        return tuple(engine.evaluator.conceal(result) for result in run(*arguments))

    return call
