"""What a client refuses of an address, an interface or an answer. The service is a mock, and no socket is opened."""

import gzip
import io
import itertools
import socket
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch

import ringloom as rl
from ringloom import cli
from ringloom.ckks import KeyRequest
from ringloom.client.connection import connection, messages
from tests.service.rig import ROWS, assert_right
from tests.storage.specimens import SHIFT, X

LOCAL = "http://127.0.0.1:8000"
JOB = {"id": "0" * 32, "state": "running"}


class Mock:
    """Serves a circuit. `answers` replaces the answer to a path's last word, and `change` edits a result."""

    def __init__(self, circuit):
        self.circuit, self.interface, self.keys = circuit, circuit.interface, None
        self.requests, self.proxied, self.answers, self.change = [], [], {}, lambda result: result

    def __call__(self, request):
        self.requests.append(request)
        body, word = request.read(), request.url.path.rpartition("/")[2]
        if word in self.answers:
            return self.answers[word]()
        if word == "interface":
            return httpx.Response(200, content=self.interface.to_bytes())
        if word == "jobs":
            call = messages.read_call(io.BytesIO(body))
            result = self.change(self.circuit.server(self.keys)(*call.encrypted, *call.public))
            return httpx.Response(200, content=b"".join(messages.result_contents(result).pieces()))
        if request.method == "PUT":
            self.keys = rl.from_bytes(body)
        return httpx.Response(200) if self.keys else httpx.Response(404, json={"code": "no_keys"})


@pytest.fixture(scope="module")
def circuit(circuit_file):
    return rl.load(circuit_file)


@pytest.fixture(autouse=True)
def mock(circuit, monkeypatch):
    mock, start = Mock(circuit), httpx.HTTPTransport.__init__

    def create(transport, **options):
        start(transport, **options)
        transport.proxy = options.get("proxy")

    def handle(transport, request):
        mock.proxied.append(transport.proxy is not None)
        return mock(request)

    monkeypatch.setattr(httpx.HTTPTransport, "__init__", create)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    resolve(monkeypatch, "127.0.0.1", "::1")
    return mock


def resolve(monkeypatch, *addresses):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (each, 0)) for each in addresses])


@pytest.fixture
def secret(tmp_path):
    return tmp_path / "me.secret"


def connect(secret, url=LOCAL, public=(1,), **options):
    return rl.connect(url, secret, public=public, allow_insecure=True, patience=0, **options)


@pytest.mark.parametrize("public", [(), [0]])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_public_input_needs_consent_before_anything_is_sent(mock, secret, public, is_pinned):
    if is_pinned:
        mock.circuit.new_client().save(secret)
    with pytest.raises(rl.SecurityError, match=r"input 1 in the clear.*public=\[1\] \(--public 1\)"):
        connect(secret, public=public)
    assert [request.url.path for request in mock.requests] == ["/v1/interface"] and secret.exists() == is_pinned


def test_consent_makes_no_encrypted_input_public(mock, secret):
    with connect(secret, public=[0, np.int64(1)]) as model:
        assert_right(model(ROWS, SHIFT))
    assert len(messages.read_call(io.BytesIO(mock.requests[-1].content)).public) == 1


@pytest.mark.parametrize("public", ["x", 1, None, True, [True], [1.0], {1: False}, [1, 2], [-1], [1, "absent"]])
def test_public_lists_inputs_that_exist(secret, public):
    with pytest.raises(rl.InputError, match="public"):
        connect(secret, public=public)
    assert not secret.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--public 1", "--allow-http"),
        ("--allow-http", "input 1 ('shift') in the clear"),
        ("--allow-http --public 1", None),
        ("--allow-http --public shift", None),
    ],
)
def test_the_command_takes_both_consents(mock, tmp_path, monkeypatch, capsys, options, message):
    x, shift = mock.interface.inputs
    mock.interface = replace(mock.interface, inputs=(x, replace(shift, name="shift")))
    mock.answers["jobs"] = lambda: httpx.Response(400, json={"code": "mock", "detail": "The job arrived."})
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X.numpy())
    np.save("shift.npy", SHIFT.numpy())
    with pytest.raises(SystemExit):
        cli.execute(f"query http://scores.example x.npy shift.npy --secret me --allow-insecure {options}".split())
    assert (message or "The job arrived") in capsys.readouterr().err


@pytest.mark.parametrize(
    "host",
    [
        *("scores.example", "192.0.2.1", "[2001:db8::1]", "[::ffff:192.0.2.1]", "0.0.0.0", "[::]"),
        *("localhost.example", "a.localhost", "localhost.", "127.0.0.1.example", "127.1", "2130706433"),
    ],
)
def test_plain_http_beyond_loopback_needs_consent(mock, secret, host):
    with pytest.raises(rl.SecurityError, match="allow_http=True"):
        connect(secret, f"HTTP://{host}:8000")
    assert not mock.requests and not secret.exists()
    connect(secret, f"http://{host}:8000", allow_http=True).close()
    assert len(mock.requests) == 1


def test_localhost_has_to_lead_to_loopback(mock, secret, monkeypatch):
    resolve(monkeypatch, "127.0.0.1", "192.0.2.1")
    with pytest.raises(rl.SecurityError, match="not on loopback"):
        connect(secret, "http://localhost:8000")
    assert not mock.requests


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.10", "LocalHost", "[::1]", "[::ffff:127.0.0.1]"])
def test_loopback_needs_no_consent_and_passes_no_proxy(mock, secret, monkeypatch, host):
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.setenv(name, "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", "")
    connect(secret, f"http://{host}:8000").close()
    connect(secret, "https://scores.example").close()
    assert mock.proxied == [False, True]


@pytest.mark.parametrize("word", ["interface", "jobs"])
def test_a_redirect_is_not_followed(mock, secret, word):
    mock.answers[word] = lambda: httpx.Response(307, headers={"Location": "http://elsewhere.example/"})
    with pytest.raises(rl.ServiceError, match="redirect"), connect(secret, "https://scores.example") as model:
        model(ROWS, SHIFT)
    assert {(request.url.scheme, request.url.host) for request in mock.requests} == {("https", "scores.example")}


def test_the_pinned_interface_is_used_and_the_service_gets_only_the_keys_that_it_takes(mock, secret):
    served = mock.interface
    spare = next(shift for shift in range(1, served.config.slots) if shift not in served.keys.rotations)
    pinned = replace(served, keys=served.keys | KeyRequest.of({spare: 0}))
    pinned.new_client(allow_insecure=True).save(secret)
    with connect(secret) as model:
        assert_right(model(ROWS, SHIFT))
    assert model.interface.keys == pinned.keys and mock.keys.request == served.keys


def test_an_interface_with_the_same_digest_changes_nothing(mock, secret, monkeypatch):
    mock.circuit.new_client().save(secret)
    monkeypatch.setattr("ringloom.client.interface.digest", lambda _: mock.circuit.interface.identity)
    x, shift = mock.interface.inputs
    mock.interface = replace(mock.interface, inputs=(replace(x, unit=2 * x.unit), shift))
    with connect(secret) as model:
        assert_right(model(ROWS, SHIFT))


def test_a_secret_that_others_can_read_is_refused(mock, secret):
    connect(secret).close()
    secret.chmod(0o666)
    with pytest.raises(rl.SecurityError, match="chmod 600"):
        connect(secret)


@pytest.mark.parametrize(
    ("word", "status"),
    [("interface", 200), ("interface", 500), ("jobs", 200), ("jobs", 202), ("jobs", 422), ("result", 200)],
)
@pytest.mark.parametrize("is_declared", [False, True])
def test_an_endless_answer_is_cut_off(mock, secret, monkeypatch, word, status, is_declared):
    monkeypatch.setattr(connection, "_INTERFACE_BYTES", 1 << 16)
    pieces, headers = itertools.count(), {"Content-Length": str(1 << 40)} if is_declared else {}
    mock.answers["jobs"] = lambda: httpx.Response(202, json=JOB)
    mock.answers[word] = lambda: httpx.Response(status, headers=headers, content=(bytes(4096) for _ in pieces))
    with pytest.raises(rl.ServiceError, match="sends more than"), connect(secret) as model:
        model(X, SHIFT)
    assert next(pieces) <= (0 if is_declared else 33)


def test_a_compressed_answer_is_not_inflated(mock, secret):
    body = iter([gzip.compress(bytes(1 << 20))])
    mock.answers["jobs"] = lambda: httpx.Response(200, headers={"Content-Encoding": "gzip"}, content=body)
    with pytest.raises(rl.ServiceError, match="compressed"), connect(secret) as model:
        model(X, SHIFT)
    assert next(body, None) is not None


@pytest.mark.parametrize("shape", [(1, 32), (128, 32)])
def test_the_bound_on_a_result_is_near_its_size(shape):
    """With a guard, whose evidence the bound has to allow for."""
    samples = torch.randn(600, shape[1], generator=torch.Generator().manual_seed(0))
    config = rl.CkksConfig(log_n=10, max_depth=14, security=None)
    options = {"calibration": samples, "config": config, "security": None, "tolerance": 0.05}
    weight = samples[:16].T / shape[1] ** 0.5
    circuit = rl.build(lambda x: ((x @ weight).sigmoid(), x.sum(1)), samples[: shape[0]], **options)
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(samples[: shape[0] + 1]))
    size = messages.result_contents(result).size
    assert circuit.guard and size <= messages.most_result_bytes(circuit.interface, shape[0] + 1) <= 20 * size


@pytest.mark.parametrize("fault", ["limbs", "components", "axes"])
def test_a_ciphertext_that_no_circuit_gives_is_refused(mock, secret, fault):
    config = rl.CkksConfig(log_n=4, max_depth=4, security=None)
    mock.circuit = rl.build(torch.square, X, ranges=(-1, 1), config=config, security=None)
    mock.interface = mock.circuit.interface
    with connect(secret, public=()) as model:
        key, depth = model.client.secret, mock.interface.inputs[0].depth
        x = key.encrypt([0.5], depth=depth)
        odd = {
            "limbs": key.encrypt([0.5], depth=depth - 1),
            "components": rl.CkksEngine(config).multiply(x, x),
            "axes": key.encrypt([[0.5], [0.5]], depth=depth),
        }
        mock.change = lambda result: replace(result, chunks=((odd[fault],),))
        with pytest.raises(rl.ServiceError, match="more limbs, components or axes"):
            model.compute(X)
