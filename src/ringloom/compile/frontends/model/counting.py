"""Finds the numbers of rows at which a function takes another way through its Python code.

A trace shows one way only. So the function runs with sizes that remember how they follow from the number of rows, and
each comparison of such a size is then tried on other numbers. A run can also answer those comparisons as if it had
another number of rows, and so take a way that would cost too much in earnest.
"""

import builtins
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Rule = Callable[[int], Any]
"""A size, or the outcome of a comparison, for each number of rows."""

_TRIED = (*range(1, 4097), *(2**power for power in range(13, 41)))
_ARRAYS = (Tensor, np.ndarray)
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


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
