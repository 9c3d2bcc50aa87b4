"""Small tables and targets for boosted trees, and the rows on which a misread tree would show."""

import numpy as np
import pandas as pd

from tests.tables.frames import run
from tests.tables.judging import as_read, assert_same, built, own, reading

WORDS = pd.CategoricalDtype(["plum", "fig", "date", "lime", "pear", "kiwi"])
SIZES = pd.CategoricalDtype([30, 10, 700, 20])
NUMBERS = ["net income", "debt", "children", "owner"]


def table(seed, rows):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "net income": random.normal(size=rows).round(1),
            "debt": random.choice([np.nan, 0, -0.7, 0.3, 1.1, 2.9], rows),
            "children": random.integers(0, 5, rows),
            "owner": random.random(rows) < 0.4,
            "fruit": pd.Series(random.choice(WORDS.categories, rows), dtype=WORDS),
            "size": pd.Series(random.choice(SIZES.categories, rows), dtype=SIZES),
        }
    )


MIXED, MIXED_HELD_OUT = table(0, 240), table(1, 64)
TRAIN, HELD_OUT = MIXED[NUMBERS], MIXED_HELD_OUT[NUMBERS]
SCORE = (TRAIN["net income"] + TRAIN.debt.fillna(2) + (TRAIN.debt == 0) + 0.4 * TRAIN.children + TRAIN.owner).to_numpy()
MIXED_SCORE = SCORE + 3 * MIXED.fruit.isin(["fig", "pear"]).to_numpy() - 3 * (MIXED["size"] == 700).to_numpy()
TARGETS = {
    "number": SCORE,
    "positive": np.exp(SCORE / 3),
    "share": 1 / (1 + np.exp(2 - SCORE)),
    "two": (SCORE > 2).astype(int),
    "three": np.digitize(SCORE, [1.5, 3]),
    "numbers": np.c_[SCORE, TRAIN.children - SCORE],
    "labels": np.c_[SCORE > 2, TRAIN.children > 2, SCORE > 3].astype(int),
}


def critical(frame):
    """The rows, and others with tenths and the numbers halfway between them, as they are and a float to each side."""
    rows, random = [frame], np.random.default_rng(2)
    for dtype, step in [("f8", 0), ("f4", 0), ("f4", 1), ("f4", -1), ("f8", 1), ("f8", -1)]:
        moved = frame.head(32).copy()
        for name in frame.select_dtypes(float):
            points = (random.integers(-30, 31, len(moved)) / 20).astype(dtype)
            points = np.nextafter(points, points + step).astype(float)
            moved[name] = np.where(random.random(len(moved)) < 0.1, np.nan, points)
        rows.append(moved)
    return pd.concat(rows, ignore_index=True)


def assert_read(method, calibration=TRAIN, rows=None, judge=None):
    rows = critical(HELD_OUT) if rows is None else rows
    assert_same(as_read(reading(method, calibration), rows), own(judge or method, rows), 1e-5)


def assert_runs(method, calibration=TRAIN, rows=None, judge=None, execute=run):
    """Under encryption, unless it is to `execute` otherwise."""
    rows = critical(HELD_OUT)[::4] if rows is None else rows
    size = np.abs(known).max() if (known := own(judge or method, calibration)).dtype.kind == "f" else 0
    assert_same(execute(built(method, calibration, len(rows)), rows), own(judge or method, rows), size=size)


def assert_simulated(method, judge=None):
    assert_runs(method, judge=judge, execute=lambda circuit, rows: circuit.simulate(rows))
