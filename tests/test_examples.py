"""The examples of models, at 128-bit security, judged by what they print."""

import re
import runpy
import sys

import numpy as np
import pytest

from examples import breast_cancer, federated_averaging, mnist, pooled_statistics, resnet20, semantic_search, sentiment
from tests.tables.frames import cars


def printed(example, capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [example.__name__, *arguments])
    example.main()
    output = capsys.readouterr().out
    assert "128-bit security" in output
    return output


def figures(pattern, output):
    return [float(found) for found in re.findall(pattern.format(r"([\d.e+-]+)"), output)]


@pytest.mark.parametrize(
    ("model", "batch", "tolerance"),
    [
        ("cnn", 1, 1e-3),
        *(pytest.param(*case, 1e-2, marks=pytest.mark.slow) for case in [("mlp", 1), ("mlp", 100), ("lenet", 1)]),
    ],
)
def test_mnist(model, batch, tolerance, capsys, monkeypatch):
    output = printed(mnist, capsys, monkeypatch, f"--model={model}", f"--batch={batch}", f"--tolerance={tolerance}")
    assert figures("Same label as PyTorch +{} of 100", output)[0] >= 99
    assert figures("Accuracy under encryption +{}%", output)[0] >= 90
    assert figures("or {} of the largest logit", output)[0] <= tolerance
    if model == "cnn":
        assert figures("Keys {} MB", output)[0] < 40


def test_breast_cancer(capsys, monkeypatch):
    first, retrained = figures("rows right, largest error {}", printed(breast_cancer, capsys, monkeypatch))
    assert max(first, retrained) <= 1e-3


def test_pooled_statistics(capsys, monkeypatch):
    errors = figures("relative error {}", printed(pooled_statistics, capsys, monkeypatch))
    assert len(errors) == 10
    assert max(errors) <= 1e-3


@pytest.mark.slow
def test_federated_averaging(capsys, monkeypatch):
    output = printed(federated_averaging, capsys, monkeypatch)
    encrypted, clear = (figures(pattern, output)[-1] for pattern in ("{}% encrypted", "{}% in the clear"))
    assert clear >= 90 and abs(encrypted - clear) <= 0.5


@pytest.mark.slow
def test_resnet20_on_random_weights(capsys, monkeypatch):
    output = printed(resnet20, capsys, monkeypatch)
    assert "weights are random" in output
    assert figures(r"largest error {},", output)[0] <= figures(r"\({} allowed\)", output)[0]


@pytest.mark.slow
def test_decisions_from_a_csv_file(tmp_path, capsys, monkeypatch):
    train, _, miles = cars()
    train.assign(thirst=np.where(miles > 23, "frugal", "thirsty"))[:120].to_csv(tmp_path / "cars.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["decisions.py", str(tmp_path / "cars.csv"), "thirst"])
    runpy.run_module("examples.decisions")
    output = capsys.readouterr().out
    assert "128-bit security" in output and "30 of 30 decisions equal" in output


@pytest.mark.slow
def test_sentiment(capsys, monkeypatch):
    output = printed(sentiment, capsys, monkeypatch, "a long and tedious evening", "--tokens=16")
    assert "Encrypted: NEGATIVE" in output and "PyTorch: NEGATIVE" in output


@pytest.mark.slow
def test_semantic_search(capsys, monkeypatch):
    output = printed(semantic_search, capsys, monkeypatch, "I forgot my login", "--tokens=16")
    (found, clear, best), *_ = re.findall(r"([\d.]+) \(PyTorch ([\d.]+)\)  (.*)", output)
    assert "password" in best and abs(float(found) - float(clear)) <= 2e-2
