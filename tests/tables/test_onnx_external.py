"""Weights that a model keeps in other files."""

import numpy as np
import onnx
import pytest

import ringloom as rl
from ringloom.compile.frontends.onnx.models import read_graph
from tests.tables.onnx_models import assert_builds, model_of

WEIGHTS = np.array([1, 2, 3], "f4")


def save(path, location):
    """A model that takes its weights from a location."""
    model = model_of("y = Mul(x, w)", (3,), w=WEIGHTS)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_a_model_in_a_cache_of_links_builds(tmp_path):
    save(tmp_path / "blobs" / "0a", "model.onnx_data")
    WEIGHTS.tofile(tmp_path / "blobs" / "1b")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/0a")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/1b")
    assert_builds(snapshot / "model.onnx", judge=model_of("y = Mul(x, w)", (3,), w=WEIGHTS))


@pytest.mark.parametrize("location", ["weights/real", "link"])
def test_weights_under_a_linked_folder_are_read(tmp_path, location):
    save(tmp_path / "model" / "model.onnx", location)
    (tmp_path / "model" / "weights").mkdir()
    WEIGHTS.tofile(tmp_path / "model" / "weights" / "real")
    (tmp_path / "model" / "link").symlink_to("weights/real")
    (tmp_path / "latest").symlink_to("model")
    assert np.array_equal(read_graph(tmp_path / "latest" / "model.onnx").constants["w"], WEIGHTS)


@pytest.mark.parametrize("location", ["../private", "{}/private", "link", "up/private"])
def test_a_model_cannot_read_outside_its_folder(tmp_path, location):
    WEIGHTS.tofile(tmp_path / "private")
    path = save(tmp_path / "model" / "model.onnx", location.format(tmp_path))
    (tmp_path / "model" / "link").symlink_to("../private")
    (tmp_path / "model" / "up").symlink_to("..")
    with pytest.raises(rl.FormatError, match="leads out of the model's folder"):
        read_graph(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(rl.FormatError, match="'weights', which is missing"):
        read_graph(save(tmp_path / "model.onnx", "weights"))


def test_a_model_in_memory_reads_no_file(tmp_path, monkeypatch):
    WEIGHTS.tofile(tmp_path / "private")
    model = onnx.load(save(tmp_path / "model.onnx", "private"), load_external_data=False)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rl.FormatError, match="Give build the model's path"):
        read_graph(model)
