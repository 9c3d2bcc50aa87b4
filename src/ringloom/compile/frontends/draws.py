"""Notices random numbers that are drawn during a capture. A mask that is the same in every call hides nothing."""

import inspect
import pickle
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import fx
from torch.overrides import TorchFunctionMode

from ringloom.compile.frontends.bindings import Bindings
from ringloom.ir.locations import Source
from ringloom.support.errors import CaptureError
from ringloom.support.torch_private import pytree

DRAWS = "The function draws random numbers, which would be the same in every call. Pass them as an argument."
_RANDOM = re.compile(r"rand.*|(normal|uniform|bernoulli|multinomial|poisson|exponential|cauchy|geometric)_?")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def is_draw(function: object) -> bool:
    """Whether a function of PyTorch draws."""
    return bool(_RANDOM.fullmatch(getattr(function, "__name__", "")))


def generator_behind(item: Any) -> object:
    """The generator of Python or NumPy that an object is, or draws from; `None` for any other object."""
    item = item.random if item is random or item is np.random else item
    owner = getattr(item, "__self__", None) if inspect.isroutine(item) else item
    return owner if isinstance(owner, _GENERATORS) else None


def numpy_state(bindings: Bindings) -> bytes | None:
    """The state of NumPy's global generator. Other threads may draw from it, so only code that names it counts."""
    return pickle.dumps(np.random.get_state()) if "random" in bindings.attributes else None


class _NoConstantDraws(TorchFunctionMode):
    """A draw that depends on an argument becomes a call of the program, and is made anew in each run."""

    def __init__(self, here: Callable[[], Source]) -> None:
        super().__init__()
        self._here = here

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if is_draw(func) and not any(isinstance(leaf, fx.Proxy) for leaf in pytree.tree_leaves((args, kwargs))):
            raise CaptureError(f"{self._here()}: {DRAWS}")
        return func(*args, **(kwargs or {}))


@contextmanager
def refusing_draws(function: object, here: Callable[[], Source]) -> Iterator[None]:
    """Raises `CaptureError` if torch.fx, while it traces `function`, takes random numbers for constants."""
    generators: list[object] = []

    def note(item: object) -> None:
        if (generator := generator_behind(item)) is not None and not isinstance(generator, random.SystemRandom):
            generators.append(generator)

    bindings = Bindings(function, note)
    bindings.adapt(function)
    before = pickle.dumps(generators), numpy_state(bindings)
    with _NoConstantDraws(here):
        yield
    if (pickle.dumps(generators), numpy_state(bindings)) != before:
        raise CaptureError(f"{here()}: {DRAWS}")
