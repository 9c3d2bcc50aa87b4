"""The order of a graph's calls into CUDA, against a stand-in that runs the recorded work on the host."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from ringloom.kernels.gpu.graphs import PlanGraphs


def test_a_plan_is_captured_once_for_each_stream_and_batch_size_and_never_on_its_first_run(monkeypatch):
    stream, captures, seen = SimpleNamespace(cuda_stream=0), [], []

    class Graph:
        def capture_begin(self, capture_error_mode):
            self.work, self.open = [], True
            captures.append(self)

        def capture_end(self):
            self.open = False

        def replay(self):
            for work in self.work:
                work()

    def issue(bases, table):
        def work():
            seen.append((bases.tolist(), tuple(table.shape)))

        captures[-1].work.append(work) if captures and captures[-1].open else work()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)

    graphs, counts = PlanGraphs(issue, 7), []
    runs = [(0, [[1]]), (0, [[2]]), (0, [[3]]), (0, [[4], [5]]), (9, [[6]]), (9, [[7]]), (0, [[8]])]
    for stream.cuda_stream, bases in runs:
        graphs.run(torch.tensor(bases), torch.device("cpu"))
        counts.append(len(captures))
    assert seen == [(bases, (len(bases), 7)) for _, bases in runs]
    assert counts == [0, 1, 1, 1, 1, 2, 2]
