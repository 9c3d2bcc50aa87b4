"""Noise flooding."""

import math
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

import ringloom as rl
from ringloom.cli import execute
from ringloom.client import ledger
from tests.circuit.running import assert_within


def test_flooding_drowns_the_noise_and_keeps_the_tolerance():
    x = torch.rand(200, dtype=torch.float64)
    circuit = rl.build(lambda x: x * x, x, ranges=(0, 1), shareable=True)
    client = circuit.new_client()
    result, other = (circuit.server(client.evaluation_keys)(client.encrypt(x)) for _ in range(2))
    first, second = client.decrypt(result), client.decrypt(other)
    assert_within(first, x * x)
    assert (first - x * x).abs().max() <= circuit.report().errors[0]

    spec = circuit.interface.outputs[0]
    raw = torch.stack([client.secret.decrypt(part) for part in result.chunks[0]])
    own_noise = torch.from_numpy(spec.layout.unpack(raw.numpy())) * spec.unit - x * x
    flooding = (first - second).std() / math.sqrt(2)
    assert flooding >= math.sqrt(12 * 2**10 * 2**30) * own_noise.norm()
    assert "flooding" in str(circuit.report())


def test_without_it_decryption_adds_nothing_and_needs_no_file(tmp_path):
    x = torch.rand(8)
    circuit = rl.build(lambda x: x * x, x, ranges=(0, 1), security=None)
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(x))
    client.save(path := tmp_path / "secret")
    loaded = rl.load(path)
    path.unlink()
    assert torch.equal(client.decrypt(result), loaded.decrypt(result)) and not path.exists()
    with pytest.raises(rl.PlanningError, match="shareable"):
        rl.build(lambda x: x * x, x, interface=circuit.interface, shareable=True)


@pytest.mark.parametrize(("bits", "tolerance"), [(62, 1e-9), (68, 1e-11)])
def test_noise_too_small_for_a_float64_is_still_too_large_for_the_flooding(bits, tolerance):
    x, config = torch.zeros(6, dtype=torch.float64), rl.CkksConfig(8, 1, bits, None, first_bits=bits + 16)
    options = {"ranges": (-1, 1), "config": config, "security": None, "tolerance": tolerance}
    rl.build(lambda x: x * x + 4, x, **options)
    with pytest.raises(rl.PlanningError, match="times the noise"):
        rl.build(lambda x: x * x + 4, x, shareable=True, **options)


@pytest.mark.parametrize(
    ("function", "x", "options"),
    [
        (lambda x: x * x + 4, torch.ones(6, dtype=torch.float64), {"ranges": (-1, 1), "tolerance": 1e-8}),
        (lambda x: (x > 2).sum(), torch.arange(5), {"ranges": (0, 7)}),
    ],
    ids=["tight", "count"],
)
def test_the_stated_noise_covers_the_real_one(function, x, options):
    """Two runs differ by their noise alone, and their difference is decrypted without the rounding of the values."""
    circuit = rl.build(function, x, security=None, shareable=True, **options)
    (spec,) = circuit.interface.outputs
    circuit = replace(circuit, interface=replace(circuit.interface, outputs=(replace(spec, blur=0.0),)))
    client = circuit.new_client()
    server, engine = circuit.server(client.evaluation_keys), rl.CkksEngine(circuit.config, keys=client.evaluation_keys)
    first, second = (server(client.encryptor().encrypt(x)).chunks[0][0] for _ in range(2))
    noise = spec.layout.unpack(client.secret.decrypt(engine.subtract(first, second))[None].numpy()) / math.sqrt(2)
    assert 0 < abs(noise).max() <= spec.noise
    assert circuit.interface.floods_enough()


ROW = torch.zeros(1, 2, dtype=torch.float64)


@cache
def small():
    config = rl.CkksConfig(4, 0, 56, None, first_bits=70)
    return rl.build(lambda x: x + 1, ROW, ranges=(0, 1), config=config, security=None, shareable=True)


def run_for(client, rows=1):
    return small().server(client.evaluation_keys)(client.encrypt(ROW.expand(rows, 2)))


def test_one_result_gets_one_noise_whatever_its_body_and_counts_once():
    client = small().new_client()
    earliest, result = rl.from_bytes(client.to_bytes()), run_for(client)
    values = client.decrypt(result)
    assert torch.equal(values, earliest.decrypt(rl.from_bytes(result.to_bytes())))
    shifted = rl.CkksEngine(small().config).add_plaintext(result.chunks[0][0], 2**-8)
    moved = client.decrypt(replace(result, chunks=((shifted,),))) - values
    assert (moved - 2**-8 * client.interface.outputs[0].unit).abs().max() < 1e-12
    assert client.decryptions_left == 1023
    assert (client.decrypt(run_for(client)) - values).abs().max() > 1e-9


def test_the_1025th_result_is_refused_also_after_a_restart(tmp_path):
    client = small().new_client()
    client.save(path := tmp_path / "secret")
    early, last = rl.load(path), run_for(client)
    client.decrypt(run_for(client, 1023))
    values = early.decrypt(last)
    for each in (client, early, rl.load(path)):
        with pytest.raises(rl.SecurityError, match=r"1,024 results.*1,025.*new client"):
            each.decrypt(run_for(client))
        assert torch.equal(each.decrypt(last), values)


def test_no_value_is_returned_that_the_file_could_not_count(tmp_path, monkeypatch):
    client = small().new_client()
    client.save(tmp_path / "secret")

    def read_only(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("os.replace", read_only)
    with pytest.raises(rl.InputError, match=r"notes each new answer in its file.*Read-only"):
        client.decrypt(run_for(client))


def test_the_command_counts_in_the_file_of_a_client_of_format_2(tmp_path, monkeypatch, capsys):
    """The pinned value keeps the noise of a saved client the same across upgrades."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "shareable_2", tmp_path / "copy"))
    monkeypatch.setattr(ledger, "DECRYPTIONS", 1)
    Path("client").chmod(0o600)

    def decrypt(name):
        with pytest.raises(SystemExit) as end:
            execute(["decrypt", "client", name])
        return end.value.code, *capsys.readouterr()

    status, printed, _ = answer = decrypt("0.result")
    assert status == 0 and float(printed.split(",")[0]) == pytest.approx(1.000035363345977, abs=1e-12)
    status, printed, error = decrypt("1.result")
    assert (status, printed) == (1, "") and "Make a new client" in error
    assert decrypt("0.result") == answer
