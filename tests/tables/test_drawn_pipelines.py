"""Seeded pipelines, each calibrated on a part of its table that lacks some categories, markers and missing values."""

import struct
import warnings

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import preprocessing as pre
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

from tests.tables.judging import as_read, assert_same, built, own, reading

TOWNS = ["Aberdeen", "Bristol", "Cardiff", "Derby", "Exeter"]
MARKER = -999.0


def table_of(random, rows):
    def sometimes(values, other):
        return pd.Series(values).mask(random.random(rows) < 0.1, other)

    return pd.DataFrame(
        {
            "email": [f"{number}@example.org" for number in random.integers(10**9, size=rows)],
            "income": sometimes(random.lognormal(10, 0.5, rows), np.nan),
            "score": sometimes(random.normal(5, 2, rows), MARKER),
            "age": random.integers(18, 80, rows),
            "town": sometimes(random.choice(TOWNS, rows, p=[0.4, 0.3, 0.2, 0.07, 0.03]), np.nan),
            "shop": random.choice([1000, 3105, 9000, 9001], rows),
            "member": random.random(rows) < 0.4,
        }
    )


def drawn(random):
    def one_of(*choices):
        return choices[random.integers(len(choices))]

    def scaler():
        return one_of(
            "passthrough",
            pre.StandardScaler(),
            pre.RobustScaler(),
            pre.MaxAbsScaler(),
            pre.MinMaxScaler(clip=True),
            pre.Binarizer(threshold=6.0),
            pre.KBinsDiscretizer(4, encode=one_of("onehot", "ordinal")),
            pre.QuantileTransformer(n_quantiles=8),
            pre.PowerTransformer(),
            pre.FunctionTransformer(np.sqrt if random.random() < 0.5 else np.log1p),
        )

    def encoder():
        return one_of(
            pre.OneHotEncoder(handle_unknown="ignore", sparse_output=one_of(True, False)),
            pre.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=25, drop=one_of(None, "first")),
            pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2),
            pre.TargetEncoder(target_type="continuous", cv=2),
        )

    def imputer(**options):
        return SimpleImputer(strategy=one_of("mean", "median"), add_indicator=one_of(True, False), **options)

    words = one_of("passthrough", SimpleImputer(strategy="most_frequent"), SimpleImputer(strategy="constant"))
    branches = [
        ("income", make_pipeline(imputer(), scaler()), ["income"]),
        ("score", make_pipeline(imputer(missing_values=MARKER), pre.StandardScaler()), ["score"]),
        ("age", scaler(), ["age"]),
        ("town", make_pipeline(words, encoder()), ["town"]),
        ("shop", encoder(), ["shop"]),
        ("member", one_of("passthrough", "drop", encoder()), ["member"]),
    ]
    trees = {"n_estimators": 3, "max_depth": 3, "n_jobs": 1, "random_state": 0}
    last = one_of(
        Ridge(),
        LogisticRegression(),
        DecisionTreeRegressor(max_depth=4, random_state=0),
        RandomForestClassifier(**trees),
        HistGradientBoostingRegressor(max_iter=3, max_depth=3),
        one_of(XGBRegressor, XGBClassifier)(**trees),
        one_of(LGBMRegressor, LGBMClassifier)(**trees, verbose=-1),
    )
    may_be_sparse = not isinstance(last, HistGradientBoostingRegressor) and one_of(True, False)
    columns = ColumnTransformer(branches, sparse_threshold=float(may_be_sparse))
    scaling = pre.StandardScaler(with_mean=False) if hasattr(last, "fit_intercept") else "passthrough"
    return make_pipeline(columns, scaling, last)


def case(seed):
    """A fitted method, its calibration, and rows that have what the calibration lacks."""
    random = np.random.default_rng(seed)
    np.random.seed(seed)  # TargetEncoder shuffles with it.
    train, new, pipeline = table_of(random, 300), table_of(random, 120), drawn(random)
    is_odd = [train.income.isna(), train.score == MARKER, ~train.town.isin(TOWNS[:3]), train.shop == 3105]
    target = sum(is_odd) * 2.0 + train.age / 30 + np.log(train.income.fillna(2e4)) + train.member
    with warnings.catch_warnings(action="ignore"):
        pipeline.fit(train, (target > target.median()) * 1 if is_classifier(pipeline) else target)
    method = getattr(pipeline, random.choice(["predict", "predict_proba"]) if is_classifier(pipeline) else "predict")
    new.loc[::9, "town"], new.loc[::11, "shop"] = "Atlantis", 7
    # A tree's thresholds lie on values that it was fitted on, or halfway between them.
    incomes = np.sort(train.income.dropna())
    new.loc[::3, "income"] = random.choice([*incomes, *(incomes[1:] + incomes[:-1]) / 2], 40)
    calibration = train[sum(is_odd) == 0].copy()
    calibration.loc[calibration.index[:2], "town"] = ["Secretville", "Hiddenham"]
    return method, calibration, new


@pytest.mark.parametrize("seed", range(60))
def test_a_drawn_pipeline_is_read_right(seed):
    method, calibration, new = case(seed)
    assert_same(as_read(reading(method, calibration), new), own(method, new), 1e-5)


@pytest.mark.parametrize(
    "seed", [*range(100, 103), *(pytest.param(n, marks=pytest.mark.slow) for n in range(103, 160))]
)
def test_a_drawn_pipeline_has_no_wrong_row_and_shows_no_calibration_value(seed):
    method, calibration, new = case(seed)
    circuit = built(method, calibration, 8)
    found, expected = np.asarray(circuit.simulate(new, invalid="nan"), float), own(method, new).astype(float)
    is_given = ~np.isnan(found).reshape(len(new), -1).any(1)
    assert is_given.mean() > 0.95
    assert_same(found[is_given], expected[is_given])

    shown = circuit.interface.to_bytes()
    secrets = [b"email", b"example.org", b"Secretville", b"Hiddenham"]
    for value in [*calibration.income, *calibration.score]:
        secrets += [struct.pack("<d", value), repr(value)[:10].encode()]
    assert [secret for secret in secrets if secret in shown] == []
