"""Estimators that are made of other estimators."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, multiclass, multioutput
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RANSACRegressor, Ridge
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PowerTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import ringloom as rl
from tests.tables.customers import HELD_OUT, TARGETS, TRAIN, assert_read, assert_runs, fitted, prepared
from tests.tables.frames import run
from tests.tables.judging import as_read, assert_same, built, reading

slow = partial(pytest.param, marks=pytest.mark.slow)
LINE, TREE, STAIRS = LogisticRegression(), DecisionTreeClassifier(max_depth=2), DecisionTreeRegressor(max_depth=2)
MIXED = [("line", LINE), ("gone", "drop"), ("tree", TREE), ("bayes", GaussianNB())]
PIPELINES = [("line", prepared(LINE)), ("tree", prepared(TREE))]
UNEVEN = np.column_stack([TARGETS["flags"][:, 0], TARGETS["flags"].sum(1) + 1])


def name(value):
    return value if isinstance(value, str) else type(value[-1] if hasattr(value, "steps") else value).__name__


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (TransformedTargetRegressor(prepared(Ridge()), func=np.log1p, inverse_func=np.expm1), "number"),
        (prepared(TransformedTargetRegressor(STAIRS, transformer=StandardScaler())), "numbers"),
        (prepared(TransformedTargetRegressor(transformer=PowerTransformer())), "number"),
        (prepared(RANSACRegressor(STAIRS, min_samples=30)), "number"),
        (FixedThresholdClassifier(prepared(LINE), threshold=0.8, pos_label="no"), "two"),
        (prepared(FixedThresholdClassifier(LinearSVC(), threshold=0.3, pos_label="no")), "two"),
        (prepared(TunedThresholdClassifierCV(TREE, cv=2)), "two"),
        (CalibratedClassifierCV(prepared(LINE), cv=2), "two"),
        (CalibratedClassifierCV(FrozenEstimator(fitted(prepared(TREE), "three"))), "three"),
        (prepared(CalibratedClassifierCV(LINE, method="isotonic", cv=2)), "three"),
        (prepared(CalibratedClassifierCV(TREE, method="isotonic", cv=2)), "two"),
        (prepared(CalibratedClassifierCV(method="temperature", cv=2)), "two"),
        (prepared(CalibratedClassifierCV(GaussianNB(), method="temperature", cv=2)), "three"),
        (multiclass.OneVsRestClassifier(prepared(LINE)), "flags"),
        (prepared(multiclass.OneVsRestClassifier(TREE)), "two"),
        (prepared(multiclass.OneVsRestClassifier(LINE)), TARGETS["flags"] | [0, 1, 0]),
        (prepared(multiclass.OneVsOneClassifier(TREE)), "three"),
        (prepared(multiclass.OneVsOneClassifier(LINE)), "two"),
        (prepared(multiclass.OutputCodeClassifier(TREE, code_size=3)), "three"),
        (prepared(multioutput.MultiOutputClassifier(LinearSVC())), UNEVEN),
        (multioutput.MultiOutputRegressor(prepared(STAIRS)), "numbers"),
        (prepared(multioutput.ClassifierChain(LINE, order=[2, 0, 1], chain_method="predict_proba")), "flags"),
        (prepared(multioutput.RegressorChain(STAIRS, order=[1, 0])), "numbers"),
        (prepared(ensemble.BaggingClassifier(LINE, 3, max_features=0.5, bootstrap_features=True)), "three"),
        (prepared(ensemble.BaggingClassifier(LinearSVC(), 4)), "two"),
        (prepared(ensemble.BaggingRegressor(STAIRS, 3, max_features=3)), "number"),
        (prepared(ensemble.AdaBoostClassifier(n_estimators=6)), "two"),
        (prepared(ensemble.AdaBoostClassifier(GaussianNB(), n_estimators=3)), "three"),
        (prepared(ensemble.AdaBoostRegressor(Ridge(), n_estimators=6)), "number"),
        (prepared(ensemble.VotingClassifier(MIXED, weights=[2, 9, 1, 1])), "three"),
        (prepared(ensemble.VotingClassifier([*MIXED, ("same", DummyClassifier())], voting="soft")), "two"),
        (ensemble.VotingClassifier(PIPELINES, voting="soft"), "three"),
        (ensemble.StackingClassifier(PIPELINES, TREE, cv=2), "two"),
        (prepared(ensemble.StackingClassifier(MIXED, stack_method="predict", passthrough=True, cv=2)), "three"),
    ],
    ids=name,
)
def test_each_method_is_read_as_it_is(model, target):
    assert_read(fitted(model, target))


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (ensemble.BaggingClassifier(SVC(), 2), "three"),
        (ensemble.AdaBoostRegressor(n_estimators=3), "number"),
        (ensemble.StackingClassifier([("line", LINE)], passthrough=True, cv=2), "two"),
        (multioutput.ClassifierChain(LINE), "flags"),
    ],
    ids=name,
)
def test_the_members_may_get_a_sparse_matrix(estimator, target):
    columns = make_column_transformer(
        (OneHotEncoder(), ["city", "visits"]), (StandardScaler(), ["age"]), sparse_threshold=1
    )
    assert_read(fitted(make_pipeline(columns, estimator), target))


def test_bagged_trees_take_missing_values():
    columns = make_column_transformer(("passthrough", ["age", "balance"]))
    model = fitted(make_pipeline(columns, ensemble.BaggingRegressor(n_estimators=3)), "number")
    rows = HELD_OUT.assign(balance=np.nan)
    assert_same(as_read(reading(model, TRAIN), rows), model.predict(rows))


def test_a_tuned_threshold_decides_for_a_rare_class():
    """One row in 125 is positive. Each of those has the value 1, as do twice as many others."""
    x = pd.DataFrame({"alarm": np.repeat([0.0, 1.0], [976, 24])})
    y = (x.alarm == 1) & (np.arange(1000) % 3 == 0)
    model = TunedThresholdClassifierCV(LogisticRegression(C=100), thresholds=[0.25, 0.5], cv=2).fit(x, y.astype(int))
    inner = model.estimator_
    rows = pd.DataFrame({"alarm": (np.log([0.24 / 0.76, 0.26 / 0.74]) - inner.intercept_) / inner.coef_[0]})
    assert model.best_threshold_ == 0.25
    assert np.allclose(model.predict_proba(rows)[:, 1], [0.24, 0.26])
    assert run(built(model, x, rows=2), rows).tolist() == model.predict(rows).tolist() == [0, 1]


def test_a_score_that_equals_the_threshold_is_positive():
    x = pd.DataFrame({"visits": np.repeat([0, 1, 2], 4)})
    model = FixedThresholdClassifier(TREE, threshold=0.25).fit(x, [0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 1, 1])
    assert model.predict_proba(x)[4, 1] == 0.25
    assert run(built(model, x, rows=12), x).tolist() == [0] * 4 + [1] * 8


@pytest.mark.slow
def test_isotonic_calibration_is_right_with_keys_of_an_ordinary_size():
    function = fitted(prepared(CalibratedClassifierCV(LINE, method="isotonic")), "two").predict_proba
    circuit = rl.build(function, TRAIN.head(1), calibration=TRAIN)
    assert_same(circuit.simulate(HELD_OUT), function(HELD_OUT))
    assert circuit.report().key_bytes < 2**30


@pytest.mark.parametrize("member", [LINE, TREE], ids=name)
def test_more_members_take_no_more_operations(member):
    def operations(count):
        model = fitted(prepared(ensemble.BaggingClassifier(member, count)), "two")
        return len(list(reading(model.predict_proba, TRAIN).steps.children()))

    assert operations(8) == operations(3)


@pytest.mark.parametrize(
    ("model", "target", "method"),
    [
        (TransformedTargetRegressor(prepared(Ridge()), func=np.log, inverse_func=np.exp), "number", "predict"),
        slow(CalibratedClassifierCV(prepared(LINE)), "two", "predict_proba"),
        slow(prepared(CalibratedClassifierCV(LINE, method="isotonic", cv=2)), "two", "predict_proba"),
        slow(prepared(CalibratedClassifierCV(method="temperature")), "three", "predict_proba"),
        slow(prepared(multiclass.OneVsRestClassifier(LINE)), "three", "predict_proba"),
        slow(prepared(multiclass.OneVsOneClassifier(LINE)), "three", "predict"),
        slow(prepared(multiclass.OutputCodeClassifier(LINE)), "three", "predict"),
        slow(prepared(multioutput.MultiOutputClassifier(LINE)), UNEVEN, "predict"),
        slow(prepared(multioutput.ClassifierChain(LINE)), "flags", "predict_proba"),
        slow(prepared(ensemble.BaggingClassifier(TREE, 4)), "three", "predict_proba"),
        slow(prepared(ensemble.AdaBoostClassifier(n_estimators=8)), "two", "predict"),
        slow(prepared(ensemble.AdaBoostRegressor(n_estimators=5)), "number", "predict"),
        slow(prepared(ensemble.AdaBoostRegressor(Ridge(), n_estimators=5)), "number", "predict"),
        slow(prepared(ensemble.VotingClassifier(MIXED)), "three", "predict"),
        slow(ensemble.StackingClassifier(PIPELINES), "two", "predict_proba"),
    ],
    ids=name,
)
def test_it_is_right_under_encryption(model, target, method):
    assert_runs(getattr(fitted(model, target), method), HELD_OUT[:4])
