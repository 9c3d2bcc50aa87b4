"""A small made-up table with every kind of column, on which each of scikit-learn's estimators can be fitted."""

import warnings

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ringloom.compile.frontends.tables.estimators import METHODS
from tests.tables.frames import run
from tests.tables.judging import as_read, assert_same, built, own, reading

NUMBERS, WORDS = ["balance", "age", "visits"], ["city", "member"]


def _customers(count):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "balance": random.normal(300, 800, count),
            "age": random.uniform(1, 60, count),
            "visits": random.integers(0, 7, count),
            "city": random.choice(["Lima", "Oslo", "Pune"], count),
            "member": random.random(count) < 0.5,
        }
    )
    spending = frame.balance / 800 + frame.age / 30 - frame.visits / 4 + (frame.city == "Oslo") / 2 + frame.member / 2
    frame["balance"] = frame.balance.mask(random.random(count) < 0.06)
    return frame, (spending + random.normal(7, 0.7, count)).to_numpy()


_FRAME, _SPENDING = _customers(140)
TRAIN, HELD_OUT, SPENDING = _FRAME[:100], _FRAME[100:], _SPENDING[:100]
_THIRD = np.digitize(SPENDING, np.quantile(SPENDING, [0.3, 0.65]))
TARGETS = {
    "number": SPENDING,
    "numbers": np.column_stack([SPENDING, TRAIN.age / 10 - SPENDING]),
    "smooth": (np.sin(TRAIN.age / 10) + np.cos(TRAIN.visits) + TRAIN.member).to_numpy(),
    "two": np.where(np.median(SPENDING) < SPENDING, "yes", "no"),
    "three": np.array(["low", "middle", "high"], object)[_THIRD],
    "flags": np.column_stack([_THIRD > 0, TRAIN.age + 5 * SPENDING > 70, _THIRD > 1]).astype(int),
}


def prepared(*steps, scaler=None, encoder=None):
    numbers = make_pipeline(SimpleImputer(), scaler or StandardScaler())
    words = encoder or OneHotEncoder(drop="first", sparse_output=False)
    return make_pipeline(make_column_transformer((numbers, NUMBERS), (words, WORDS)), *steps)


def fitted(model, target):
    """With a seed for each part that draws at random."""
    model = clone(model)
    model.set_params(**{name: 0 for name in model.get_params() if name.endswith("random_state")})
    with warnings.catch_warnings(action="ignore"):
        return model.fit(TRAIN, TARGETS[target] if isinstance(target, str) else target)


def _critical():
    """Held-out rows in which one cell is a category, missing, zero, a training value, or beside or between those."""
    cells = [("balance", np.nan), *((name, each) for name in [*WORDS, "visits"] for each in TRAIN[name].unique())]
    for name in ("balance", "age"):
        seen = np.unique(TRAIN[name].dropna())
        points = np.concatenate([seen[[0, 30, 60, -1]], (seen[1:] + seen[:-1])[10::25] / 2])
        cells += [
            (name, each) for each in (0.0, *points, *np.nextafter(points, np.inf), *np.nextafter(points, -np.inf))
        ]
    rows = HELD_OUT.iloc[np.arange(len(cells)) % len(HELD_OUT)].reset_index(drop=True)
    for row, (name, cell) in enumerate(cells):
        rows.loc[row, name] = cell
    return rows


ROWS = pd.concat([HELD_OUT, TRAIN[:8], _critical()], ignore_index=True)


def assert_read(model):
    for function in (getattr(model, method) for method in METHODS if hasattr(model, method)):
        assert_same(as_read(reading(function, TRAIN), HELD_OUT), own(function, HELD_OUT), 1e-6)


def assert_runs(function, rows):
    """Under real encryption, on a toy ring."""
    expected = own(function, rows)
    size = np.abs(own(function, TRAIN)).max() if expected.dtype.kind == "f" else 0
    assert_same(run(built(function, TRAIN, len(rows)), rows), expected, size=size)
