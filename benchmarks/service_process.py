"""Runs `ringloom serve` in a process of its own, on a free port of loopback."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def wait_for(condition: Callable[[], T], seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not come true")
        time.sleep(0.02)
    return found


@dataclass(frozen=True)
class Service:
    url: str
    process: Any
    log: Path

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])


def start_command(arguments: list[str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as file:
        return subprocess.Popen([sys.executable, "-m", "ringloom", *arguments], stderr=file)


@contextmanager
def serving(
    circuit: Path, state: Path, *options: object, start: Callable[..., Any] = start_command
) -> Iterator[Service]:
    """The log is a new file beside the state folder. `start` returns what behaves like a `Popen`."""
    log = state.with_name(f"{state.name}.{time.monotonic_ns()}.log")
    log.touch()
    process = start(["serve", str(circuit), "--state", str(state), "--port", "0", *map(str, options)], log)
    try:
        wait_for(lambda: "Listening on" in log.read_text() or process.poll() is not None)
        if not (found := re.search(r"Listening on (\S+)", log.read_text())):
            raise RuntimeError(f"The service did not start:\n{log.read_text()}")
        yield Service(found[1], process, log)
    finally:
        process.kill()
        process.wait()
