"""Decides whether a circuit may take more or fewer rows than its example had.

A captured program shows what a function does to the example's number of rows only. With one row, a mean over the rows
leaves no trace in it, and `x / len(x)` is a constant with any number. So the function is asked again, with another,
with many, and with each number at which its Python code takes another way.

To find those, the function runs with sizes that remember how they follow from the number of rows, and each comparison
of such a size is then tried on other numbers. A run can also answer those comparisons as if it had another number of
rows, and so take a way that would cost too much in earnest.
"""

import builtins
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ringloom.compile.analysis.rows import independent_rows
from ringloom.compile.analysis.runs import work_of
from ringloom.compile.frontends.model.program import lower_trace
from ringloom.compile.frontends.model.reference import StandIn, UserFunction
from ringloom.compile.frontends.model.tracing import one_at_a_time, trace
from ringloom.compile.tensor.scaling.merging import merge_linear_maps
from ringloom.compile.tensor.signature import Signature
from ringloom.pipeline import Compilation
from ringloom.support.errors import RingloomError

# Two runs of one function agree to this share of its result, or to what its dtype can hold.
_AGREEMENT = 1e-5
# A number of rows that few other sizes are multiples of.
_TELLING_ROWS = 11
# The function also runs on many rows: at most so many, and so many elements of all its values.
_MOST_ROWS = 16_411
_WORK = 2**24
# A loop over the rows turns at every number, so the search for branches ends after so many runs.
_MOST_RUNS = 24
Rule = Callable[[int], Any]
"""A size, or the outcome of a comparison, for each number of rows."""

_TRIED = (*range(1, 4097), *(2**power for power in range(13, 41)))
_ARRAYS = (Tensor, np.ndarray)
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def row_inputs(
    function: UserFunction, captured: Compilation, signature: Signature, samples: Sequence[Tensor]
) -> tuple[int, ...]:
    """The inputs whose rows may be cut into batches."""
    lengths = {result.shape[:1] for result in signature.results}
    if len(lengths) > 1 or lengths == {()}:
        return ()
    (rows,) = lengths.pop()
    positions = tuple(place for place, argument in enumerate(signature.arguments) if argument.shape[:1] == (rows,))
    if positions and rows > 1:
        positions = _proved(captured)
    if not positions:
        return ()

    period = rows * math.ceil(_TELLING_ROWS / rows)

    def batch(start: int, count: int) -> list[Tensor]:
        picked = torch.arange(start, start + count) % period
        return [
            each[picked // rows % len(each), picked % rows] if place in positions else each[0]
            for place, each in enumerate(samples)
        ]

    other = 5 if rows == 3 else 3
    if (together := function(batch(0, other))) is None:
        # The function refuses any other number of rows, so its program is all there is to go by.
        return positions if rows > 1 else ()
    # Where it refuses a batch, as it may a random one, those before are all that can be compared.
    apart = list(takewhile(bool, (function(batch(start, rows)) for start in range(0, period, rows))))
    expected = [torch.cat(each) for each in zip(*filter(None, apart), strict=True)]

    def agrees(results: list[Tensor] | None, count: int) -> bool:
        """A function that refuses so many rows gives nothing that a circuit could contradict."""
        return results is None or all(map(partial(_agree, count, period), results, expected))

    if not expected or not agrees(together, other):
        return ()
    affordable = min(_WORK * rows // work_of(captured.program.function().body.block), _MOST_ROWS)
    has_code = not isinstance(function.function, StandIn) or function.function.has_users_code
    if has_code and not all(agrees(*each) for each in _other_ways(function, partial(batch, 0), affordable)):
        return ()
    if rows > 1:
        return positions
    examples = [torch.zeros(x.shape, dtype=dtype) for x, dtype in zip(batch(0, other), function.dtypes, strict=True)]
    arguments = [replace(each, shape=tuple(x.shape)) for each, x in zip(signature.arguments, examples, strict=True)]
    try:
        wider = lower_trace(trace(function.function, examples, function.form), arguments).compilation
    except RingloomError:
        return ()
    return positions if _proved(wider) == positions and all(len(result) == other for result in together) else ()


def _other_ways(
    function: UserFunction, batch: Callable[[int], list[Tensor]], affordable: int
) -> Iterator[tuple[list[Tensor] | None, int]]:
    """The results, and their number of rows, for many rows and for each number at which the Python code turns."""
    # Only the sizes of tensors can be watched, so a stand-in runs its translation.
    watched = (
        replace(function, function=function.function.forward) if isinstance(function.function, StandIn) else function
    )
    waiting, tried = {_TELLING_ROWS, max(affordable, _TELLING_ROWS)}, set[int]()
    while waiting and len(tried) < _MOST_RUNS:
        tried.add(count := max(waiting))
        real = count if count <= affordable else min(count, _TELLING_ROWS)
        inputs, counter = batch(real), RowCounter(real, count)
        with one_at_a_time(), counter.watching():
            results = watched(inputs)
        # A function may balk at being watched.
        yield results or (function(inputs) if real == count else None), real
        waiting = (waiting | (counter.turning_points() if count >= _TELLING_ROWS else set())) - tried


def _proved(captured: Compilation) -> tuple[int, ...]:
    """The inputs with independent rows, if need be once maps are merged, as one may mix what the next separates."""
    if positions := independent_rows(captured.program.function(), captured.material_bindings):
        return positions
    merged = Compilation(captured.program.clone(), material_bindings=dict(captured.material_bindings))
    merge_linear_maps(merged, final=False)
    return independent_rows(merged.program.function(), merged.material_bindings)


def _agree(rows: int, period: int, together: Tensor, apart: Tensor) -> bool:
    """Whether a result for so many rows, which repeat after a `period`, has those that are known `apart`."""
    if together.shape != (rows, *apart.shape[1:]):
        return False
    places = torch.arange(rows) % period
    together, apart = together[places < len(apart)], apart[places[places < len(apart)]]
    share = max(_AGREEMENT, 4 * torch.finfo(together.dtype).eps) if together.is_floating_point() else 0
    return bool((together.double() - apart.double()).abs().max() <= share * apart.double().abs().max())


class _Size(int):
    rule: Rule
    counter: "RowCounter"

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = int.__hash__


def _size(value: int, rule: Rule, counter: "RowCounter") -> _Size:
    size = _Size(value)
    size.rule, size.counter = rule, counter
    return size


def _method(name: str, is_reflected: bool = False) -> Callable[[_Size, Any], Any]:
    def operation(a: Any, b: Any) -> Any:
        return getattr(operator, name)(*((b, a) if is_reflected else (a, b)))

    def method(size: _Size, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented

        def rule(rows: int) -> Any:
            return operation(size.rule(rows), other.rule(rows) if isinstance(other, _Size) else other)

        if name in _COMPARISONS:
            return size.counter.answer(rule)
        result = operation(int(size), int(other) if isinstance(other, _Size) else other)
        return _size(result, rule, size.counter) if type(result) is int else result

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(_Size, f"__{_name}__", _method(_name))
for _name in _ARITHMETIC:
    setattr(_Size, f"__r{_name}__", _method(_name, is_reflected=True))


class RowCounter(TorchFunctionMode):
    """Watches a run on so many `rows`. Any size that they divide is taken to be in proportion to them.

    Comparisons come out as they would for the `pretended` number.
    """

    def __init__(self, rows: int, pretended: int) -> None:
        super().__init__()
        self._rows, self._pretended = rows, pretended
        self._tests: list[Rule] = []

    def answer(self, test: Rule) -> bool:
        self._tests.append(test)
        return bool(test(self._pretended))

    def _followed(self, size: int) -> int:
        each, rest = divmod(size, self._rows)
        return size if rest or not each else _size(size, lambda rows: each * rows, self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return torch.Size([self._followed(size) for size in result])
        return self._followed(result) if func in (Tensor.size, Tensor.numel, torch.numel) else result

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The built-in `len` gives a plain `int` whatever `__len__` returns, so it is replaced meanwhile."""
        plain = builtins.len
        with patch("builtins.len", lambda x: x.shape[0] if isinstance(x, _ARRAYS) and x.ndim else plain(x)), self:
            yield

    def turning_points(self) -> set[int]:
        """For each comparison, the nearest number of rows on either side of this run's that gives another outcome."""
        own = self._pretended
        sides = [n for n in _TRIED if n < own][::-1], [n for n in _TRIED if n > own]
        found = (next((n for n in side if _differs(test, n, own)), 0) for test in self._tests for side in sides)
        return set(filter(None, found))


def _differs(test: Rule, rows: int, other: int) -> bool:
    try:
        return bool(test(rows) != test(other))
    except ZeroDivisionError:
        return True
