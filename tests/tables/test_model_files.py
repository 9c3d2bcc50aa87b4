"""Models of the boosting libraries as files, and how they find their columns."""

import json
import pickle
import subprocess
import sys

import catboost
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn.pipeline import make_pipeline

import ringloom as rl
from ringloom import cli
from ringloom.cli.models import read_samples
from ringloom.cli.table import CsvOptions
from tests.tables.boosting import HELD_OUT, MIXED, MIXED_HELD_OUT, MIXED_SCORE, SCORE, TRAIN, assert_read
from tests.tables.frames import run
from tests.tables.judging import as_read, assert_same, reading

slow = pytest.mark.slow


def fitted(library, x=TRAIN, y=SCORE):
    if library == "xgboost":
        return xgb.XGBRegressor(n_estimators=3, max_depth=3, n_jobs=1, enable_categorical=True).fit(x, y)
    if library == "lightgbm":
        return lgb.LGBMRegressor(n_estimators=3, num_leaves=5, min_data_per_group=1, n_jobs=1, verbose=-1).fit(x, y)
    words = [name for name in ("fruit", "size") if name in getattr(x, "columns", ())]
    options = {"thread_count": 1, "verbose": 0, "allow_writing_files": False, "cat_features": words}
    return catboost.CatBoostRegressor(iterations=5, depth=3, **options).fit(x, y)


def saved(model, form, folder):
    """Under a name that says nothing true."""
    path = folder / f"model.{form}"
    options = {"format": form} if isinstance(model, catboost.CatBoost) else {}
    getattr(model, "booster_", model).save_model(str(path), **options)
    return path.rename(folder / "model.onnx")


LIBRARIES = ["xgboost", "lightgbm", "catboost"]
FORMATS = [
    pytest.param("xgboost", "json", marks=slow),
    pytest.param("xgboost", "ubj", marks=slow),
    pytest.param("lightgbm", "txt"),
    pytest.param("catboost", "cbm", marks=slow),
    pytest.param("catboost", "json", marks=slow),
]


@pytest.mark.parametrize(("library", "form"), FORMATS)
def test_a_file_is_known_by_its_content(library, form, tmp_path):
    model = fitted(library, MIXED, MIXED_SCORE)
    assert_read(saved(model, form, tmp_path), MIXED, MIXED_HELD_OUT, model.predict)


@slow
@pytest.mark.parametrize(("library", "form"), FORMATS)
def test_a_damaged_file_is_a_format_error(library, form, tmp_path):
    path = saved(fitted(library), form, tmp_path)
    data = path.read_bytes()
    for damaged in (data[: len(data) // 2], data[:40], data[:500] + data[700:]):
        path.write_bytes(damaged)
        with pytest.raises(rl.FormatError, match=r"model\.onnx is a damaged model"):
            reading(path, TRAIN)


@slow
def test_the_file_of_an_estimator_stops_at_its_best_iteration(tmp_path):
    model = xgb.XGBRegressor(n_estimators=9, n_jobs=1, early_stopping_rounds=3)
    model.fit(TRAIN, SCORE, eval_set=[(TRAIN, SCORE[::-1])], verbose=False)
    assert_read(saved(model, "ubj", tmp_path), judge=model.predict)


def test_a_pickle_and_a_dump_are_not_loaded(tmp_path):
    model, path = fitted("lightgbm"), tmp_path / "model.bin"
    path.write_bytes(pickle.dumps(model))
    with pytest.raises(rl.FormatError, match=r"is a pickle.*save_model"):
        reading(path, TRAIN)
    path.write_text(json.dumps(model.booster_.dump_model()))
    with pytest.raises(rl.FormatError, match=r"dump_model.*save_model"):
        reading(path, TRAIN)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    path = saved(fitted("xgboost"), "json", tmp_path)
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(rl.CaptureError, match="pip install xgboost"):
        reading(path, TRAIN)


@slow
def test_no_library_is_imported_for_another_model():
    code = """
import sys
import ringloom.compile.frontends.foreign, ringloom.compile.frontends.tables.estimators
assert not {"xgboost", "lightgbm", "catboost"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("library", LIBRARIES)
def test_columns_are_found_by_name(library):
    model = fitted(library)
    other = MIXED.iloc[:, ::-1].rename(columns={"debt": "Debt"})
    read = reading(model, other)
    assert_same(as_read(read, MIXED_HELD_OUT), model.predict(HELD_OUT))
    assert not {"fruit", "size"} & {column.name for column in read.columns}
    with pytest.raises(rl.CaptureError, match=r"fitted on the columns .*'debt'.*Rename"):
        reading(model, TRAIN.rename(columns={"debt": "loans"}))


@pytest.mark.parametrize("library", LIBRARIES)
def test_without_names_columns_go_by_position(library):
    array = TRAIN.to_numpy(float)
    assert_read(fitted(library).predict, array, HELD_OUT.to_numpy(float))
    model = fitted(library, array)
    assert_read(model, TRAIN, HELD_OUT, lambda rows: model.predict(rows.to_numpy(float)))


@pytest.mark.parametrize("library", LIBRARIES)
def test_numbers_may_be_names(library):
    train = TRAIN.set_axis([3, 1, 2, 0], axis=1)
    model, ordered = fitted(library, train), train.sort_index(axis=1)
    assert_same(as_read(reading(model, ordered), ordered), model.predict(train))


def test_the_command_takes_an_array_as_the_table(tmp_path):
    array = TRAIN.fillna(0).to_numpy(float)
    np.save(tmp_path / "x.npy", array)
    samples = read_samples(fitted("xgboost").get_booster(), (), [(8,)], [tmp_path / "x.npy"], CsvOptions(), True)
    assert np.array_equal(samples["calibration"], array)
    assert np.array_equal(samples["example"], array[:8])


def test_within_a_pipeline_another_order_is_refused():
    with pytest.raises(rl.CaptureError, match=r"LGBMRegressor.*in that order"):
        reading(make_pipeline(fitted("lightgbm")), TRAIN.iloc[:, ::-1])


@slow
@pytest.mark.parametrize(("library", "form"), FORMATS[1:4])
def test_the_command_takes_a_file_and_a_csv(library, form, tmp_path):
    train, rows = (TRAIN, HELD_OUT) if library == "catboost" else (MIXED, MIXED_HELD_OUT)
    model = fitted(library, train, MIXED_SCORE)
    MIXED.assign(target=SCORE).iloc[:, ::-1].to_csv(tmp_path / "x.csv", index=False)
    options = ["--calibration", tmp_path / "x.csv", "--security", "none", "--shape", "64", "-o", tmp_path / "circuit"]
    with pytest.raises(SystemExit, match="0"):
        cli.execute(["build", *map(str, [saved(model, form, tmp_path), *options])])
    assert_same(run(rl.load(tmp_path / "circuit"), rows), model.predict(rows))
