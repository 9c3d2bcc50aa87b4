import copy
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from ringloom.compile.frontends.onnx.models import read_graph, run_graph
from tests.tables.onnx_models import assert_builds, assert_translates, by_onnxruntime, model_of, normal, samples_for

STATISTICS = {"s": [1, -2, 0.5], "b": [0.1, 0.2, 0.3], "m": [0.5, -1, 2], "v": [0.5, 2, 3]}
# What ONNX's own evaluator gets wrong, with the opset.
MISJUDGED = [
    ("BatchNormalization(x, s, b, m, v)", 9),
    ("BatchNormalization<momentum = 0.9>(x, s, b, m, v)", 13),
    ("Softmax(x)", 11),
    ("LogSoftmax<axis = -2>(x)", 12),
]


@pytest.mark.parametrize(("node", "opset"), MISJUDGED)
def test_an_older_operator_is_held_to_onnxruntime(node, opset):
    assert_builds(model_of(f"y = {node}", (2, 3, 2), opset, **STATISTICS))


@pytest.mark.parametrize(("node", "opset"), MISJUDGED)
def test_an_older_operator_folds_as_in_onnxruntime(node, opset):
    body = f"folded = {node.replace('(x', '(c')} y = Add(x, folded)"
    assert_translates(model_of(body, (2, 3, 2), opset, c=normal(2, 3, 2), **STATISTICS))


def test_a_model_of_the_newest_opset_is_judged():
    newest, older = (model_of("y = Softmax(x)", (2, 3), opset) for opset in (onnx.defs.onnx_opset_version(), 13))
    assert_builds(newest, judge=older)


def test_a_node_without_a_kernel_leaves_the_others_to_onnxruntime():
    body = "a = Atanh(x) y = Softmax(a)"
    double, single = (model_of(body, (2, 3, 2), 11, dtype=dtype) for dtype in ("double", "float"))
    x = np.tanh(normal(2, 3, 2))
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        by_onnxruntime(double, x)
    assert np.allclose(run_graph(read_graph(double), {"x": x}), by_onnxruntime(single, x.astype("f4")), atol=1e-6)


def test_a_model_has_one_quiet_session_and_can_still_be_copied(monkeypatch, capfd):
    model, sessions = model_of("a = Relu(x) y = Add(a, x)", (3,)), []
    start = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: sessions.append(1) or start(*a, **k))
    graph = read_graph(model)
    for x in samples_for(model, 3):
        (y,) = run_graph(graph, {"x": x})
    assert len(sessions) == 1
    assert np.array_equal(run_graph(copy.deepcopy(graph), {"x": x})[0], y)
    assert capfd.readouterr() == ("", "")


SCRIPT = """
import os, numpy, onnx
from ringloom.compile.frontends.onnx.runtime import Runtime
runtime, nodes = Runtime({"": 17}), [onnx.helper.make_node("Neg", ["x"], ["y"])]
before = len(os.listdir("/proc/self/task"))
runtime.run(nodes, {"x": numpy.ones(1)}, ["y"])
assert len(os.listdir("/proc/self/task")) == before
if not os.fork():
    os._exit(int(runtime.run(nodes, {"x": numpy.ones(1)}, ["y"])[0].item() != -1))
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux shows them")
def test_a_session_starts_no_thread_and_works_after_a_fork():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=120)
