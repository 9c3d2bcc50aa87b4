import numpy as np
import pandas as pd
import pytest
from catboost import CatBoost, CatBoostClassifier, CatBoostRanker, CatBoostRegressor

import ringloom as rl
from tests.tables.boosting import (
    MIXED,
    MIXED_HELD_OUT,
    MIXED_SCORE,
    SCORE,
    TARGETS,
    TRAIN,
    assert_read,
    assert_runs,
    critical,
)
from tests.tables.judging import as_read, reading

SMALL = {"iterations": 4, "depth": 3, "learning_rate": 0.5, "thread_count": 1}
SMALL |= {"verbose": 0, "allow_writing_files": False}
CATEGORICAL = SMALL | {"cat_features": ["fruit", "size", "owner"], "iterations": 8}
# Before 200 iterations, CatBoost combines no columns unless it is told to.
COMBINING = CATEGORICAL | {"max_ctr_complexity": 3, "depth": 4, "model_size_reg": 0, "iterations": 12}
TANGLED = MIXED_SCORE + 6 * ((MIXED.fruit.cat.codes + MIXED["size"].cat.codes + MIXED.owner * (TRAIN.debt > 0)) % 2)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        *(({"loss_function": loss}, "positive") for loss in ["RMSE", "MAE", "MAPE", "Quantile:alpha=0.8", "Poisson"]),
        ({"loss_function": "Tweedie:variance_power=1.5"}, "positive"),
        ({"loss_function": "RMSEWithUncertainty"}, "number"),
        ({"loss_function": "MultiQuantile:alpha=0.2,0.8"}, "number"),
        ({"loss_function": "MultiRMSE"}, "numbers"),
        ({"loss_function": "MultiRMSE", "grow_policy": "Depthwise"}, "numbers"),
        ({"nan_mode": "Max"}, "number"),
        ({"grow_policy": "Lossguide", "nan_mode": "Max"}, "number"),
        ({"ignored_features": [0]}, "number"),
    ],
)
def test_a_regressor_is_read(options, target):
    assert_read(CatBoostRegressor(**SMALL, **options).fit(TRAIN, TARGETS[target]).predict)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("Logloss", TARGETS["two"]),
        ("Logloss", SCORE > 2),
        ("CrossEntropy", TARGETS["share"]),
        ("MultiClass", np.array(["c", "a", "b"])[TARGETS["three"]]),
        ("MultiClass", TARGETS["two"]),
        ("MultiClassOneVsAll", TARGETS["three"] * 1.5),
        ("MultiLogloss", TARGETS["labels"]),
    ],
)
def test_a_classifier_is_read(loss, target):
    model = CatBoostClassifier(**SMALL, loss_function=loss).fit(TRAIN, target)
    assert_read(model.predict)
    assert_read(model.predict_proba)


def test_a_plain_model_and_a_ranker_give_scores():
    assert_read(CatBoost(SMALL | {"loss_function": "MultiClass"}).fit(TRAIN, TARGETS["three"]).predict)
    assert_read(CatBoostRanker(**SMALL).fit(TRAIN, TARGETS["share"], group_id=np.arange(len(TRAIN)) // 20).predict)


def test_scale_bias_and_threshold_count():
    model = CatBoostClassifier(**SMALL).fit(TRAIN, TARGETS["two"])
    model.set_scale_and_bias(0.5, 0.3)
    model.set_probability_threshold(0.7)
    assert_read(model.predict)
    assert_read(model.predict_proba)


def with_strangers():
    rows = critical(MIXED_HELD_OUT).astype({"fruit": str, "size": int})
    rows.loc[::5, "fruit"], rows.loc[::7, "size"] = "yam", 40
    return rows


@pytest.mark.parametrize(
    "options",
    [
        CATEGORICAL,
        CATEGORICAL | {"one_hot_max_size": 10},
        CATEGORICAL | {"simple_ctr": ["Buckets:TargetBorderCount=3", "BinarizedTargetMeanValue", "Counter"]},
        CATEGORICAL | {"simple_ctr": ["Borders:TargetBorderCount=3"], "grow_policy": "Depthwise"},
        COMBINING,
    ],
)
def test_categories_are_read_with_the_names_of_their_type(options):
    assert_read(CatBoostRegressor(**options).fit(MIXED, TANGLED).predict, MIXED.head(3), with_strangers())


def test_categories_are_read_for_several_classes():
    model = CatBoostClassifier(**COMBINING).fit(MIXED, np.digitize(TANGLED, [3, 7]))
    assert_read(model.predict_proba, MIXED, with_strangers())


def test_a_type_that_lacks_a_fitted_category_admits_no_others():
    model = CatBoostRegressor(**CATEGORICAL).fit(MIXED, MIXED_SCORE)
    few = MIXED[MIXED.fruit != "fig"].astype({"fruit": str}).astype({"fruit": "category"})
    with pytest.raises(rl.InputError, match="'fig' is not among"):
        as_read(reading(model, few), MIXED)


@pytest.mark.parametrize("types", [{"fruit": str}, {"size": int}])
def test_categories_are_never_taken_from_the_calibration(types):
    model = CatBoostRegressor(**CATEGORICAL).fit(MIXED, MIXED_SCORE)
    with pytest.raises(
        rl.CaptureError, match=rf"CatBoostRegressor.*not kept the names.*{next(iter(types))}.*type `category`"
    ):
        reading(model, MIXED.astype(types))


def test_what_cannot_be_read_is_refused():
    with pytest.raises(rl.CaptureError, match="not fitted"):
        reading(CatBoostRegressor(**SMALL), TRAIN)
    with pytest.raises(rl.CaptureError, match="classes_count"):
        reading(CatBoostClassifier(**SMALL, classes_count=5).fit(TRAIN, 2 * TARGETS["three"]), TRAIN)
    with pytest.raises(rl.CaptureError, match="Cannot convert … to float") as refusal:
        reading(CatBoostRegressor(**SMALL).fit(TRAIN, SCORE), TRAIN.assign(debt="secret"))
    assert "secret" not in str(refusal.value)
    texts = pd.DataFrame({"x": SCORE, "text": MIXED.fruit.astype(str) + " jam"})
    model = CatBoostClassifier(**SMALL, text_features=["text"]).fit(texts, MIXED_SCORE > 2)
    with pytest.raises(rl.CaptureError, match=r"CatBoostClassifier.*text_features"):
        reading(model, texts)


@pytest.mark.slow
def test_a_model_of_the_default_size_is_read():
    options = {"thread_count": 1, "verbose": 0, "allow_writing_files": False, "cat_features": ["fruit", "size"]}
    assert_read(CatBoostRegressor(**options).fit(MIXED, TANGLED).predict, MIXED, with_strangers())


@pytest.mark.parametrize("options", [CATEGORICAL, COMBINING])
@pytest.mark.slow
def test_it_runs_under_encryption(options):
    assert_runs(CatBoostRegressor(**options).fit(MIXED, TANGLED).predict, MIXED, with_strangers()[::8])
