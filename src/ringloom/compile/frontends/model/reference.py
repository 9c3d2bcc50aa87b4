"""Runs the user's own function on the samples. Its results are what every stage of a circuit is held to."""

import math
import threading
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.modules.module import register_module_forward_pre_hook

from ringloom.compile.analysis.runs import CHAINED, following
from ringloom.compile.frontends.model.inputs import CallForm
from ringloom.compile.frontends.model.tracing import one_at_a_time, without_objects
from ringloom.compile.frontends.model.watching import restore_attributes
from ringloom.compile.tensor.request import Request, Samples
from ringloom.compile.tensor.signature import Signature
from ringloom.support import trees
from ringloom.support.errors import CaptureError
from ringloom.support.progress import announce


class _Labels(UserList[tuple[Any, ...]]):
    """Not a list, as a trace takes back what a module does to its own lists."""


class Labelled(NamedTuple):
    """`labels[indices]`, kept apart, so that the labels may be strings and a client can choose between tied ones."""

    indices: Tensor
    labels: np.ndarray

    def as_numbers(self) -> Tensor:
        if self.labels.dtype.kind not in "biuf":
            raise CaptureError("it computes with labels that are strings")
        labels = torch.tensor(self.labels)
        if np.array_equal(self.labels, np.arange(len(labels))):
            return self.indices.to(labels.dtype)
        return ((self.indices[..., None] == torch.arange(len(labels))) * labels).sum(-1)


class StandIn(nn.Module):
    """A model from another library: `forward` is its translation, and `original` runs the model itself.

    A result of class labels becomes their indices. Once it has run, `labels` has each result's labels, if any.
    """

    takes_any_rows = False
    """Whether `original` treats each row by itself, so that one call serves all samples."""
    has_users_code = False
    """Whether `forward` runs Python code of the user's, which may take another way on another number of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.labels = _Labels()

    def original(self, *inputs: Tensor) -> Any:
        raise NotImplementedError

    def _results(self, results: Sequence[Any]) -> Any:
        self.labels[:] = [tuple(y.labels.tolist()) if isinstance(y, Labelled) else () for y in results]
        tensors = tuple(y.indices if isinstance(y, Labelled) else y for y in results)
        return tensors if len(tensors) > 1 else tensors[0]

    def as_tensors(self, results: Sequence[Any]) -> tuple[Tensor, ...]:
        """The original model's results in the form of the translation's: each label becomes its index."""
        return tuple(
            torch.from_numpy((np.asarray(y)[..., None] == np.array(labels)).argmax(-1) if labels else np.array(y))
            for y, labels in zip(results, self.labels, strict=True)
        )


@dataclass(frozen=True, eq=False)
class UserFunction:
    """The function as the user gave it, on flat lists of tensors."""

    function: Callable[..., Any]
    form: CallForm
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, function: Any, examples: Sequence[Tensor], form: CallForm) -> Self:
        if isinstance(function, ExportedProgram):
            # The graph then takes any shapes that its operations do.
            function = function.module(check_guards=False)
            function.validate_inputs = False
        return cls(function, form, tuple(example.dtype for example in examples))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """The results, or None if the function refuses these inputs. It gets copies, in the example's dtypes."""
        function = self.function.original if isinstance(self.function, StandIn) else self.function
        leaves = [x.to(dtype, copy=True) for x, dtype in zip(inputs, self.dtypes, strict=True)]
        try:
            with one_at_a_time(), _leaving_modules_untouched(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                return trees.leaves(without_objects(self.form.call(function, leaves))[0])
        except MemoryError:
            raise
        except Exception:
            return None


@contextmanager
def _leaving_modules_untouched() -> Iterator[None]:
    """Takes back the attributes that modules set on themselves as they run."""
    before: dict[int, tuple[nn.Module, dict[str, Any]]] = {}
    thread = threading.get_ident()

    def note(module: nn.Module, _: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and threading.get_ident() == thread and id(module) not in before:
            before[id(module)] = module, dict(vars(module))

    try:
        with register_module_forward_pre_hook(note):
            yield
    finally:
        for module, attributes in before.values():
            restore_attributes(module, attributes)


def marks_of(indices: Tensor, length: int) -> Tensor:
    """1 at each index along a new last axis. The others are NaN, as a tie would mark them too."""
    return torch.where(indices[..., None] == torch.arange(length), 1.0, math.nan)


def with_results(function: UserFunction, inputs: tuple[Tensor, ...], signature: Signature, request: Request) -> Samples:
    """The samples with what the function gives on each, and NaN where that is no finite number."""
    total = len(inputs[0])
    ends = min(request.calls, 2)  # the first call and, with feedback, the last
    results = tuple(
        torch.full(
            (total, ends, *y.shape), math.nan, dtype=torch.float32 if y.dtype == torch.float32 else torch.float64
        )
        for y in signature.results
    )
    by_rows = isinstance(function.function, StandIn) and function.function.takes_any_rows
    together = function([x.flatten(0, 1) for x in inputs]) if by_rows else None
    for number in range(total):
        fed: dict[int, Tensor] = {}
        for call in range(request.calls if number < CHAINED else 1):
            announce()
            chosen = following(torch.tensor(number), call, total) if call else number
            if together is None:
                outputs = function([fed.get(position, x[chosen]) for position, x in enumerate(inputs)])
            else:
                outputs = [y.unflatten(0, (total, -1))[number] for y in together]
            if outputs is None or len(outputs) != len(results):
                break
            outputs = [
                marks_of(y, spec.shape[-1]) if spec.choice else y
                for y, spec in zip(outputs, signature.results, strict=True)
            ]
            if [y.shape for y in outputs] != [y.shape for y in signature.results]:
                break
            fed = {position: outputs[output] for output, position in request.feedback.items()}
            if call in (0, request.steps):
                for result, y in zip(results, outputs, strict=True):
                    result[number, min(call, 1)] = y
    return Samples(inputs, tuple(result.nan_to_num_(math.nan, math.nan, math.nan) for result in results))
