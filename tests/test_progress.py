import io
import sys

import pytest

from ringloom.support import progress


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty = lambda: terminal


@pytest.mark.parametrize(("terminal", "delay", "shown"), [(True, 0, True), (False, 0, False), (True, 60, False)])
def test_only_slow_work_on_a_terminal_shows_its_outermost_bar(monkeypatch, terminal, delay, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    seen = [(a, b) for a in progress.track([1, 2], "Outer") for b in progress.track([3], "Inner")]
    assert seen == [(1, 3), (2, 3)]
    assert ("Outer" in stream.getvalue()) == shown == bool(stream.getvalue())
    assert "Inner" not in stream.getvalue()
