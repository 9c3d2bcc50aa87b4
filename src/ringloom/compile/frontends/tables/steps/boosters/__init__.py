"""XGBoost, LightGBM and CatBoost, each read from its own dump. A library is imported only for a model of its own."""

from typing import Any

from ringloom.compile.frontends.tables.steps.boosters.catboost import CatBoostModel
from ringloom.compile.frontends.tables.steps.boosters.lightgbm import LightGBMModel
from ringloom.compile.frontends.tables.steps.boosters.xgboost import XGBoostModel

_BY_LIBRARY = {"xgboost": XGBoostModel, "lightgbm": LightGBMModel, "catboost": CatBoostModel}


def by_name(estimator: Any) -> Any:
    """A model of one of these libraries as one that finds its columns by name, and any other as it is."""
    libraries = [base.__module__.partition(".")[0] for base in type(estimator).__mro__]
    return next((_BY_LIBRARY[name](estimator) for name in libraries if name in _BY_LIBRARY), estimator)
