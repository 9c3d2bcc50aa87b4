"""`ringloom party`: three processes without PyTorch, that share nothing but a folder with a server."""

import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from ringloom.cli import execute
from ringloom.cli.description import describe_file
from tests.parties.groups import X, circuit_for, form

MODEL = """
def statistics(a, b, c):
    mean = (a.sum(0) + b.sum(0) + c.sum(0)) / 24
    return {"mean": mean, "variance": ((a * a).sum(0) + (b * b).sum(0) + (c * c).sum(0)) / 24 - mean * mean}
"""

PARTY = """
import os, sys, time

sys.modules["torch"] = None
from ringloom.cli import execute

me = sys.argv[1]

def step(*words):
    deadline = time.monotonic() + 200
    inputs = [word for word in words[: words.index("-o")] if word.startswith("../")]
    while not all(map(os.path.exists, inputs)):
        assert time.monotonic() < deadline, words
        time.sleep(0.05)
    try:
        execute(["party", *words])
    except SystemExit as end:
        assert not end.code, words

kinds = "commit", "first", "second", "share"
commitments, first, second, shares = ([f"../{index}.{kind}" for index in range(3)] for kind in kinds)
step("new", "../interface", "--index", me, "--group", "trial 7", "-o", "me.party")
step("commit", "me.party", "-o", f"../{me}.commit")
step("first", "me.party", *commitments, "-o", f"../{me}.first")
step("second", "me.party", *first, "-o", f"../{me}.second")
step("group", *second, *first, "-o", "group", "--evaluation-keys", f"../{me}.keys", "--public-key", "public")
step("encrypt", "group" if me == "0" else "public", "rows.npy", "--input", me, "-o", f"../{me}.enc")
step("share", "me.party", "../result", "-o", f"../{me}.share")
step("decrypt", "group", "../result", *shares, "-o", "answers.safetensors")
"""


def command(*words):
    with pytest.raises(SystemExit) as end:
        execute(list(map(str, words)))
    return end.value.code


def test_three_processes_get_the_right_statistics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pooled.py").write_text(MODEL)
    options = [*["--shape", "8,2"] * 3, "--range", "0,1", "--parties", 3, "--interface", "interface"]
    assert command("build", "pooled.py:statistics", *options, "-o", "circuit") == 0
    rows, processes = np.random.default_rng(0).random((3, 8, 2)), []
    try:
        for index, own in enumerate(rows):
            (home := tmp_path / f"home {index}").mkdir()
            np.save(home / "rows.npy", own)
            processes.append(subprocess.Popen([sys.executable, "-c", PARTY, str(index)], cwd=home))
        inputs = [tmp_path / f"{index}.enc" for index in range(3)]
        while not all(path.exists() for path in inputs):
            assert all(process.poll() is None for process in processes)
            time.sleep(0.05)
        assert command("run", "circuit", "0.keys", *inputs, "-o", "result") == 0
        assert [process.wait(200) for process in processes] == [0] * 3
    finally:
        for process in processes:
            process.kill()
    assert len({(tmp_path / f"{index}.keys").read_bytes() for index in range(3)}) == 1
    for index in range(3):
        answers = load_file(tmp_path / f"home {index}" / "answers.safetensors")
        np.testing.assert_allclose(answers["result.mean"], rows.mean((0, 1)), atol=1e-3)
        np.testing.assert_allclose(answers["result.variance"], rows.var((0, 1)), atol=3e-4)


def test_mistakes_are_named_and_destroy_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    circuit_for(2).interface.save("interface")
    circuit_for(1).interface.save("single")
    new = ["party", "new", "--group", "g", "--allow-insecure", "--index"]
    for index in range(2):
        assert command(*new, index, "interface", "-o", f"{index}.party") == 0
        assert command("party", "commit", f"{index}.party", "-o", f"{index}.commit") == 0
    assert command("party", "first", "0.party", "-o", "0.first") == 1
    assert "ringloom party commit" in capsys.readouterr().err
    for index in range(2):
        assert command("party", "first", f"{index}.party", "0.commit", "1.commit", "-o", f"{index}.first") == 0
    before = (tmp_path / "0.party").read_bytes()
    for words, text in [
        ((*new, 0, "interface", "-o", "0.party"), "holds a secret key"),
        ((*new, 2, "interface", "-o", "x"), "from 0 to 1"),
        ((*new, 0, "single", "-o", "x"), "ringloom keygen"),
        (("party", "new", "interface", "--group", "g", "--index", 0, "-o", "x"), "--allow-insecure"),
        (("keygen", "interface", "-o", "x", "--evaluation-keys", "y", "--allow-insecure"), "ringloom party new"),
        (("party", "first", "0.party", "-o", "0.party"), "named twice"),
        (("party", "first", "0.party", "0.commit", "-o", "x"), "commitment of party 1 is missing"),
        (("party", "second", "0.party", "0.first", "-o", "x"), "first message of party 1 is missing"),
        (("party", "second", "0.party", "0.first", "1.party", "-o", "x"), "never send it to anyone"),
        (("party", "group", "0.first", "1.first", "-o", "x"), "second messages of parties 0, 1 are missing"),
    ]:
        capsys.readouterr()
        assert command(*words) == 1
        assert text in capsys.readouterr().err
    assert (tmp_path / "0.party").read_bytes() == before and not (tmp_path / "x").exists()


def test_a_party_can_tell_its_own_group_by_the_fingerprint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    formed = form(circuit_for(2))
    formed.parties[0].save("party")
    for index, message in enumerate(formed.first):
        message.save(f"{index}.first")
    assert command("party", "second", "party", "0.first", "1.first", "-o", "0.second") == 0
    fingerprint = formed.group.fingerprint
    assert capsys.readouterr().out == f"fingerprint {fingerprint}\n"
    formed.second[1].save("1.second")
    assert command("party", "group", "0.first", "1.first", "0.second", "1.second", "-o", "group") == 0
    assert capsys.readouterr().out == f"fingerprint {fingerprint}\n"
    assert describe_file("party")["fingerprint"] == describe_file("group")["fingerprint"] == fingerprint

    np.save("x.npy", X.numpy())
    form(circuit_for(2)).group.save("namesake")
    options = "x.npy", "--input", 0, "-o", "x.enc", "--expect", fingerprint
    for words, text in [(("namesake", "--allow-insecure"), "not the one that you expect"), (("group",), "--allow-ins")]:
        assert command("party", "encrypt", *words, *options) == 1
        assert text in capsys.readouterr().err and not (tmp_path / "x.enc").exists()
    assert command("party", "encrypt", "group", "--allow-insecure", *options) == 0
