"""`connect` and `ringloom query` against real services."""

import datetime
import ipaddress
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from sklearn.linear_model import LogisticRegression

import ringloom as rl
from benchmarks.service_process import wait_for
from ringloom import cli
from ringloom.client.connection import connection, messages
from ringloom.client.connection.transport import Transport
from ringloom.support import progress
from tests.service.launching import serving
from tests.service.rig import MONITOR, ROWS, TOKENS, assert_right, connect, files, http, keys_path, metric
from tests.storage.specimens import SHIFT, X, copy_samples
from tests.tables.frames import cars, prepared, words

MINE = TOKENS[0]
UPLOADS = 'ringloom_requests_total{method="PUT",route="/v1/keys/{key_id}",status="201"}'
REFUSALS = 'ringloom_requests_total{method="POST",route="/v1/keys/{key_id}/jobs",status="429"}'


@pytest.fixture
def secret(tmp_path):
    return tmp_path / "me.secret"


def command(*words, status=0):
    with pytest.raises(SystemExit) as stop:
        cli.execute(list(map(str, words)))
    assert stop.value.code == status


def test_keys_go_up_once_and_again_when_the_service_has_lost_them(service, secret, home):
    before = metric(service, UPLOADS, MONITOR)
    for _ in range(2):
        with connect(service, secret, MINE) as model:
            assert_right(model(ROWS, SHIFT))
    assert metric(service, UPLOADS, MONITOR) == before + 1 and secret.stat().st_mode & 0o777 == 0o600
    with connect(service, secret, MINE) as model, http(service, MINE) as web:
        assert_right(model(ROWS, SHIFT))
        web.delete(keys_path(model.client))
        assert_right(model(ROWS, SHIFT))
        stored = next(path for path in files(home / "state") if model.client.secret.key_id.hex() in path.name)
        stored.write_bytes(stored.read_bytes()[:-100])
        assert_right(model(ROWS, SHIFT))
        assert metric(service, UPLOADS, MONITOR) == before + 3
        model.delete_keys()
        assert not stored.exists() and metric(service, "ringloom_clients_in_memory", MONITOR) == 0


def test_many_rows_go_in_several_jobs(service, secret):
    with connect(service, secret, MINE) as model:
        rows = np.random.default_rng(1).uniform(-1, 1, (2 * messages.runs_per_job(model.interface) + 3, 3))
        assert_right(model(rows, SHIFT), rows)
        for inputs, message in [((ROWS,), "takes 2 inputs"), ((ROWS, 9 * SHIFT), "outside the accepted range")]:
            with pytest.raises(rl.InputError, match=message):
                model(*inputs)


def test_a_call_waits_out_a_full_queue_and_a_long_job(service, secret, gate, home):
    with connect(service, secret, MINE) as model, ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(model, ROWS, SHIFT) for _ in range(3)]
        wait_for(lambda: metric(service, REFUSALS, MONITOR) and len(list(home.glob("state/v1/jobs/*"))) == 2)
        with connect(service, secret, MINE, patience=0) as hasty, pytest.raises(rl.ServiceError, match="queue is full"):
            hasty(ROWS, SHIFT)
        gate.unlink()
        for answer in answers:
            assert_right(answer.result())
    assert not list(home.glob("state/v1/jobs/*"))


def test_progress_reaches_the_client_and_an_interrupt_cancels_the_job(service, secret, gate):
    def hear(description, share):
        if (description, share) == ("Running", 0.5):
            raise KeyboardInterrupt

    with connect(service, secret, MINE) as model, pytest.raises(KeyboardInterrupt), progress.listening(hear):
        model(ROWS, SHIFT)
    wait_for(lambda: metric(service, "ringloom_jobs_running", MONITOR) == 0, 10)


def test_a_server_counts_its_steps_for_a_listener(circuit_file):
    circuit, shares = rl.load(circuit_file), []
    client = circuit.new_client()
    server, x = circuit.server(client.evaluation_keys), client.encrypt(ROWS)
    with progress.listening(lambda _, share: shares.append(share)):
        server(x, SHIFT)
    assert shares == sorted(shares) and len(set(shares)) > 10 and shares[-1] == 1


def test_a_failed_decryption_changes_nothing_that_is_sent(service, secret, monkeypatch):
    sent, ask = [], Transport._ask_once
    monkeypatch.setattr(Transport, "_ask_once", lambda *call: sent.append(call[1:3]) or ask(*call))
    monkeypatch.setattr(Transport, "tell", lambda *call: sent.append(call[1:3]))
    monkeypatch.setattr(connection, "_WAIT", {"wait": 30})
    with connect(service, secret, MINE) as model:
        model(ROWS, SHIFT)
        sent.clear()
        model(ROWS, SHIFT)
        # Under another secret, a sound result decrypts to noise.
        right = model.client.secret
        model.client.secret = rl.SecretKey(right.config, right.key_id, np.roll(right.coefficients, 1))
        with pytest.raises(rl.DecryptionError):
            model(ROWS, SHIFT)
    assert sent == [("POST", keys_path(model.client)[1:] + "/jobs")] * 2


def test_toy_parameters_and_a_changed_interface_are_refused(service, secret, circuit_file):
    with pytest.raises(rl.SecurityError, match="security=None"):
        rl.connect(service.url, secret, MINE)
    assert not secret.exists()
    rl.from_bytes((circuit_file.parents[1] / "samples_2_bootstrapping" / "client").read_bytes()).save(secret)
    pinned = secret.read_bytes()
    with pytest.raises(rl.ServiceError, match="has changed"):
        connect(service, secret, MINE)
    assert secret.read_bytes() == pinned


def test_wrong_addresses_and_tokens_are_named(service, secret):
    for url, token, error, message in [
        (service.url, None, rl.ServiceError, "401: The token is missing"),
        (service.url, "two words", rl.InputError, "one word"),
        (service.url + "/elsewhere", MINE, rl.ServiceError, "404"),
        (service.url.removeprefix("http://"), MINE, rl.InputError, "no address"),
    ]:
        with pytest.raises(error, match=message):
            rl.connect(url, secret, token)


def test_tables_and_word_labels_go_through_the_command(tmp_path, secret):
    train, held_out, miles = cars()
    pipeline, rows = prepared(LogisticRegression()).fit(train, words(miles)), held_out.head(40)
    circuit = rl.build(pipeline, train.head(16), calibration=train, security=None)
    circuit.save(tmp_path / "circuit")
    odds = np.sort(pipeline.predict_proba(rows))
    rows = rows[odds[:, -1] > 1.5 * odds[:, -2]]
    rows[rows.columns[::-1]].to_csv(tmp_path / "rows.csv", index=False)
    with serving(tmp_path / "circuit", tmp_path / "state") as service:
        with connect(service, secret, public=()) as model:
            assert list(model(rows)) == list(pipeline.predict(rows))
        query = "query", service.url, "--secret", secret, "--allow-insecure"
        command(*query, tmp_path / "rows.csv", "-o", tmp_path / "y.csv")
        command(*query, tmp_path / "rows.csv", "-o", secret, status=1)
        command(*query, "--delete-keys")
        assert not files(tmp_path / "state")
        with http(service) as web:
            assert web.get("/v1/interface", headers={"Host": "proxy.example"}).status_code == 403
    assert list(pd.read_csv(tmp_path / "y.csv", header=None)[0])[-len(rows) :] == list(pipeline.predict(rows))


def certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    path.write_bytes(builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.with_suffix(".key").write_bytes(private)
    return "--certificate", path, "--private-key", path.with_suffix(".key")


def test_named_inputs_with_public_rows_go_over_tls(tmp_path, secret):
    def function(a, b, c):
        return a * b - c

    rows = {name: torch.rand(70, 3, generator=torch.Generator().manual_seed(at)) for at, name in enumerate("cba")}
    one = {name: x[:1] for name, x in reversed(rows.items())}
    rl.build(function, kwargs=one, ranges=(0, 1), public=["b"], security=None).save(tmp_path / "circuit")
    with serving(tmp_path / "circuit", tmp_path / "state", *certificate(tmp_path / "tls.pem")) as service:
        with pytest.raises(rl.ServiceError, match="not trusted"):
            connect(service, secret)
        with connect(service, secret, public=["b"], ca_file=tmp_path / "tls.pem") as model:
            np.testing.assert_allclose(model(rows), function(**rows), atol=5e-3)


def test_a_large_result_is_fetched_from_disk(tmp_path, secret):
    config = rl.CkksConfig(log_n=12, max_depth=2, scale_bits=30, security=None)
    rl.build(torch.square, torch.zeros(1, 2048), ranges=(-1, 1), config=config, security=None).save(
        tmp_path / "circuit"
    )
    x = np.random.default_rng(0).uniform(-1, 1, (40, 2048))
    with serving(tmp_path / "circuit", tmp_path / "state") as service, connect(service, secret, public=()) as model:
        np.testing.assert_allclose(model(x), x * x, atol=2e-3)
        assert "/result 200" in service.log.read_text() and len(files(tmp_path / "state")) == 1


WITHOUT_TORCH = """
import sys

class Absent:
    def find_spec(self, name, path, target=None):
        if name in ("torch", "xdsl", "scipy", "immutabledict", "fastapi"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
import ringloom as rl
from ringloom import cli

for line in sys.argv[1:]:
    try:
        cli.execute(line.split())
    except SystemExit as stop:
        print("status", stop.code)
try:
    rl.build
except rl.RingloomError as error:
    print(error)
"""


def test_the_commands_of_the_client_need_no_pytorch(service, circuit_file, tmp_path):
    samples = copy_samples(tmp_path / "samples", circuit_file.parent)
    np.save(tmp_path / "x.npy", X.numpy())
    np.save(tmp_path / "shift.npy", SHIFT.numpy())
    (tmp_path / "token").write_text(MINE + "\n")
    working = [
        f"keygen {samples}/interface -o me --evaluation-keys keys --public-key public --allow-insecure",
        "encrypt public x.npy -o x.enc --allow-insecure",
        f"decrypt {samples}/client {samples}/encrypted-tensors -o decrypted.safetensors",
        f"query {service.url} --secret me --token-file token --allow-insecure --delete-keys",
        f"query {service.url} x.npy shift.npy --public 1 --secret me --token-file token --allow-insecure"
        " -o y.safetensors",
        *(f"inspect {name}" for name in ("me", "keys", "x.enc")),
        "info",
    ]
    lacking = [
        f"inspect {circuit_file}",
        "run a b c -o d",
        "serve a --state b",
        "build a --range 0,1 -o b --interface c",
        "opt a",
    ]
    command = [sys.executable, "-c", WITHOUT_TORCH, *working, *lacking]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    statuses = [line[7:] for line in done.stdout.splitlines() if line.startswith("status")]
    assert statuses == ["0"] * len(working) + ["1"] * len(lacking), done.stderr
    assert done.stderr.count("warning: INSECURE") == 4
    assert (done.stderr + done.stdout).count("pip install ringloom") == len(lacking) + 1
    for name in ("decrypted", "y"):
        results = safetensors.numpy.load_file(tmp_path / f"{name}.safetensors")
        assert_right({key: results[f"result.{key}"] for key in ("square", "gate")}, X.numpy())
