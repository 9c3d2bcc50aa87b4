import os
import subprocess
import sys

import pytest

from ringloom.kernels.cpu import cache

# Compiles and calls one function, and prints its result and whether it had to be compiled.
SCRIPT = """
import ctypes
from ringloom.kernels.cpu import compiler, targets
address = compiler.load_function(targets.TARGETS["generic"], "define i64 @entry() { ret i64 42 }")
print(ctypes.CFUNCTYPE(ctypes.c_int64)(address)(), compiler.statistics.compiled)
"""


def start(**environment):
    inherited = {name: value for name, value in os.environ.items() if name not in ("RINGLOOM_CACHE", "XDG_CACHE_HOME")}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=inherited | environment, stdout=subprocess.PIPE)


def output(process):
    return process.communicate(timeout=120)[0].decode().split()


def test_processes_share_the_cache_and_replace_a_corrupt_entry(tmp_path):
    folder = str(tmp_path / "cache")
    assert [output(process)[0] for process in [start(RINGLOOM_CACHE=folder) for _ in range(2)]] == ["42", "42"]
    assert output(start(RINGLOOM_CACHE=folder)) == ["42", "0"]
    (entry,) = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-9] + b"corrupted")
    assert output(start(RINGLOOM_CACHE=folder)) == ["42", "1"]
    assert entry.read_bytes() == whole


def test_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root, but nobody can make a folder in a file
    assert output(start(HOME=str(tmp_path / "file"))) == ["42", "1"]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:20], lambda x: x[:-1], lambda x: x + b"\0"])
def test_a_damaged_entry_is_a_miss(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("RINGLOOM_CACHE", str(tmp_path))
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    (tmp_path / "other").write_bytes((tmp_path / "key").read_bytes())
    (tmp_path / "key").write_bytes(damage((tmp_path / "key").read_bytes()))
    assert cache.read("key") is None
    assert cache.read("other") is None
