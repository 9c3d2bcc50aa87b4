from functools import partial

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import decomposition, ensemble, linear_model, neighbors, neural_network, svm, tree
from xgboost import XGBClassifier, XGBRegressor

import ringloom as rl
from tests.tables.frames import NUMBERS, cars, prepared, run, words

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning")
TRAIN, HELD_OUT, MILES = cars()
TARGETS = {
    "number": MILES,
    "two": (MILES > 23).astype(int),
    "three": np.digitize(MILES, [18, 28]),
    "words": words(MILES),
}
SMALL = {"n_estimators": 6, "max_depth": 3, "random_state": 0}
slow = partial(pytest.param, marks=pytest.mark.slow)


def built(method, train=TRAIN, rows=32, **options):
    return rl.build(method, train.head(rows), calibration=train, security=None, **options)


@pytest.mark.parametrize(
    ("last", "target", "method"),
    [
        (linear_model.Ridge(), "number", "predict"),
        slow(linear_model.LogisticRegression(), "two", "predict_proba"),
        (linear_model.LogisticRegression(), "three", "predict_proba"),
        slow(linear_model.LogisticRegression(), "three", "decision_function"),
        slow(svm.LinearSVC(), "two", "decision_function"),
        (svm.SVC(), "two", "decision_function"),
        slow(svm.SVR(), "number", "predict"),
        slow(neural_network.MLPClassifier((8,), max_iter=50, random_state=0), "two", "predict_proba"),
        (decomposition.PCA(3), "number", "transform"),
        slow(ensemble.RandomForestClassifier(**SMALL), "three", "predict_proba"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_pipeline_matches_itself_on_held_out_rows(last, target, method):
    function = getattr(prepared(last).fit(TRAIN, TARGETS[target]), method)
    expected, found = function(HELD_OUT), run(built(function), HELD_OUT)
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= 1e-3 * np.abs(function(TRAIN)).max()


def test_an_estimator_stands_for_its_predict_and_labels_stay_words():
    pipeline = prepared(linear_model.LogisticRegression()).fit(TRAIN, TARGETS["words"])
    found, scores = run(built(pipeline), HELD_OUT), np.sort(pipeline.decision_function(HELD_OUT))
    clear = scores[:, -1] - scores[:, -2] > 0.2
    assert clear.mean() > 0.9
    assert found[clear].tolist() == pipeline.predict(HELD_OUT)[clear].tolist()
    assert set(found) <= set(pipeline.classes_)


def on_thresholds(frame):
    """Held-out rows, and rows whose values lie halfway between neighbouring training values or a float away."""
    rows, generator = [frame], np.random.default_rng(1)
    for dtype, step in [("f8", 0), ("f4", 0), ("f4", 1), ("f4", -1), ("f8", 1), ("f8", -1)]:
        moved = frame.head(24).copy()
        for name in frame.select_dtypes(float):
            seen = np.unique(TRAIN[name].dropna())
            points = generator.choice([*seen, *(seen[1:] + seen[:-1]) / 2], len(moved)).astype(dtype)
            moved[name] = (np.nextafter(points, points + step) if step else points).astype(float)
        rows.append(moved)
    return type(frame)(np.concatenate(rows), columns=frame.columns).astype(frame.dtypes)


@pytest.mark.parametrize(
    ("estimator", "target", "method"),
    [
        slow(tree.DecisionTreeRegressor(max_depth=5, random_state=0), "number", "predict"),
        (tree.DecisionTreeClassifier(max_depth=4, random_state=0), "words", "predict"),
        slow(ensemble.ExtraTreesRegressor(**SMALL), "number", "predict"),
        slow(ensemble.RandomForestClassifier(**SMALL), "two", "predict_proba"),
        slow(ensemble.HistGradientBoostingRegressor(max_iter=6, max_depth=3), "number", "predict"),
        (XGBRegressor(**SMALL, n_jobs=1), "number", "predict"),
        slow(XGBClassifier(**SMALL, n_jobs=1), "two", "predict_proba"),
        slow(XGBClassifier(**SMALL, n_jobs=1), "three", "predict_proba"),
        slow(LGBMRegressor(**SMALL, n_jobs=1, verbose=-1), "number", "predict"),
        slow(LGBMClassifier(**SMALL, n_jobs=1, verbose=-1), "two", "predict_proba"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_trees_give_their_own_result_on_every_row(estimator, target, method):
    function = getattr(estimator.fit(TRAIN[NUMBERS], TARGETS[target]), method)
    rows = on_thresholds(HELD_OUT[NUMBERS])
    expected, found = function(rows), run(built(function, TRAIN[NUMBERS], 64, tolerance=1e-4), rows)
    if target == "words":
        assert found.tolist() == expected.tolist()
    else:
        assert np.abs(found - expected).max() <= 1e-4 * np.abs(function(TRAIN[NUMBERS])).max()


def test_the_interface_shows_no_threshold():
    def interface(seed):
        forest = ensemble.ExtraTreesRegressor(3, max_depth=2, random_state=seed).fit(TRAIN[["weight"]], MILES)
        return built(forest, TRAIN[["weight"]], 1).interface

    first, second = interface(0), interface(1)
    assert first.columns == second.columns
    assert first.inputs[0].layout.digits == second.inputs[0].layout.digits
    assert first.inputs[0].high.tolist() == second.inputs[0].high.tolist()


def test_an_estimator_that_cannot_run_is_refused_by_name():
    with pytest.raises(rl.CaptureError, match="not fitted"):
        built(linear_model.Ridge())
    with pytest.raises(rl.CaptureError, match=r"KernelDensity|score_samples"):
        built(neighbors.KernelDensity().fit(TRAIN[["weight"]]).score_samples, TRAIN[["weight"]])
