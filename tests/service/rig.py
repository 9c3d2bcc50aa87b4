"""A small circuit with a public input, and the ways in which the tests look at a service."""

import json
import re
import socket
from contextlib import contextmanager

import httpx
import numpy as np

import ringloom as rl
from ringloom.client.connection import messages
from ringloom.client.tensors import as_inputs
from tests.storage.specimens import SHIFT, X, function

ROWS = np.random.default_rng(0).uniform(-1, 1, (5, 3))
TOKENS = ("a" * 20, "b" * 20)
MONITOR = "m" * 20


def connect(service, secret, token=None, public=(1,), **options):
    """The default for `public` suits the sample circuit."""
    return rl.connect(service.url, secret, token, public=public, allow_insecure=True, **options)


def assert_right(results, rows=ROWS):
    expected = function(X.new_tensor(rows), SHIFT)
    assert list(results) == list(expected)
    for name, y in results.items():
        assert type(y) is np.ndarray
        np.testing.assert_allclose(y, expected[name], atol=2e-2)


def http(service, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=service.url, headers=headers, trust_env=False, timeout=60)


def keys_path(client):
    return f"/v1/keys/{client.secret.key_id.hex()}"


def request_of(client, rows=ROWS):
    return b"".join(
        messages.call_contents(messages.encrypt_call(client, as_inputs(client.interface, (rows, SHIFT)))).pieces()
    )


def metric(service, name, token=None):
    with http(service, token) as web:
        found = re.search(rf"^{re.escape(name)} (\S+)$", web.get("/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


def files(state):
    return {path for path in state.rglob("*") if path.is_file() and path.suffix != ".lock"}


@contextmanager
def begun(service, method, path, length, body=b"", token=None):
    """A socket on which a request has been sent as it is written, with as much of its body as is given."""
    lines = [f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", f"Content-Length: {length}"]
    lines += [f"Authorization: Bearer {token}"] if token else []
    with socket.create_connection(("127.0.0.1", service.port), timeout=30) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        yield connection


def answer_on(connection):
    with connection.makefile("rb") as file:
        head = b"".join(iter(file.readline, b"\r\n")).decode()
        return int(head.split()[1]), json.loads(file.read(int(re.search(r"content-length: (\d+)", head)[1])))
