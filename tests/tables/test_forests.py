import numpy as np
import pytest
from sklearn import ensemble, linear_model, naive_bayes, tree

import ringloom as rl
from tests.tables.boosting import (
    HELD_OUT,
    MIXED,
    MIXED_HELD_OUT,
    MIXED_SCORE,
    TARGETS,
    TRAIN,
    assert_read,
    assert_runs,
    critical,
)
from tests.tables.judging import reading

SMALL = {"n_estimators": 4, "max_depth": 3, "random_state": 0}
BINNED = {"max_iter": 4, "max_depth": 3, "min_samples_leaf": 5, "learning_rate": 0.5}
FULL, FULL_ROWS = TRAIN.fillna(2), critical(HELD_OUT).fillna(2)


def methods(model):
    names = ["predict", "predict_proba", "decision_function"]
    return [getattr(model, name) for name in names if hasattr(model, name)]


@pytest.mark.parametrize(
    ("options", "target"),
    [
        *(({"loss": loss}, "number") for loss in ["squared_error", "absolute_error", "huber", "quantile"]),
        ({"init": "zero"}, "number"),
        ({"init": linear_model.Ridge()}, "number"),
        ({}, "two"),
        ({"loss": "exponential"}, "two"),
        ({"loss": "exponential", "init": linear_model.LogisticRegression(C=0.01)}, "two"),
        ({"init": naive_bayes.GaussianNB(var_smoothing=1)}, "two"),
        ({}, "three"),
        ({"init": linear_model.LogisticRegression(C=0.1)}, "three"),
        ({"init": tree.DecisionTreeClassifier(max_depth=2)}, "three"),
    ],
)
def test_gradient_boosting_is_read(options, target):
    kind = ensemble.GradientBoostingRegressor if target == "number" else ensemble.GradientBoostingClassifier
    for method in methods(kind(**SMALL, **options).fit(FULL, TARGETS[target])):
        assert_read(method, FULL, FULL_ROWS)


def test_scores_that_rest_on_the_last_bits_of_an_initial_probability_are_refused():
    model = ensemble.GradientBoostingClassifier(**SMALL, init=linear_model.LogisticRegression())
    assert_read(model.fit(FULL, TARGETS["two"]).predict_proba, FULL, FULL_ROWS)
    with pytest.raises(rl.CaptureError, match="another result than it does itself"):
        reading(model.decision_function, FULL)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "gamma", "poisson", "quantile"])
def test_each_loss_of_histogram_boosting_is_read(loss):
    model = ensemble.HistGradientBoostingRegressor(loss, quantile=0.3, **BINNED)
    assert_read(model.fit(TRAIN, TARGETS["positive"]).predict)


def with_strangers():
    rows = critical(MIXED_HELD_OUT).astype({"fruit": object, "size": float})
    rows.loc[::7, ["fruit", "size"]], rows.loc[::5, ["fruit", "size"]] = np.nan, ["yam", 40]
    return rows


@pytest.mark.parametrize(("edges", "columns"), [([2], "from_dtype"), ([1, 4], ["children", "size", "fruit"])])
def test_histogram_boosting_is_read_with_categories(edges, columns):
    model = ensemble.HistGradientBoostingClassifier(**BINNED, categorical_features=columns)
    for method in methods(model.fit(MIXED, np.digitize(MIXED_SCORE, edges))):
        assert_read(method, MIXED[MIXED.fruit != "fig"], with_strangers())


@pytest.mark.parametrize("options", [{}, {"max_features": 2, "contamination": 0.2}])
def test_an_isolation_forest_is_read(options):
    for method in methods(ensemble.IsolationForest(n_estimators=5, random_state=0, **options).fit(TRAIN)):
        assert_read(method)


def test_an_embedding_is_read():
    assert_read(ensemble.RandomTreesEmbedding(**SMALL).fit(FULL).transform, FULL, FULL_ROWS)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (ensemble.ExtraTreesRegressor(**SMALL), TARGETS["numbers"]),
        (ensemble.RandomForestClassifier(**SMALL), TARGETS["labels"]),
        (tree.DecisionTreeClassifier(max_depth=4), np.c_[TARGETS["three"], 7 - TARGETS["two"]]),
    ],
)
def test_several_targets_are_read(model, target):
    assert_read(model.fit(TRAIN, target).predict)


@pytest.mark.slow
def test_they_run_under_encryption():
    binned = ensemble.HistGradientBoostingRegressor("poisson", **BINNED).fit(MIXED, np.exp(MIXED_SCORE / 4))
    assert_runs(binned.predict, MIXED, with_strangers()[::8])
    boosted = ensemble.GradientBoostingClassifier(**SMALL, init=linear_model.LogisticRegression(C=0.1))
    assert_runs(boosted.fit(FULL, TARGETS["two"]).predict_proba, FULL, FULL_ROWS[::8])
    assert_runs(ensemble.IsolationForest(n_estimators=4, max_samples=32, random_state=0).fit(TRAIN).decision_function)
    assert_runs(ensemble.RandomTreesEmbedding(**SMALL).fit(FULL).transform, FULL, FULL_ROWS[::8])
    assert_runs(tree.DecisionTreeClassifier(max_depth=3).fit(TRAIN, TARGETS["labels"]).predict)
