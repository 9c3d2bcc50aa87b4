"""`connect`: a served circuit, called as a function."""

import math
import os
import re
import threading
from collections.abc import Callable, Collection
from typing import Any, Self

from ringloom.ckks import Ciphertext, KeyRequest
from ringloom.client import row_flags, validity
from ringloom.client.admission import admit
from ringloom.client.client import Client
from ringloom.client.connection import messages
from ringloom.client.connection.consent import Consent
from ringloom.client.connection.transport import Answer, Transport
from ringloom.client.encrypted import EncryptedTensor
from ringloom.client.interface import Interface
from ringloom.client.saved.interface import INTERFACE
from ringloom.client.saved.warnings import with_warnings
from ringloom.storage import check_path, contents_of, load_as, open_stream, read_as
from ringloom.support.errors import FormatError, InputError, ServiceError
from ringloom.support.progress import announce, progress

# An interface holds ranges and layouts, which can be as large as an input. One that is pinned may be larger still.
_INTERFACE_BYTES = 64 << 20
# Seconds for which the service holds a request while the job runs. A progress bar moves that often.
_WAIT = {"wait": 1}
# How often a job is sent, when the service keeps losing it or the keys.
_SUBMISSIONS = 4
_JOB_ID = re.compile("[0-9a-f]{32}")


class Connection:
    """A served circuit. Call it with all its inputs, from any thread; `interface` describes them."""

    def __init__(self, transport: Transport, client: Client, keys: KeyRequest) -> None:
        """`keys` are those that the service takes: all that the client's interface lists, or some of them."""
        self._transport, self.client, self.interface = transport, client, client.interface
        self._keys = f"v1/keys/{client.secret.key_id.hex()}"
        self._request = keys
        self._uploading, self._has_keys = threading.Lock(), False

    def __call__(self, *inputs: object, invalid: validity.Invalid = "raise") -> Any:
        """The results as NumPy arrays, in the structure that the function returns.

        The inputs are those of `Client.encrypt`, with the public ones among them, which travel in the clear.
        `invalid` is that of both `Client.encrypt` and `Client.decrypt`, and the service sees nothing of it.
        Nothing is sent after decryption begins, whatever its outcome.
        """
        return self.client.decrypt(self.compute(*inputs, invalid=invalid), invalid, numpy=True)

    def compute(self, *inputs: object, invalid: validity.Invalid = "raise") -> Any:
        """Encrypts the inputs and has the service run the circuit. Returns the results, still encrypted.

        `invalid` is that of `Client.encrypt`.
        """
        admitted, refused = admit(self.interface, inputs, invalid)
        flags: tuple[Ciphertext, ...] = ()
        if refused is not None and refused.any():
            flags = row_flags.encrypt(self.interface, self.client.secret, refused)
        parts = messages.split_call(self.interface, messages.encrypt_call(self.client, admitted))
        if not self._has_keys:
            self._provide_keys()
        with progress("Running", len(parts)) as advance:
            answers = [(self._run(call, rows, advance), rows) for call, rows in parts]
        return messages.join_results(self.interface, answers, flags)

    def delete_keys(self) -> None:
        """Removes the evaluation keys from the service. A later call uploads new ones."""
        answer = self._transport.ask("DELETE", self._keys)
        if answer.status != 204 and answer.code != "no_keys":
            raise self._transport.refusal(answer)
        self._has_keys = False

    def close(self) -> None:
        """Ends the connection. The service keeps the keys for the next one."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Connection({self._transport.url}, {self.interface!r})"

    def _provide_keys(self) -> None:
        """Uploads evaluation keys unless the service has them. They are not kept here, as they can take gigabytes."""
        with self._uploading:
            answer = self._transport.ask("GET", self._keys)
            if answer.code == "no_keys":
                keys = self.client.secret.keys_for(self._request)
                answer = self._transport.ask("PUT", self._keys, contents_of(keys))
            if answer.status not in (200, 201):
                raise self._transport.refusal(answer)
            self._has_keys = True

    def _run(self, call: messages.Call, rows: int | None, advance: Callable[[float], None]) -> list[EncryptedTensor]:
        contents, shown = messages.call_contents(call), 0.0
        most_bytes = messages.most_result_bytes(self.interface, rows)

        def show(share: float) -> None:
            nonlocal shown
            advance(share - shown)
            shown = share

        for left in reversed(range(_SUBMISSIONS)):
            answer = self._transport.ask("POST", f"{self._keys}/jobs", contents, most_bytes, _WAIT)
            if answer.status == 202:
                answer = self._await_result(answer, most_bytes, show)
            if not left or answer.code not in ("no_keys", "lost"):
                break
            if answer.code == "no_keys":
                self._provide_keys()
        if answer.status != 200:
            raise self._transport.refusal(answer)
        show(1)
        try:
            return messages.read_results(answer.body, self.interface)
        except FormatError as error:
            raise ServiceError(str(error)) from None

    def _await_result(self, answer: Answer, most_bytes: int, show: Callable[[float], None]) -> Answer:
        """Polls a job until it ends. It then deletes the job, which also cancels it after an interrupt."""
        if not _JOB_ID.fullmatch(str(name := answer.fields.get("id"))):
            raise self._transport.refusal(answer)
        job = f"v1/jobs/{name}"
        try:
            while answer.status == 202:
                share = answer.fields.get("progress")
                announce("Waiting in the queue" if answer.fields.get("state") == "queued" else "Running")
                show(share if isinstance(share, float) and 0 <= share <= 1 else 0)
                answer = self._transport.ask("GET", f"{job}/result", None, most_bytes, _WAIT)
        finally:
            self._transport.tell("DELETE", job)
        return answer


def connect(
    url: str,
    secret: str | os.PathLike[str],
    token: str | None = None,
    *,
    public: Collection[int | str] = (),
    ca_file: str | os.PathLike[str] | None = None,
    allow_http: bool = False,
    allow_insecure: bool = False,
    patience: float = 30,
) -> Connection:
    """The circuit that `ringloom serve` offers at `url`, as a function from clear inputs to NumPy arrays.

    `secret` is the file of the secret key. It is made on first use and holds the interface too, so a service whose
    interface has changed since raises `ServiceError`. `public` lists the inputs, by name or position, that may be sent
    in the clear. Any other public input raises `SecurityError`. So does plain HTTP beyond loopback without
    `allow_http`, and so do toy parameters without `allow_insecure`.
    `ca_file` has the certificates to trust in place of the usual ones. A request that fails is tried again for
    `patience` seconds, and for 20 times as long while the service's queue is full.
    """
    check_path(secret)
    if not isinstance(patience, int | float) or not 0 <= patience < math.inf:
        raise InputError(f"patience is a number of seconds, not {patience!r}.")
    consent = Consent(public, allow_insecure)
    transport = Transport(url, token, ca_file, patience, allow_http)
    try:
        client = load_as(secret, Client) if os.path.exists(secret) else None
        served = _fetch_interface(transport, client)
        if client is None:
            consent.check(served, transport.url)
            client = _new_client(served, secret, allow_insecure)
        _check_unchanged(client.interface, served, transport.url, secret)
        consent.check(client.interface, transport.url)
        return Connection(transport, with_warnings(client), served.keys)
    except BaseException:
        transport.close()
        raise


def _fetch_interface(transport: Transport, client: Client | None) -> Interface:
    pinned_bytes = 0 if client is None else contents_of(client.interface).size
    answer = transport.ask("GET", "v1/interface", most_bytes=max(_INTERFACE_BYTES, pinned_bytes))
    if answer.status != 200:
        raise transport.refusal(answer)
    try:
        with open_stream(answer.body, f"The interface from {transport.url}") as reader:
            return read_as(reader, INTERFACE)
    except FormatError as error:
        raise ServiceError(str(error)) from None


def _new_client(interface: Interface, secret: str | os.PathLike[str], allow_insecure: bool) -> Client:
    try:
        interface.new_client(allow_insecure).save(secret)
    except InputError:
        # Another process may have been first, and then its key serves both.
        if not os.path.exists(secret):
            raise
    return load_as(secret, Client)


def _check_unchanged(pinned: Interface, served: Interface, url: str, secret: str | os.PathLike[str]) -> None:
    if (pinned.identity, pinned.config) != (served.identity, served.config) or not pinned.keys.covers(served.keys):
        raise ServiceError(
            f"The interface at {url} has changed: it is not the one that {os.fspath(secret)} was made for, so nothing "
            "was sent. If the service's operator confirms the change, connect with a new file for the secret key."
        )
