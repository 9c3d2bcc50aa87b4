"""Memory, crashes, stops, replicas and expiry."""

import io
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import ringloom as rl
from benchmarks import service_process
from benchmarks.service_process import wait_for
from ringloom import cli
from ringloom.service.budget import Needs
from tests.service.launching import serving
from tests.service.rig import ROWS, TOKENS, assert_right, begun, connect, files, http, keys_path, metric, request_of
from tests.storage.specimens import SHIFT


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def resident_bytes(service, field):
    return 1024 * int(Path(f"/proc/{service.process.pid}/status").read_text().partition(f"{field}:")[2].split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("log_n", [13, pytest.param(15, marks=pytest.mark.slow)])
def test_fifty_clients_share_the_memory_for_five(tmp_path, state, log_n):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(64, 64).requires_grad_(False), torch.rand(50, 1, 64)
    config = rl.CkksConfig(log_n=log_n, max_depth=3, scale_bits=40, security=None)
    circuit = rl.build(lambda x: layer(x) ** 2, rows[0], ranges=(0, 1), config=config, security=None)
    circuit.save(tmp_path / "circuit")
    needs = Needs.of(circuit, queue=8)
    memory = needs.for_clients(5, workers=2)
    # Otherwise the bound could hold without any eviction.
    assert 50 * 2 * circuit.interface.keys.memory_bytes(config) > 1.5 * memory
    options = "--memory", memory, "--workers", 2, "--queue", 8
    with service_process.serving(tmp_path / "circuit", state, *options) as service:
        before = resident_bytes(service, "VmRSS")

        def call(number):
            with connect(service, tmp_path / f"secret{number}", public=()) as model:
                np.testing.assert_allclose(model(rows[number]), layer(rows[number]) ** 2, atol=1e-2)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(call, [*range(50), *range(5)]))
        grown = resident_bytes(service, "VmHWM") - before
        print(f"The service grew by {grown / 1e6:.0f} MB of {memory / 1e6:.0f}")
        assert grown <= memory
        counts = [metric(service, f"ringloom_{name}") for name in ("clients_stored", "clients_in_memory")]
        assert counts == [50, 5] and metric(service, "ringloom_key_loads_total") == 55


def test_a_kill_during_an_upload_and_a_job_loses_no_acknowledged_key(circuit_file, tmp_path, state):
    gate = tmp_path / "gate"
    with serving(circuit_file, state, "--workers", 1, gate=gate) as first, ThreadPoolExecutor(3) as pool:
        models = [connect(first, tmp_path / f"secret{n}", patience=patience) for n, patience in enumerate((60, 60, 0))]
        for model in models:
            assert_right(model(ROWS, SHIFT))
        acknowledged = {path: path.read_bytes() for path in files(state)}
        gate.touch()
        *patient, hasty = [pool.submit(model, ROWS, SHIFT) for model in models]
        wait_for(lambda: len(list(state.glob("v1/jobs/*/status"))) == 3)
        late = models[0].interface.new_client(allow_insecure=True)
        body = late.evaluation_keys.to_bytes()
        with begun(first, "PUT", keys_path(late), len(body), body[:-100]):
            wait_for(lambda: list(state.glob("v1/replicas/*/*")))
            first.process.kill()
            first.process.wait()
        with pytest.raises(rl.ServiceError, match="Cannot reach"):
            hasty.result()
        with serving(circuit_file, state, "--port", first.port) as second, http(second) as web:
            for answer in patient:
                assert_right(answer.result())
            assert web.get(keys_path(late)).status_code == 404
            assert {path: path.read_bytes() for path in state.glob("v1/keys/*")} == acknowledged
            assert "PUT" not in second.log.read_text() and not list(state.glob("v1/replicas/*/*"))
            (abandoned,) = state.glob("v1/jobs/*")
            assert web.get(f"/v1/jobs/{abandoned.name[-32:]}").status_code == 410


@pytest.mark.parametrize("grace", [0, 60])
def test_sigterm_gives_a_running_job_its_grace(circuit_file, tmp_path, state, grace):
    gate = tmp_path / "gate"
    with (
        serving(circuit_file, state, "--grace", grace, gate=gate) as service,
        connect(service, tmp_path / "secret", patience=0) as model,
        http(service) as web,
        ThreadPoolExecutor(1) as pool,
    ):
        gate.touch()
        answer = pool.submit(model, ROWS, SHIFT)
        wait_for(lambda: metric(service, "ringloom_jobs_running"))
        service.process.terminate()
        if grace:
            wait_for(lambda: web.get("/health").status_code == 503)
            gate.unlink()
            assert_right(answer.result())
        else:
            assert isinstance(answer.exception(), rl.ServiceError)
        assert service.process.wait() == 0
    assert "Traceback" not in service.log.read_text() and not list(state.glob("v1/replicas/*"))


def test_replicas_share_keys_and_jobs_and_a_retrained_circuit_keeps_them(tmp_path, state):
    torch.manual_seed(0)
    layers, x, gate = (
        [torch.nn.Linear(4, 4).requires_grad_(False) for _ in range(2)],
        torch.rand(1, 4),
        tmp_path / "gate",
    )
    layers[1].weight.copy_(-layers[0].weight)
    layers[1].bias.copy_(-layers[0].bias)
    old = rl.build(layers[0], x, ranges=(0, 1), security=None)
    old.save(tmp_path / "old")
    rl.build(layers[1], x, interface=old.interface, security=None).save(tmp_path / "new")
    with serving(tmp_path / "old", state, gate=gate) as first, serving(tmp_path / "new", state) as second:
        for service, layer in zip((first, second), layers, strict=True):
            with connect(service, tmp_path / "secret", public=()) as model:
                np.testing.assert_allclose(model(x), layer(x), atol=5e-3)
        assert "PUT" not in second.log.read_text()
        with http(first) as one, http(second) as other:
            gate.touch()
            request = {"url": f"{keys_path(model.client)}/jobs", "content": model.client.encrypt(x).to_bytes()}
            cancelled = f"/v1/jobs/{one.post(**request).json()['id']}"
            wait_for(lambda: other.get(cancelled).json()["state"] == "running")
            other.delete(cancelled)
            wait_for(lambda: not metric(first, "ringloom_jobs_running"), 10)
            job = f"/v1/jobs/{one.post(**request).json()['id']}"
            gate.unlink()
            result = rl.from_bytes(other.get(f"{job}/result?wait=30").content)
            np.testing.assert_allclose(model.client.decrypt(result), layers[0](x), atol=5e-3)
            other.delete(keys_path(model.client))
            assert one.post(**request).json()["code"] == "no_keys"


def test_results_and_unused_keys_expire_and_a_token_has_a_quota(circuit_file, tmp_path, state):
    (tmp_path / "tokens").write_text("t" * 20)
    options = "--keep-results", "1s", "--keep-keys", "1h", "--tokens", tmp_path / "tokens", "--keys-per-token", 2
    with serving(circuit_file, state, *options) as service, http(service, "t" * 20) as web:
        used, unused, third = [rl.load(circuit_file).new_client() for _ in range(3)]
        answers = [web.put(keys_path(each), content=each.evaluation_keys.to_bytes()) for each in (used, unused, third)]
        assert [answer.status_code for answer in answers] == [201, 201, 403]
        for path in files(state):
            os.utime(path, (time.time() - 3597,) * 2)
        job = "/v1/jobs/" + web.post(f"{keys_path(used)}/jobs", content=request_of(used)).json()["id"]
        wait_for(lambda: len(files(state)) == 1 and web.get(job).status_code == 404, 20)
        assert [web.get(keys_path(each)).status_code for each in (used, unused)] == [200, 404]


def test_one_token_leaves_room_in_the_queue_and_tokens_take_turns(circuit_file, tmp_path, state):
    (tmp_path / "tokens").write_text("\n".join(TOKENS))
    options, gate = ("--tokens", tmp_path / "tokens", "--workers", 1, "--queue", 6), tmp_path / "gate"
    client = rl.load(circuit_file).new_client()
    with (
        serving(circuit_file, state, *options, gate=gate) as service,
        http(service, TOKENS[0]) as greedy,
        http(service, TOKENS[1]) as modest,
    ):
        for web in (greedy, modest):
            web.put(keys_path(client), content=client.evaluation_keys.to_bytes())
        gate.touch()
        request = {"url": f"{keys_path(client)}/jobs", "content": request_of(client)}
        answers = [web.post(**request) for web in (*[greedy] * 5, modest)]
        assert [answer.status_code for answer in answers] == [202, 202, 202, 202, 429, 202]
        first, second, *_, last = (f"/v1/jobs/{answer.json().get('id')}" for answer in answers)
        for job in (first, second):
            wait_for(lambda job=job: greedy.get(job).json()["state"] == "running", 20)
            greedy.delete(job)
        wait_for(lambda: modest.get(last).json()["state"] == "running", 20)
        assert greedy.get("/metrics").status_code == 401


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--host 0.0.0.0", 1, "--tokens"),
        ("--host 0.0.0.0 --allow-http", 1, "--tokens"),
        ("--host 0.0.0.0 --tokens tokens", 1, "--allow-http"),
        ("--host :: --tokens tokens", 1, "--allow-http"),
        ("--host localhost.example --tokens tokens", 1, "--allow-http"),
        # These two pass the check of the address, and fail at a later one.
        ("--host 0.0.0.0 --tokens tokens --allow-http --memory 1MB", 1, "at least --memory"),
        ("--host 0.0.0.0 --tokens tokens --certificate empty", 1, "PEM"),
        ("--tokens empty", 1, "holds no token"),
        ("--memory 1MB", 1, "at least --memory"),
        ("--memory plenty", 2, "8GB"),
        ("--keep-keys 0", 2, "30d"),
        ("--certificate empty", 1, "PEM"),
        ("--state empty", 1, "another folder"),
    ],
)
def test_a_service_that_cannot_start_says_why(circuit_file, tmp_path, monkeypatch, capsys, options, status, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ringloom.service.process._bind", lambda host, port: io.BytesIO())
    Path("empty").touch()
    Path("tokens").write_text(TOKENS[0])
    with pytest.raises(SystemExit) as stop:
        cli.execute(["serve", str(circuit_file), "--state", "state", "--port", "0", *options.split()])
    assert stop.value.code == status and message in capsys.readouterr().err
