import json
import os
import re
import shutil
import stat
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import ringloom as rl
from ringloom import cli
from tests.storage.mutation import join, split
from tests.storage.specimens import SAMPLES, SHIFT, X, function
from tests.test_docs import ROOT, blocks


@pytest.fixture
def ringloom(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in a folder with the samples. Returns its output, or its error if it fails."""
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    for name in ("client", "secret-key"):
        (tmp_path / name).chmod(0o600)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save("x.npy", X.numpy())
    np.save("shift.npy", SHIFT.numpy())

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.execute(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


def test_several_inputs_from_contributors_and_several_results(ringloom, tmp_path):
    (tmp_path / "model.py").write_text("def f(a, b, rate):\n    return a * b * rate, {'sum': a + b}\n")
    (tmp_path / "people.csv").write_text("Survey\nname;a;b\nAda;0,5;2\nBo;1,5;-1\nCy;2;0,25\n")
    (tmp_path / "rate.csv").write_text("0.5\n")
    shapes = "--shape 3 --shape 3 --shape 1 --public 2 --range -2,2"
    assert "128-bit" in ringloom(f"build model.py:f {shapes} -o f.circuit --interface f.interface")
    ringloom("keygen f.interface -o me.secret --evaluation-keys me.keys --public-key me.public")
    ringloom("encrypt me.public people.csv --columns a --input 0 -o a.enc")
    ringloom("encrypt me.secret people.csv --columns b --input 1 -o b.enc")
    assert "encrypted as input 1" in ringloom("run f.circuit me.keys b.enc a.enc rate.csv -o y.enc", 1)
    ringloom("run f.circuit me.keys a.enc b.enc rate.csv -o y.enc")
    ringloom("decrypt me.secret y.enc -o y.safetensors")
    expected = {"result.0": torch.tensor([0.5, -0.75, 0.25]), "result.1.sum": torch.tensor([2.5, 0.5, 2.25])}
    torch.testing.assert_close(safetensors.torch.load_file("y.safetensors"), expected, atol=1e-2, rtol=0)
    assert {stat.S_IMODE(os.stat(name).st_mode) for name in ("me.secret", "y.safetensors")} == {0o600}

    np.save("ones.npy", np.ones(3))
    ringloom("encrypt me.secret ones.npy ones.npy -o both.enc")
    ringloom("run f.circuit me.keys both.enc rate.csv -o y.enc")
    assert np.allclose(np.loadtxt(ringloom("decrypt me.secret y.enc").splitlines()), [0.5] * 3 + [2] * 3, atol=1e-2)
    assert "another interface" in ringloom("run f.circuit evaluation-keys both.enc rate.csv -o y.enc", 1)
    assert "another interface" in ringloom("decrypt client y.enc", 1)


def test_a_contributor_encrypts_only_for_the_fingerprint_that_the_owner_states(ringloom, tmp_path):
    keygen = "keygen interface -o {0}.secret --evaluation-keys {0}.keys --public-key {0}.public --allow-insecure"
    fingerprint, _ = (ringloom(keygen.format(name)).split()[1] for name in ("me", "other"))
    assert all(f"fingerprint     {fingerprint}" in ringloom(f"inspect me.{kind}") for kind in ("secret", "public"))
    own, other = rl.load("me.public"), rl.load("other.public")
    replace(own, public_key=replace(other.public_key, key_id=own.public_key.key_id)).save("swapped")
    replace(own, interface=replace(own.interface, keys=replace(own.interface.keys, depths=()))).save("changed")
    encrypt = "encrypt {} x.npy -o x.enc --allow-insecure --expect {}".format
    for name, expected in [(name, fingerprint) for name in ("swapped", "changed", "other.secret")] + [("me.public", 0)]:
        assert "not the one that you expect" in ringloom(encrypt(name, expected), 1)
    assert not (tmp_path / "x.enc").exists()
    ringloom(encrypt("me.public", fingerprint.upper()))


def test_the_fingerprints_of_saved_keys_never_change(ringloom):
    for name, start in [("encryptor", "17f03576ecc768d5"), ("client", "ec1656c84de750e5")]:
        rl.load(name).save("again", force=True)
        for file in (name, "again"):
            assert json.loads(ringloom(f"inspect {file} --json"))["fingerprint"].startswith(start)


def test_a_retrained_model_keeps_its_interface(ringloom, tmp_path):
    (tmp_path / "versions.py").write_text("first = lambda x: 0.7 * x * x\nsecond = lambda x: 0.6 * x * x\n")
    ringloom("build versions:first --calibration x.npy -o old --interface i --security none")
    ringloom("keygen i -o me.secret --evaluation-keys me.keys --allow-insecure")
    ringloom("encrypt me.secret x.npy -o x.enc")
    ringloom("build versions:second --calibration x.npy -o new --keep-interface i --security none")
    ringloom("run new me.keys x.enc -o y.enc")
    ringloom("decrypt me.secret y.enc -o y.csv")
    assert np.allclose(np.loadtxt("y.csv", delimiter=","), 0.6 * X.numpy() ** 2, atol=1e-3)


def test_the_commands_of_the_tutorial(ringloom):
    page, names = ROOT / "docs" / "tutorial.md", {}
    exec("\n".join(blocks(page)), names)
    os.remove("me.secret"), os.remove("me.keys")
    *_, printed = map(ringloom, re.findall(r"^ringloom (?!serve|query)(.*)", page.read_text(), re.MULTILINE))
    expected = names["expected"].numpy()
    assert np.abs(np.loadtxt(printed.splitlines(), ndmin=2) - expected).max() < 1e-2 * np.abs(expected).max()


def test_printed_results(ringloom):
    lines = ringloom("decrypt client encrypted-tensors").splitlines()
    assert (lines[0], lines[3]) == ("# result.square", "# result.gate")
    assert np.allclose(np.loadtxt(lines, delimiter=","), torch.cat([*function(X, SHIFT).values()]), atol=1e-2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("keygen interface -o new --evaluation-keys keys", "--allow-insecure"),
        ("keygen interface -o client --evaluation-keys keys --allow-insecure", "holds a secret key"),
        ("keygen interface -o new --evaluation-keys client --allow-insecure", "holds a secret key"),
        ("keygen interface -o new --evaluation-keys evaluation-keys --allow-insecure", "exists"),
        ("keygen interface -o new --evaluation-keys ./new --allow-insecure --force", "named twice"),
        ("keygen interface -o nowhere/new --evaluation-keys keys --allow-insecure", "folder that exists"),
        ("keygen circuit -o new --evaluation-keys keys", "kind 'circuit', where 'interface' is needed"),
        ("encrypt client x.npy -o x.npy", "named twice"),
        ("encrypt encryptor x.npy -o client", "holds a secret key"),
        ("encrypt encryptor x.npy -o new", "--allow-insecure"),
        ("encrypt client shift.npy -o new", "has shape (2,)"),
        ("encrypt client x.npy x.npy -o new", "a data file each"),
        ("encrypt client x.npy --input 1 -o new", "no encrypted input 1"),
        ("encrypt client absent.csv -o new", "Cannot read absent.csv"),
        ("encrypt client encrypted-tensor -o new", "is a ringloom file"),
        ("encrypt x.npy client -o new", "x.npy is not a ringloom file"),
        ("run circuit client encrypted-tensor shift.npy -o new", "never send it"),
        ("run circuit evaluation-keys encrypted-tensor -o new", "1 encrypted and 1 public"),
        ("run circuit evaluation-keys encrypted-tensor shift.npy -o new --device tpu", "no device 'tpu'"),
        ("decrypt client encrypted-tensor", "input 0, not a result"),
        ("decrypt encryptor encrypted-tensors", "kind 'encryptor', where 'client' is needed"),
        ("decrypt client encrypted-tensors -o y.npy", "a .npy file holds one"),
        ("build absent.pt2 --range 0,1 -o new", "no file absent.pt2"),
        ("build x.npy --range 0,1 -o new", "names no model"),
        ("build absent:model --range 0,1 -o new", "No module named 'absent'"),
        ("build torch.nn:ReLU --range 0,1 -o new", "is a class"),
        ("build torch:absent --range 0,1 -o new", "no attribute absent"),
        ("build torch:square --range 0,1 -o new", "--shape"),
        ("build model:f --shape 2 --range 0,1 -o model.py", "named twice"),
        ("build torch:square --shape 2 --range 0,1 --keep-interface interface -o interface", "named twice"),
        ("encrypt client data.safetensors:x -o data.safetensors", "named twice"),
        ("opt f.mlir -o f.mlir", "named twice"),
        ("opt f.mlir -o client", "holds a secret key"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(ringloom, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    last = ringloom(line, 1).splitlines()[-1]
    assert last.startswith("error: ") and message in last
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_missing_rotation_key_and_a_later_version_are_named(ringloom, tmp_path):
    rl.load("secret-key").evaluation_keys().save("few")
    assert "rotation by" in ringloom("run circuit few encrypted-tensor shift.npy -o new", 1)
    header, body = split((tmp_path / "interface").read_bytes())
    header["__metadata__"]["version"] = "7"
    (tmp_path / "later").write_bytes(join(header, body))
    assert "format version 7" in ringloom("inspect later", 1)


def test_a_file_of_torch_save_gets_one_message(tmp_path):
    torch.save(nn.Linear(2, 1), tmp_path / "model.pt2")
    command = [sys.executable, "-m", "ringloom", "build", "model.pt2", "--range", "0,1", "-o", "new"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert errors.startswith("error: model.pt2 cannot be loaded") and errors.count("\n") == 1


def test_force_replaces_a_secret(ringloom):
    old = rl.load("client").secret.key_id
    ringloom("keygen interface -o client --evaluation-keys evaluation-keys --allow-insecure --force")
    assert old != rl.load("client").secret.key_id == rl.load("evaluation-keys").key_id


@pytest.mark.parametrize(
    "line",
    [
        "frobnicate",
        "encrypt client",
        "decrypt client encrypted-tensors -o y.xlsx",
        "build torch:square --shape 2 -o new",
        "build torch:square --shape 2 --range 1 -o new",
        "build torch:square --shape 0 --range 0,1 -o new",
        "build torch:square --shape 2 --range 0,1 --feedback 0,0 --feedback 0,1 -o new",
        "opt --config log_n=13",
    ],
)
def test_a_wrong_call_has_status_two(ringloom, line):
    assert "Usage" in ringloom(line, 2)


@pytest.mark.parametrize("path", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_inspect_describes_any_file(ringloom, path):
    facts = json.loads(ringloom(f"inspect {path.name} --json"))
    assert (facts["kind"], facts["bytes"]) == (path.name.replace("-", " "), path.stat().st_size)
    assert facts["holds_a_secret"] == (path.name in ("client", "secret-key"))
    assert "toy parameters" in ringloom(f"inspect {path.name}")


def test_version_info_and_help(ringloom, monkeypatch, tmp_path):
    assert ringloom("--version") == f"ringloom {rl.__version__}\n"
    monkeypatch.setenv("RINGLOOM_TARGET", "generic")
    monkeypatch.setenv("RINGLOOM_CACHE", str(tmp_path / "cache"))
    facts = {line[:15].strip(): line[15:] for line in ringloom("info").splitlines()}
    assert (facts["code path"], facts["threads"]) == ("generic", "1") and str(tmp_path) in facts["kernel cache"]
    for command in cli.COMMANDS:
        assert f"ringloom {command}" in ringloom(f"{command} --help").partition("\n")[2]


def process(line, folder, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "ringloom", *line.split()]
    done = subprocess.run(command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


class Square(nn.Module):
    def forward(self, x):
        return x * x


@pytest.mark.slow
def test_the_mnist_model_through_five_processes_on_two_targets(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 7, stride=3), Square(), nn.Flatten(), nn.Linear(256, 64), Square(), nn.Linear(64, 10)
    model, images = nn.Sequential(*layers).eval().requires_grad_(False), torch.rand(32, 1, 28, 28)
    server, client = tmp_path / "server", tmp_path / "client"
    server.mkdir(), client.mkdir()
    torch.export.save(torch.export.export(model, (torch.zeros(1, 1, 28, 28),)), server / "model.pt2")
    np.save(server / "x.npy", images.numpy())
    np.savetxt(client / "x.csv", images[:3].flatten(1).numpy(), delimiter=",")

    def on_client(line):
        assert not {"xdsl", "scipy", "ringloom.ir"} & process(line, client, RINGLOOM_TARGET="generic")

    process("build model.pt2 --calibration x.npy -o model.circuit --interface model.interface", server)
    shutil.copy(server / "model.interface", client)
    on_client("keygen model.interface -o me.secret --evaluation-keys me.keys")
    on_client("encrypt me.secret x.csv -o x.enc")
    shutil.copy(client / "me.keys", server), shutil.copy(client / "x.enc", server)
    imported = process("run model.circuit me.keys x.enc -o y.enc", server)
    assert not {"scipy", "torch._dynamo", "ringloom.compile.export"} & imported and "ringloom.ir" in imported
    shutil.copy(server / "y.enc", client)
    on_client("decrypt me.secret y.enc -o y.npy")

    assert np.abs(np.load(client / "y.npy") - model(images[:3]).numpy()).max() < 1e-3 * model(images).abs().max()
    secret = rl.load(client / "me.secret").secret.coefficients.numpy().tobytes()
    assert [path.name for path in tmp_path.glob("*/*") if secret in path.read_bytes()] == ["me.secret"]
