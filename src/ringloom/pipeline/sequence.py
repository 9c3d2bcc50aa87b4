"""`Pipeline`: passes in a stated order.

A pipeline clones the program once, runs its passes in the order given, and verifies the structure after each. An
invalid result raises `PassError` (in `jit`, `JitPassError`) with the pass's name. The workspace and the materials are
shared with the caller. `then`, `before`, `after` and `replace` return new pipelines; a name must match exactly one of
`names`.

A pass visits every function, and leaves what it does not recognise, including all that stands in the region of an
unknown operation. No optimisation bypasses an operation that requests an implementation by `ringloom.implementation`. A
pass's report has diagnostics, `DecisionRecord`s (in `compile` only) and five counters: the candidates `matched`, those
of them `transformed` or `skipped`, and the further operations `inserted` and `removed`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar

from ringloom.ir import Program
from ringloom.pipeline.compilation import Compilation, PassReport, PassResult
from ringloom.support.errors import FormatError, RingloomError


class PassError(RingloomError):
    """A pass returned an invalid program, or found the program unfit for what was asked of it."""


class Pass(Protocol):
    """One step of a pipeline. It may edit `compilation.program`, which the pipeline owns."""

    @property
    def name(self) -> str:
        """The name in reports, and for `Pipeline.before`, `after` and `replace`, such as "inline-calls"."""

    def run(self, compilation: Compilation, /) -> PassResult:
        """Returns the new program, or the edited one, with an account of the changes."""


AnyPass = TypeVar("AnyPass")


@dataclass(frozen=True)
class PassSequence(Generic[AnyPass]):
    """The editing and the running that both kinds of pipeline share."""

    passes: tuple[AnyPass, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "passes", tuple(self.passes))
        for step in self.passes:
            name = getattr(step, "name", None)
            if isinstance(step, type) or not (
                isinstance(name, str) and name.strip() and callable(getattr(step, "run", None))
            ):
                raise TypeError(f"{step!r} is not a pass: an instance with a non-empty `name` and a method `run`")

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the passes, in order."""
        return tuple(getattr(step, "name") for step in self.passes)  # noqa: B009

    def then(self, *passes: AnyPass) -> Self:
        """A new pipeline that ends with further passes."""
        return type(self)((*self.passes, *passes))

    def before(self, name: str, *passes: AnyPass) -> Self:
        """A new pipeline with passes before the only one of that name."""
        index = self._index(name)
        return type(self)((*self.passes[:index], *passes, *self.passes[index:]))

    def after(self, name: str, *passes: AnyPass) -> Self:
        """A new pipeline with passes after the only one of that name."""
        index = self._index(name) + 1
        return type(self)((*self.passes[:index], *passes, *self.passes[index:]))

    def replace(self, name: str, *passes: AnyPass) -> Self:
        """A new pipeline with passes, or none, in place of the only one of that name."""
        index = self._index(name)
        return type(self)((*self.passes[:index], *passes, *self.passes[index + 1 :]))

    def _index(self, name: str) -> int:
        if (count := self.names.count(name)) != 1:
            raise ValueError(
                f"{count} passes are named {name!r}, not one; build a tuple from .passes. Names: {self.names}"
            )
        return self.names.index(name)

    def _run(
        self,
        compilation: Compilation,
        invoke: Callable[[Any, Compilation], PassResult],
        observer: Callable[[Compilation], None] | None = None,
    ) -> Compilation:
        compilation.program.verify()
        compilation = replace(compilation, program=compilation.program.clone())
        for step in self.passes:
            compilation = compilation._through(step, partial(_after_pass, step, invoke))
            if observer is not None:
                observer(compilation)
        return compilation


def _after_pass(step: Any, invoke: Callable[[Any, Compilation], PassResult], compilation: Compilation) -> Compilation:
    result = invoke(step, compilation)
    if not isinstance(result, PassResult) or not isinstance(result.program, Program):
        raise PassError(f"the pass {step.name!r} must return a PassResult that holds a Program")
    try:
        result.program.verify()
    except FormatError as error:
        raise PassError(f"the pass {step.name!r} returned an invalid program: {error}") from error
    report = PassReport(step.name, result.stats, tuple(result.diagnostics), tuple(result.decisions))
    return replace(compilation, program=result.program, reports=(*compilation.reports, report))


class Pipeline(PassSequence[Pass]):
    """Passes that run in the order given. It infers no dependency and reorders nothing."""

    def run(self, compilation: Compilation, *, observer: Callable[[Compilation], None] | None = None) -> Compilation:
        """Runs the passes on one clone of the program, and verifies it after each; `observer` then sees it.

        The result shares the workspace and the material bindings, and has one more report for each pass.
        """
        if not isinstance(compilation, Compilation):
            raise TypeError(f"a Pipeline runs on a Compilation, not a {type(compilation).__name__}")
        return self._run(compilation, lambda step, current: step.run(current), observer)
