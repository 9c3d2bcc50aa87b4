"""Functions of arrays that are written in NumPy, against NumPy itself."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy import asarray
from scipy import special, stats

import ringloom as rl
from ringloom.compile import capture_model
from ringloom.compile.analysis.evaluate import Evaluator

RANDOM = np.random.default_rng(0)
W, B = RANDOM.normal(size=(4, 3)), RANDOM.normal(size=3)
SAMPLES, UNSEEN = RANDOM.uniform(-1, 1, (24, 2, 4)), RANDOM.uniform(-0.9, 0.9, (2, 4))


def in_place(x):
    y = x.copy()
    row = y[0]
    row *= 2
    y[:, 1:] += y[:, :-1]
    y[0, 0], y[1, 1] = y[1, 1], y[0, 0]
    y[y < 0] = 0
    return np.exp(y, out=y)


def assembled(x):
    out, total = np.zeros((len(x), 3)), np.ones(len(x))
    for at in range(3):
        total += x[:, at]
        out[:, at] = total
    return out


def doubled(x):
    return asarray(x, dtype=float) * 2


class Layer:
    def __init__(self):
        self.weights = W.astype(np.float32)

    def __call__(self, x):
        return np.maximum(np.asarray(x) @ self.weights + B, 0)


FUNCTIONS = {
    "layers": lambda x: special.softmax(special.expit(x @ W + B) * 3, axis=1) + np.tanh(np.dot(x, W)),
    "curves": lambda x: [np.log1p(x * x), special.erf(x), special.ndtr(x), 2.0**x, np.hypot(x, 1), np.abs(x) ** 1.5],
    "products": lambda x: [W.T @ x.T, np.einsum("ni,ij->jn", x, W), np.outer(x[0], B), x.dot(W[None]), x[0] @ x[1]],
    "reductions": lambda x: [np.std(x), x.var(0), x.std(axis=1, ddof=1, keepdims=True), np.mean(x, (0, 1)), x.max(1)],
    "more reductions": lambda x: [np.linalg.norm(x, axis=1), np.cumsum(x), np.add.reduce(x), special.logsumexp(x)],
    "order": lambda x: [np.sort(x), np.median(x, axis=1), np.ptp(x, axis=0)],
    "indexing": lambda x: np.r_[
        x[::-1, ::-2].ravel(), x[..., 2::-1][0], x[:, W[:, 0] > 0].flatten(), x[[1, 0], [0, 3]]
    ],
    "shapes": lambda x: [np.c_[x, x[:, 0], np.ones(2)], np.stack([x, -x], -1).reshape(4, -1).T, np.roll(x, 1)],
    "more shapes": lambda x: [np.array([x[0, 0], 1.0]), *np.split(x, 2, 1), np.pad(x, 1), np.pad(x, (0, 2), "edge")],
    "choices": lambda x: [np.where(x > 0.1, x, 0.5), np.clip(x, -0.5, 0.5), x.clip(min=B[0]), (x < 0).astype(float)],
    "signals": lambda x: [np.convolve(x[0], B), np.diff(x), np.abs(np.fft.rfft(x)) ** 2, np.polyval(B, x)],
    "in place": in_place,
    "assembled": assembled,
    "helper": lambda x: {"y": doubled(x)}["y"],
    "object": Layer(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_captured_program_matches_numpy(name):
    function = FUNCTIONS[name]
    captured = capture_model(function, SAMPLES[0], calibration=list(SAMPLES))
    found = Evaluator(captured.program, captured.material_bindings).run([torch.tensor(UNSEEN)[None]])
    expected = function(UNSEEN.copy())
    for y, known in zip(found, expected if isinstance(expected, list) else [expected], strict=True):
        np.testing.assert_allclose(y[0].numpy(), known, atol=1e-6, strict=True)


def run(circuit, *inputs, **named):
    client = circuit.new_client()
    return client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(*inputs, **named)), numpy=True)


def test_a_function_of_several_inputs_runs_encrypted_on_any_number_of_rows():
    def function(x, y, *, gain):
        return {"score": np.tanh(x @ W + B) * gain, "spread": np.var(x - y, axis=1)}

    circuit = rl.build(function, (SAMPLES[0], SAMPLES[1]), kwargs={"gain": 2.0}, ranges=(-1, 1), security=None)
    x, y = RANDOM.uniform(-1, 1, (2, 5, 4))
    found = run(circuit, x, y)
    for name, expected in function(x, y, gain=2.0).items():
        np.testing.assert_allclose(found[name], expected, atol=4e-3)


def test_an_index_is_returned():
    captured = capture_model(lambda x: np.argmax(x @ W, axis=1), SAMPLES[0], calibration=list(SAMPLES))
    (marks,) = Evaluator(captured.program, captured.material_bindings).run([torch.tensor(UNSEEN)[None]])
    assert marks[0].argmax(-1).tolist() == np.argmax(UNSEEN @ W, axis=1).tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.square(x) / len(x),
        lambda x: np.square(x) - np.mean(x, axis=0),
        lambda x: np.square(x) * (2 if len(x) == 77 else 1),
        lambda x: np.square(x) * (2 if x.shape[0] > 1_000_000 else 1),
    ],
)
def test_a_function_that_depends_on_its_number_of_rows_keeps_that_number(function):
    assert rl.build(function, UNSEEN[:1], ranges=(-1, 1), security=None).interface.row_inputs == ()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.exp(x) if np.sum(x) > 0 else x, "np.where in place of `if`"),
        (lambda x: float(np.sum(x)), "needs a value of the input"),
        (lambda x: np.exp(x)[x > 0], "computed mask"),
        (lambda x: np.unique(x), "np.unique"),
        (lambda x: np.unwrap(x), "unwrap is not supported"),
        (lambda x: special.gamma(x + 2), "gamma is not supported"),
        (lambda x: np.floor(x + W[:, 0]), "floor"),
        (lambda x: W.T.dot(x[0]), r"np.dot\(w, x\)"),
        (lambda x: np.add(x, 1, out=UNSEEN.copy()), "writes into an array of constants"),
        (lambda x: stats.rankdata(x), "real array"),
        (lambda x: np.exp(x) @ W.T, "fails on the example.*mismatch"),
        (lambda x: np.tanh(torch.relu(x)), "in PyTorch alone"),
    ],
)
def test_a_refusal_has_the_line_and_a_way_out(function, words):
    with pytest.raises(rl.CaptureError, match=words) as caught:
        capture_model(function, UNSEEN, ranges=(-1, 1))
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)
    assert "subclass" not in str(caught.value)


def test_a_function_that_pytorch_can_trace_keeps_its_meaning():
    captured = capture_model(lambda x: x.var(1), SAMPLES[0], calibration=list(SAMPLES))
    (found,) = Evaluator(captured.program, captured.material_bindings).run([torch.tensor(UNSEEN)[None]])
    np.testing.assert_allclose(found[0].numpy(), UNSEEN.var(1, ddof=1))


def test_a_pytorch_function_keeps_its_own_error():
    with pytest.raises(rl.CaptureError, match=r"Use torch\.where"):
        capture_model(lambda x: x if x.sum() > 0 else -x, torch.zeros(3), ranges=(-1, 1))


@pytest.mark.slow
def test_neither_pandas_nor_scikit_learn_is_needed():
    code = """
import sys
sys.modules.update(pandas=None, sklearn=None)
import numpy as np, ringloom as rl
rl.build(lambda x: np.square(np.asarray(x)), np.zeros(3), ranges=(-1, 1), security=None)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
