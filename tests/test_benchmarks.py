import numpy as np
import pytest

from benchmarks import __main__ as runner
from benchmarks import compare
from benchmarks.contenders import workloads


def test_the_runner_finds_benchmarks_and_gives_each_its_arguments():
    names = list(runner.find())
    assert {"compare", "startup"} <= set(names) and "timing" not in names
    assert runner.split([], names) == [[name] for name in names]
    calls = [["compare", "--parts", "S", "M"], ["startup", "--runs", "1"]]
    assert runner.split(calls[0] + calls[1], names) == calls
    assert runner.main(["absent"]) == 2


def test_a_wrong_result_is_never_reported_as_a_time(monkeypatch):
    monkeypatch.setattr(workloads, "best_seconds", lambda action: 1.0)
    values = workloads.message(4)
    assert workloads.time_operations(values, np.square, {workloads.MULTIPLY: lambda: values})
    for decrypt in (np.abs, lambda x: x * np.nan):
        with pytest.raises(SystemExit, match="wrong"):
            workloads.time_operations(values, decrypt, {workloads.MULTIPLY: lambda: values})


def test_a_ratio_is_against_the_fastest_peer():
    peers = {"slow": {"rotate": {"seconds": 0.9}}, "fast": {"rotate": {"seconds": 0.3}}, "broken": None}
    table = compare.tabulate("S", peers, {"ours": {"rotate": {"seconds": 0.05}}})
    assert [next(column.cells) for column in table.columns] == ["rotate", "900 ms", "300 ms", "failed", "50 ms  6.0×"]
