"""What the boosting libraries make of their columns before a tree tests them: their order, codes and missing values."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ringloom.client.columns import Column, Sheet, is_frame, places_of
from ringloom.compile.frontends.tables.algebra import (
    Features,
    above,
    affine,
    among,
    apply,
    look_up,
    refuse,
    require_numbers,
    total,
    where,
)
from ringloom.compile.frontends.tables.features import Exact, Feature, Mixed, is_nan
from ringloom.compile.frontends.tables.reading import ANY, Data, name_of, read, reads
from ringloom.support.errors import CaptureError, InputError

_METHODS = ("predict", "predict_proba", "decision_function")


class ByName:
    """Stands for the `model`, and hands it the columns of a frame by name, in the order in which it was fitted on them.

    It ignores columns that the model does not name, and takes an array by position.
    """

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

    def read_booster(self, x: Data) -> Data | Features:
        """The prediction of a model that is a bare `Booster`, and no estimator."""
        raise NotImplementedError

    @reads("ByName", ANY)
    def _read(self, x: Data, method: str) -> Data | Features:
        places = self._places(x.sample)
        x = Data(x.features if places is None else [x.features[at] for at in places], self._ordered(x.sample))
        return read(self.model, method, x) if hasattr(self.model, "fit") else self.read_booster(x)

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


def category_places(sample: Any) -> list[int]:
    """Where a frame has columns of the type `category`."""
    dtypes = sample.dtypes if is_frame(sample) else ()
    return [at for at, dtype in enumerate(dtypes) if isinstance(dtype, pd.CategoricalDtype)]


def with_categories(frame: Any, categories: Mapping[int, Sequence[Any]]) -> Any:
    """The frame with the type `category` in these columns, which a CSV file cannot say. Other values go missing."""
    frame = frame.copy()
    for at, own in categories.items():
        codes = pd.Index(own, dtype=object).get_indexer(frame.iloc[:, at].astype(object))
        frame.isetitem(at, pd.Categorical.from_codes(codes, pd.Index(own)))
    return frame


def known_names(feature: Feature) -> list[Any]:
    """The categories of a feature, for a model that has not kept their names. The calibration's are never taken."""
    if not isinstance(feature, Exact) or feature.operation:
        raise CaptureError("it takes a value that an earlier step computes as a category. Pass that column on as it is")
    if feature.is_column and not feature.source.listed:
        raise CaptureError(
            f"it has not kept the names of the categories of {feature.source}. In Python, give that column of the "
            "example the type `category`, whose categories the interface will show to every client"
        )
    values = [*(feature.levels or feature.source.listed), *feature.specials.values()]
    return [each for each in dict.fromkeys(values) if not is_nan(each)]


def positions(feature: Feature, categories: Sequence[Any]) -> Feature:
    """The position of a feature's value among the categories. It is missing for any other."""
    code: Feature = look_up(feature, {each: float(at) for at, each in enumerate(categories)}, math.nan, math.nan)
    return code


def refuse_others(feature: Feature, categories: Sequence[Any]) -> None:
    refuse([look_up(feature, dict.fromkeys(categories, 0.0), 1.0, 0.0)])


def whole_codes(feature: Feature, known: Collection[float], rounding: Callable[[Any], Any]) -> Feature:
    """A number that names a category once it is rounded, or −1 if that is not among the `known` ones.

    A column of such codes then takes whole numbers only, so that the client can send a flag for each code.
    """
    require_numbers(feature)
    if isinstance(feature, Mixed):
        raise CaptureError("it takes a value that is computed from several columns as a category, which is not exact")
    if isinstance(feature, Exact) and feature.is_column:
        feature.source.dtype = "int64"
        feature = replace(feature, specials={cell: float(rounding(y)) for cell, y in feature.specials.items()})
    else:
        top = int(max(known, default=0)) + 1
        (feature,) = apply(
            lambda _, x: np.clip(rounding(x), -1, top), None, [feature], turns=[range(-1, top + 1)], is_flat=True
        )
    code: Feature = look_up(feature, {int(each): float(each) for each in sorted(known)}, -1.0, math.nan)
    return code


def blanked(features: Features, marker: float, width: float = 0.0) -> list[Feature]:
    """Missing where a feature is the marker, or within `width` of it. Only trees may take the result."""
    if math.isnan(marker):
        return list(features)
    exact = [0.0 if isinstance(each, Mixed) else each for each in features]
    if width:
        marks = total(above(exact, marker - width, inclusive=True), affine(above(exact, marker + width), -1))
    else:
        marks = among(exact, [[marker]] * len(exact))
    return [
        replace(x, gaps=x.gaps | {*among([x], [[marker]])}) if isinstance(x, Mixed) else y
        for x, y in zip(features, where(marks, [math.nan] * len(exact), exact), strict=True)
    ]
