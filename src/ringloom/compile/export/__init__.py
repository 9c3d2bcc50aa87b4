"""Captures a PyTorch model through `torch.export`, as a program of tensor-level operations."""

from typing import Any


def __getattr__(name: str) -> Any:
    # `loops.repeat` also serves plain PyTorch, so importing it must not load the compiler.
    if name == "capture_circuit":
        from ringloom.compile.export.capture import capture_circuit

        return capture_circuit
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
