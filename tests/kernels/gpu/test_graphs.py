"""The order of a graph's calls into CUDA, against a stand-in that runs the recorded work on the host."""

import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from ringloom.backend.operations import distributed
from ringloom.kernels.gpu import graphs as module
from ringloom.kernels.gpu.graphs import PlanGraphs

HOST = torch.device("cpu")


@pytest.fixture
def cuda(monkeypatch):
    cuda = SimpleNamespace(cuda_stream=0, captures=[], seen=[], open={}, most_open=0)

    class Graph:
        def capture_begin(self, capture_error_mode):
            self.work = cuda.open[threading.get_ident()] = []
            cuda.captures.append(self)
            time.sleep(0.01)
            cuda.most_open = max(cuda.most_open, len(cuda.open))

        def capture_end(self):
            del cuda.open[threading.get_ident()]

        def replay(self):
            for work in self.work:
                work()

    def issue(bases, table):
        def work():
            cuda.seen.append((bases.tolist(), tuple(table.zero_().shape)))

        work() if (recorded := cuda.open.get(threading.get_ident())) is None else recorded.append(work)

    cuda.issue = issue
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(module, "_own_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: cuda)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    return cuda


def test_a_plan_is_captured_once_for_each_stream_and_batch_size_and_never_on_its_first_run(cuda):
    graphs, counts = PlanGraphs(cuda.issue, 7), []
    runs = [(0, [[1]]), (0, [[2]]), (0, [[3]]), (0, [[4], [5]]), (9, [[6]]), (9, [[7]]), (0, [[8]])]
    for cuda.cuda_stream, bases in runs:
        graphs.run(torch.tensor(bases), HOST)
        counts.append(len(cuda.captures))
    assert cuda.seen == [(bases, (len(bases), 7)) for _, bases in runs]
    assert counts == [0, 1, 1, 1, 1, 2, 2]


def test_a_first_run_in_inference_mode_does_not_break_later_ones(cuda):
    graphs = PlanGraphs(cuda.issue, 7)
    with torch.inference_mode():
        graphs.run(torch.tensor([[1]]), HOST)
    graphs.run(torch.tensor([[2]]), HOST)
    assert [bases for bases, _ in cuda.seen] == [[[1]], [[2]]]


def test_plans_take_turns_to_capture(cuda):
    def twice():
        graphs = PlanGraphs(cuda.issue, 7)
        for _ in range(2):
            graphs.run(torch.tensor([[1]]), HOST)

    for thread in (threads := [threading.Thread(target=twice) for _ in range(4)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(cuda.captures), cuda.most_open) == (4, 1)


@pytest.mark.parametrize(
    ("backends", "device", "wire"),
    [
        ("cpu:gloo,cuda:gloo", "cuda:1", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cuda:nccl", "cpu", "cuda:3"),
    ],
)
def test_nccl_gets_only_the_memory_of_a_gpu(backends, device, wire, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.delenv(distributed.BLOCKING_WAIT, raising=False)
    with nullcontext() if wire == "cpu" else pytest.warns(UserWarning, match="kill this process"):
        assert distributed._wire(backends, torch.device(device)) == torch.device(wire)
