"""Reads a fitted step by its type. `steps/` has the readers."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ringloom.compile.frontends.tables.algebra import Features
from ringloom.compile.frontends.tables.features import STEP
from ringloom.support.errors import CaptureError, RingloomError

LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost", "ringloom")


@dataclass(frozen=True, eq=False)
class Data:
    """What passes from step to step: the features of a row.

    `sample` is what the library itself has there on a few rows. It shows the names and types of the columns, and
    whether they are sparse. With `classes`, the features are scores, and each run of one score for each class stands
    for the label of its first greatest.
    """

    features: Features
    sample: Any
    classes: tuple[Any, ...] = ()


Reader = Callable[[Any, Data], Data | Features]
_READERS: dict[tuple[str, str], Callable[..., Data | Features]] = {}
ANY = "*"
"""As a class, it is the reader of a user's own. As a method, the reader also gets `method`."""


class Refusal(CaptureError):
    """It names its step already."""


def reads(classes: str, methods: str = "transform", predicts: bool = False) -> Callable[[Any], Any]:
    """Enters a function as the reader of these methods of these classes, which spaces separate.

    It serves the library's subclasses too, and those of a user that change only the fitting. If it `predicts`, it
    gives a score for each of the step's `classes_`, and `predict` is the class with the greatest.
    """

    def enter(function: Any) -> Any:
        _READERS.update({(name, method): function for name in classes.split() for method in methods.split()})
        if predicts:
            reads(classes, "predict")(lambda step, x: labelled(function(step, x), step.classes_))
        return function

    return enter


def labelled(scores: Features, classes: Any) -> Data:
    """Class labels, from a score for each class. With two classes, one score may stand for the second, against 0."""
    labels = tuple(np.asarray(classes).tolist())
    return Data([0.0, *scores] if len(scores) == 1 and len(labels) == 2 else scores, None, labels)


def read(step: Any, method: str, x: Data) -> Data:
    """What a method of a fitted step gives. A refusal names the step."""
    with _naming(step):
        reader = _reader(type(step), method)
        with warnings.catch_warnings(action="ignore"):
            sample = getattr(step, method)(x.sample.copy())
            result = reader(step, x)
        return replace(result, sample=sample) if isinstance(result, Data) else Data(list(result), sample)


def name_of(step: Any) -> str:
    return str(getattr(step, "title", type(step).__name__))


@contextmanager
def _naming(step: Any) -> Iterator[None]:
    token = STEP.set(name := name_of(step))
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except RingloomError as error:
        raise Refusal(f"The {name} cannot run on encrypted data: {str(error).rstrip('.')}.") from error
    except Exception as error:  # A library's own attributes change from release to release.
        raise Refusal(
            f"The {name} cannot be read with these options, in this release of its library ({type(error).__name__}: "
            f"{error}). Fit it without the unusual ones, and please report this."
        ) from error
    finally:
        STEP.reset(token)


def _reader(kind: type, method: str) -> Reader:
    for base in kind.__mro__:
        is_users = base.__module__.partition(".")[0] not in LIBRARIES
        name = ANY if is_users else base.__name__
        if is_users and not _changes_behaviour(base):
            continue
        if (name, method) in _READERS:
            return _READERS[name, method]
        if (name, ANY) in _READERS:
            return partial(_READERS[name, ANY], method=method)
        if is_users:
            break
    raise CaptureError(
        f"its {method} is not supported. Use one of the steps that docs/tables.md lists, or have the client apply this "
        "one before encrypt or after decrypt"
    )


def _changes_behaviour(kind: type) -> bool:
    """Whether a user's class has a method of its own, other than those that only fit."""
    names: Sequence[str] = [name for name, each in vars(kind).items() if inspect.isroutine(each)]
    inherited = [name for name in names if any(hasattr(base, name) for base in kind.__bases__)]
    own = [*inherited, *(name for name in names if name.startswith(("transform", "predict", "decision_function")))]
    return any(not name.startswith(("__", "fit", "get_", "set_")) for name in own)
