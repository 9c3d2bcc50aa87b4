"""A program and its workspace: the ways to get them, and pipelines over them."""

import inspect
import os
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ringloom.backend.running.interface import bind_arguments
from ringloom.compile.frontends.slots.capture import capture, ordered_specs
from ringloom.compile.frontends.slots.tracer import call_with
from ringloom.compile.pipelines.interpreted import interpreted_passes
from ringloom.ir import Program
from ringloom.ir.specs import InputSpec
from ringloom.pipeline import Compilation, CompileWorkspace, PassReport, PassResult
from ringloom.pipeline.rewrite import run_in_workspace
from ringloom.pipeline.sequence import PassSequence


class Workspace(CompileWorkspace):
    """What a run may use, by name: `engine`, `evaluation_keys`, `public_key`, `materials`, `resources`,
    `material_resolver`, `resource_resolver`, `handlers` and `torch_handlers`; and whatever passes attach."""


class Pass(Protocol):
    """One step of a `PassPipeline`. It may edit the program, which the pipeline owns."""

    @property
    def name(self) -> str:
        """The name in reports, and for `PassPipeline.before`, `after` and `replace`, such as "late-rescale"."""

    def run(self, program: Program, workspace: MutableMapping[Any, Any], /) -> PassResult:
        """Returns the new program, or the edited one, with an account of the changes."""


@dataclass(frozen=True)
class PipelineResult:
    """The final program, the caller's own workspace, and a report for each pass."""

    program: Program
    workspace: MutableMapping[Any, Any]
    reports: tuple[PassReport, ...]


class PassPipeline(PassSequence[Pass]):
    """Passes that run in the order given. That it completes is no evidence that the program can run."""

    def run(self, program: Program, workspace: MutableMapping[Any, Any] | None = None) -> PipelineResult:
        """Runs the passes on one clone of the program, and verifies it after each."""
        compilation = self._run(Compilation(program, Workspace() if workspace is None else workspace), _invoke)
        reports = tuple(replace(report, decisions=()) for report in compilation.reports)
        return PipelineResult(compilation.program, compilation.workspace, reports)


def _invoke(step: Any, compilation: Compilation) -> PassResult:
    """A pass that takes only a compilation gets one over the same program and workspace."""
    try:
        inspect.signature(step.run).bind(compilation.program, compilation.workspace)
    except TypeError:
        return run_in_workspace(step.run, compilation.program, compilation.workspace)
    return step.run(compilation.program, compilation.workspace)


def default_pipeline() -> PassPipeline:
    """Lowers captured arithmetic to `ckks`, inserts relinearizations and rescales, and moves them behind sums."""
    return PassPipeline(interpreted_passes())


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
