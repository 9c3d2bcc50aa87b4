"""Hands a model the columns of a frame by their names, in the order in which it was fitted on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ringloom.client.columns import Column, Sheet, is_frame, places_of
from ringloom.compile.frontends.tables.reading import Data, name_of, read
from ringloom.support.errors import CaptureError, InputError

_METHODS = ("predict", "predict_proba", "decision_function")


class ByName:
    """Stands for the `model`. It ignores columns that the model does not name, and takes an array by position."""

    def __init__(self, model: Any) -> None:
        self.model, self.title = model, name_of(model)

    def feature_names(self) -> Sequence[str] | None:
        """None if it was fitted without names."""
        raise NotImplementedError

    @property
    def feature_names_in_(self) -> Sequence[str]:
        """The columns to take from a file; or none, for all of them."""
        return self.feature_names() or ()

    def typed(self, frame: Any) -> Any:
        """A frame of the model's columns, in the types that the model needs."""
        return frame

    def call(self, method: str, table: Any) -> Any:
        return getattr(self.model, method)(table)

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("model"), name)
        return (lambda table: self.call(name, self._ordered(table))) if name in _METHODS else found

    def picked(self, x: Data) -> Data:
        places = self._places(x.sample)
        return Data(x.features if places is None else [x.features[at] for at in places], self._ordered(x.sample))

    def read(self, method: str, x: Data) -> Data:
        return read(self.model, method, self.picked(x))

    def _ordered(self, table: Any) -> Any:
        if not is_frame(table):
            return table
        places, names = self._places(table), self.feature_names()
        table = table if places is None else table.iloc[:, places]
        return self.typed(table.set_axis(names, axis=1) if names else table)

    def _places(self, table: Any) -> list[int] | None:
        if not is_frame(table) or not (names := self.feature_names()):
            return None
        given = list(map(str, table.columns))
        if set(names) <= set(given):
            return list(map(given.index, names))
        try:
            sheet = Sheet(Sheet.of(table.head(0)).names and _spelt(given), [np.zeros(0)] * len(given), ())
            return places_of([Column(name, "float64") for name in _spelt(names)], sheet)
        except InputError:
            raise CaptureError(
                f"it was fitted on the columns {list(names)}, and the example has {given}. Rename them, or give an "
                "array to match them by position"
            ) from None


def _spelt(names: Sequence[object]) -> list[str]:
    """As LightGBM keeps them."""
    return [str(name).replace(" ", "_") for name in names]


def require_order(names: Sequence[str], sample: Any) -> None:
    """Within another estimator, a model may take a frame by position although the names say otherwise."""
    given, own = _spelt(sample.columns if is_frame(sample) else ()), _spelt(names)
    if any(mine != theirs and theirs in own for mine, theirs in zip(own, given, strict=False)):
        raise CaptureError(f"it was fitted on the columns {list(names)}. Give them to it in that order")
