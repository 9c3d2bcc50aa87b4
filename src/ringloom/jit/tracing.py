"""Ways to get a program."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ringloom.backend.running.interface import bind_arguments
from ringloom.compile.frontends.slots.capture import capture, ordered_specs
from ringloom.compile.frontends.slots.tracer import call_with
from ringloom.ir import Program
from ringloom.ir.specs import InputSpec
from ringloom.jit.pipeline import Workspace


@dataclass(frozen=True)
class TraceResult:
    """A captured program, a workspace that holds its materials, and the function in the clear on the same arguments."""

    program: Program
    workspace: Workspace
    reference: Callable[..., Any]


def trace(function: Callable[..., Any], *, inputs: Mapping[str, InputSpec]) -> TraceResult:
    """Captures a function or a module, as `ringloom.compile.capture` does."""
    compilation = capture(function, inputs=inputs)
    specs = ordered_specs(function, inputs)
    statics = {name: spec.static_value for name, spec in specs.items() if spec.role == "static"}
    names = [name for name in specs if name not in statics]

    def reference(*arguments: object, **keywords: object) -> Any:
        values = dict(zip(names, bind_arguments(names, arguments, keywords), strict=True))
        return call_with(function, values | statics)

    return TraceResult(compilation.program, Workspace(materials=compilation.material_bindings), reference)


def parse(text: str) -> Program:
    """Reads program text."""
    return Program.parse(text)


def load(path: str | os.PathLike[str]) -> Program:
    """Reads a file of program text."""
    return Program.load(path)
