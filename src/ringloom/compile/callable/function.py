"""`compile`: captures, specialises, lowers and links a function when it is called, and guards what it has made."""

import functools
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from time import perf_counter
from types import MethodType
from typing import Any, NamedTuple, overload

from torch import fx

from ringloom.backend import OperationBackend, ProgramExecutable
from ringloom.backend.running import interface
from ringloom.ckks import CkksConfig
from ringloom.ckks.capturing import current_capture
from ringloom.ckks.values import Value
from ringloom.compile.callable.signature import CallSignature, guard_key
from ringloom.compile.callable.tiers import Specialization
from ringloom.compile.frontends.bindings import Bindings, Guard, same_version
from ringloom.compile.frontends.eager.capture import EagerCapture, named_arguments
from ringloom.compile.frontends.slots.capture import capture, ordered_specs
from ringloom.compile.frontends.slots.tracer import SlotProxy
from ringloom.compile.pipelines.lower_and_fuse import default_lower_and_fuse_pipeline
from ringloom.ir import Program
from ringloom.ir.ckks_state import state_facts
from ringloom.ir.rewriting import reconcile_types
from ringloom.ir.specs import InputSpec, static
from ringloom.ir.types import refine
from ringloom.pipeline import Compilation, CompileWorkspace, Pipeline
from ringloom.support.errors import CaptureError, InputError

# A function that needs more versions than this changes with every call, and compiling it again would not pay.
MAX_SPECIALIZATIONS = 32
_PROXIES = frozenset((fx.Proxy, SlotProxy))

Source = Callable[..., Any] | Compilation | Program
PipelineChoice = Pipeline | Callable[[CallSignature], Pipeline] | None


@dataclass(frozen=True)
class CompileStats:
    """The history of a compiled function.

    `tiers` counts the calls that ran as "baseline" and as "optimized". A guard fails when there is compiled code and
    none of it fits a call. `loop_transfers` counts the loops that moved to optimised code between two rounds.
    `break_even` is the number of calls that repay optimising the latest signature: `None` unless both tiers have been
    measured and the second is faster.
    """

    calls: int
    tiers: Mapping[str, int]
    specializations: int
    guard_failures: int
    loop_transfers: int
    compile_seconds: float
    break_even: int | None


class _Entry(NamedTuple):
    guards: Sequence[Guard]
    code: Specialization


class CompiledFunction:
    """What `compile` returns. Any thread may call it. It keeps the code for the 32 signatures used last."""

    def __init__(
        self,
        source: Source,
        inputs: Mapping[str, InputSpec] | None,
        pipeline: PipelineChoice,
        backend: OperationBackend | None,
        tiered: bool,
    ) -> None:
        source = source.captured_source() if isinstance(source, CompiledFunction) else source
        if callable(source):
            functools.update_wrapper(self, source, updated=())
        self._source = Compilation(source) if isinstance(source, Program) else source
        self._inputs = None if inputs is None or not callable(source) else ordered_specs(source, inputs)
        self._pipeline, self._backend, self._tiered = pipeline, backend, tiered
        if isinstance(self._source, Compilation):
            self._names = interface.argument_names(self._source.program, self._source.program.function())
        self._cache: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._latest: Specialization | None = None
        self._counts: Counter[str] = Counter()
        self._other_seconds = 0.0
        self._counting, self._compiling = threading.Lock(), threading.RLock()

    def captured_source(self) -> Callable[..., Any]:
        """The function that an outer capture runs in this one's place."""
        if isinstance(self._source, Compilation):
            raise CaptureError("A compiled Program has no Python source, so it cannot be called during a capture.")
        return self._source

    @property
    def stats(self) -> CompileStats:
        """Calls, tiers, guard failures, compile time and the break-even count."""
        with self._counting:
            counts, codes = self._counts.copy(), [entry.code for entry in self._cache.values()]
        return CompileStats(
            calls=counts["baseline"] + counts["optimized"],
            tiers={tier: counts[tier] for tier in ("baseline", "optimized")},
            specializations=counts["specializations"],
            guard_failures=counts["guard_failures"],
            loop_transfers=counts["loop_transfers"] + sum(code.loop_transfers for code in codes),
            compile_seconds=self._other_seconds + sum(code.compile_seconds for code in codes),
            break_even=None if self._latest is None else self._latest.break_even,
        )

    def executable_for(self, /, *arguments: object, **keywords: object) -> ProgramExecutable:
        """The executable that a call on these arguments would run, compiled now if there is none."""
        return self._find(arguments, keywords)[0].executable

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if (outer := current_capture.get()) is not None:
            return outer.adapt(self)(*arguments, **keywords)
        if not _PROXIES.isdisjoint(map(type, (*arguments, *keywords.values()))):
            return self.captured_source()(*arguments, **keywords)
        code, leaves = self._find(arguments, keywords)
        result, tier = code.run(leaves)
        with self._counting:
            self._counts[tier] += 1
        return result

    def _find(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> tuple[Specialization, list[object]]:
        leaves: list[object] = []
        named = self._declared(arguments, keywords)
        if named is None:
            key: Hashable = guard_key(arguments, leaves), guard_key(keywords, leaves) if keywords else None
        else:
            specs = self._inputs or {}
            fixed = {name for name, spec in specs.items() if spec.role == "static"}
            leaves += [value for name, value in named.items() if name not in fixed]
            # A number is no part of a signature where the program takes it as an argument.
            key = tuple(
                guard_key(x, []) if n in fixed or not isinstance(x, int | float | complex) else None
                for n, x in named.items()
            )
        entry = self._valid(key)
        if entry is None:
            with self._compiling:
                entry = self._valid(key) or self._specialize(key, arguments, keywords, named)
        self._latest = entry.code
        return entry.code, leaves

    def _valid(self, key: Hashable) -> _Entry | None:
        with self._counting:
            if (entry := self._cache.get(key)) is None:
                return None
            self._cache.move_to_end(key)
        for guard in entry.guards:
            if not guard():
                return None
        return entry

    def _declared(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> dict[str, Any] | None:
        """The arguments by name, where names are declared. A call may leave out the static ones, or give others."""
        if isinstance(self._source, Compilation):
            return dict(zip(self._names, interface.bind_arguments(self._names, arguments, keywords), strict=True))
        if (specs := self._inputs) is None:
            return None
        whole = len(arguments) + len(keywords) == len(specs)
        names = [name for name, spec in specs.items() if whole or spec.role != "static" or name in keywords]
        given = dict(zip(names, interface.bind_arguments(names, arguments, keywords), strict=True))
        return {name: given.get(name, spec.static_value) for name, spec in specs.items()}

    def _specialize(
        self, key: Hashable, arguments: Sequence[object], keywords: Mapping[str, object], named: dict[str, Any] | None
    ) -> _Entry:
        start = perf_counter()
        if named is None:
            eager = EagerCapture(self.captured_source())
            source, guards = eager.run(arguments, keywords), eager.guards
            named = named_arguments(self.captured_source(), arguments, keywords)
        else:
            source, guards = self._capture_declared(named)
        engine = source.workspace.get("engine")
        backend = self._backend or OperationBackend(getattr(engine, "device_name", "cpu"))
        choice = self._pipeline or default_lower_and_fuse_pipeline(backend)
        pipeline = choice if isinstance(choice, Pipeline) else choice(CallSignature.of(named))
        if not isinstance(pipeline, Pipeline):
            raise InputError(
                f"The function that picks a pipeline must return a Pipeline, not {type(pipeline).__name__}."
            )
        self._other_seconds += perf_counter() - start
        entry = _Entry(guards, Specialization(source, pipeline, backend, self._tiered))
        with self._counting:
            self._counts.update(specializations=1, guard_failures=bool(self._cache))
            full = len(self._cache) >= MAX_SPECIALIZATIONS
            if old := self._cache.pop(key, None) or (self._cache.popitem(last=False)[1] if full else None):
                self._other_seconds += old.code.compile_seconds
                self._counts["loop_transfers"] += old.code.loop_transfers
            self._cache[key] = entry
        return entry

    def _capture_declared(self, named: dict[str, Any]) -> tuple[Compilation, list[Guard]]:
        """A program of the declared roles, with the states of this call in the types of its arguments."""
        guards: list[Guard] = []
        if isinstance(given := self._source, Compilation):
            source = Compilation(
                given.program.clone(), CompileWorkspace(given.workspace), given.reports, dict(given.material_bindings)
            )
        else:
            specs = {name: _specialized(spec, named[name]) for name, spec in (self._inputs or {}).items()}
            source = capture(given, inputs=specs)
            named = {n: x for n, x in named.items() if specs[n].role != "static"}
            # torch.fx computes at once whatever involves no argument, so any change to what it could read counts.
            bindings = Bindings(
                given,
                lambda item: bindings.adapt(item.captured_source()) if isinstance(item, CompiledFunction) else None,
            )
            bindings.adapt(given)
            bindings.watch_uncopied()
            guards = [*bindings.guards, *map(same_version, bindings.tensors)]
        for argument, (name, value) in zip(source.program.function().args, named.items(), strict=True):
            if isinstance(value, Value):
                source.workspace.setdefault(CkksConfig, value.config)
                if not isinstance(given, Compilation):
                    refine(argument, **state_facts(value.state))
            interface.argument_check(name, argument, source.workspace.get(CkksConfig))(value)
            if isinstance(value, Value):
                refine(argument, **state_facts(value.state))
        reconcile_types(source.program)
        return source, guards

    def __reduce__(self) -> str | tuple[type, tuple[object, ...]]:
        """A decorated function goes by its name, as any function does. Compiled code is never copied."""
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError):
            if attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        return CompiledFunction, (self._source, self._inputs, self._pipeline, self._backend, self._tiered)

    def __repr__(self) -> str:
        return f"CompiledFunction({getattr(self, '__qualname__', 'Program')})"


def _specialized(spec: InputSpec, value: object) -> InputSpec:
    if spec.role == "static":
        return static(value)
    if spec.role != "encrypted" or not isinstance(value, Value):
        return spec
    return replace(
        spec, level=value.depth, scale=value.scale, batch_mode="any" if value.batch_shape else spec.batch_mode
    )


@overload
def compile(
    function: Source,
    *,
    inputs: Mapping[str, InputSpec] | None = None,
    pipeline: PipelineChoice = None,
    backend: OperationBackend | None = None,
    tiered: bool = False,
) -> CompiledFunction: ...


@overload
def compile(
    *,
    inputs: Mapping[str, InputSpec] | None = None,
    pipeline: PipelineChoice = None,
    backend: OperationBackend | None = None,
    tiered: bool = False,
) -> Callable[[Source], CompiledFunction]: ...


def compile(
    function: Source | None = None,
    *,
    inputs: Mapping[str, InputSpec] | None = None,
    pipeline: PipelineChoice = None,
    backend: OperationBackend | None = None,
    tiered: bool = False,
) -> CompiledFunction | Callable[[Source], CompiledFunction]:
    """Compiles a function on its first call with each `CallSignature`. It is also a decorator, with or without options.

    The function makes engine calls, or with `inputs` does tensor arithmetic as for `capture`. A `Program` or a
    `Compilation` will do as well. `pipeline` replaces the default one, and may be a function of the signature.
    With `tiered`, calls run unfused until optimising would have paid.
    """
    if not (pipeline is None or isinstance(pipeline, Pipeline) or callable(pipeline)):
        raise InputError("pipeline must be a Pipeline, or a function from a CallSignature to one.")
    if not isinstance(backend, OperationBackend | None):
        raise InputError(f"backend must be an OperationBackend, not a {type(backend).__name__}.")
    if function is None:
        return functools.partial(compile, inputs=inputs, pipeline=pipeline, backend=backend, tiered=tiered)
    if not callable(function) and (inputs is not None or not isinstance(function, Compilation | Program)):
        raise InputError("compile takes a function, with `inputs` or without, or else a Program or a Compilation.")
    return CompiledFunction(function, inputs, pipeline, backend, bool(tiered))
