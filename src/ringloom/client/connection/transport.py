"""The address of a service, and requests to it, with bounded retries and bounded answers."""

import io
import ipaddress
import json
import os
import random
import re
import socket
import ssl
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from ringloom import __version__
from ringloom.client.connection.messages import MEDIA_TYPE
from ringloom.storage import Contents
from ringloom.support.errors import InputError, SecurityError, ServiceError
from ringloom.support.progress import progress

TOKEN = re.compile(r"[!-~]+")
"""What a header can carry: ASCII without spaces."""

# The most for an error or a status, and the leeway of any other answer.
_TEXT_BYTES = 1 << 16
_MESSAGE_LETTERS = 600
_PIECE_BYTES = 1 << 20
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 4.0
_LONGEST_RETRY_AFTER = 60.0
# A service that was never reached is more likely misspelt than restarting.
_FIRST_CONTACT_SECONDS = 3.0
# A full queue shows that the service is alive, so it gets this many times the patience.
_BUSY_FACTOR = 20
# The statuses of failures that may pass, so that the request is sent again.
_PASSING = (408, 502, 503, 504)
# The service checks a whole upload before it answers, which takes a while for gigabytes.
_TIMEOUT = httpx.Timeout(120, connect=10)


def parse_url(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, TypeError):
        address = httpx.URL(url)
        if address.userinfo or address.query:
            raise InputError("The address of a service has no user, password or query. Give a token by itself.")
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 1 << 16:
            return address
    raise InputError(f"{url!r} is no address of a service. Give one such as http://127.0.0.1:8000.")


def names_loopback(host: str) -> bool:
    """Whether it is `localhost` or a loopback address in its usual form. Any other name can be pointed elsewhere."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


def is_loopback(host: str) -> bool:
    """Whether it names loopback and leads there. A machine that lacks `localhost` in its hosts file asks the DNS."""
    if host.lower() != "localhost":
        return names_loopback(host)
    try:
        return all(names_loopback(str(address[0])) for *_, address in socket.getaddrinfo(host, None))
    except OSError:
        return False


@dataclass(frozen=True)
class Answer:
    status: int
    body: io.BytesIO
    retry_after: str = ""

    @property
    def fields(self) -> dict[str, Any]:
        """Empty unless the body is a JSON object."""
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(self.body.getvalue()), dict):
                return value
        return {}

    @property
    def code(self) -> object:
        return self.fields.get("code")


class Transport:
    """HTTP requests to one service. It follows no redirect. Many threads may use it at once."""

    def __init__(
        self, url: str, token: str | None, ca_file: str | os.PathLike[str] | None, patience: float, allow_http: bool
    ) -> None:
        address = parse_url(url)
        self.url, self._patience, self._was_reached = str(address).rstrip("/"), patience, False
        headers = {"User-Agent": f"ringloom/{__version__}", "Accept-Encoding": "identity"}
        is_local, is_plain = is_loopback(address.host), address.scheme == "http"
        if is_plain and not is_local and not allow_http:
            raise SecurityError(
                f"{self.url} is plain HTTP and not on loopback, so the network could read the token and the public "
                "inputs, and answer in the service's place. Nothing was sent. Use an https:// address, or pass "
                "allow_http=True (--allow-http) on a network that you trust."
            )
        if token is not None:
            if not isinstance(token, str) or not TOKEN.fullmatch(token.strip()):
                raise InputError("A token is one word of ASCII letters, digits and punctuation. Check what was given.")
            headers["Authorization"] = f"Bearer {token.strip()}"
        # Loading the authorities takes longer than a call, and plain HTTP on loopback never meets a certificate.
        verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain and is_local else _authorities(ca_file)
        # A transport of our own keeps the environment's proxy away from loopback.
        direct = httpx.HTTPTransport(verify=verify) if is_local else None
        self._http = httpx.Client(base_url=address, headers=headers, timeout=_TIMEOUT, verify=verify, transport=direct)

    def close(self) -> None:
        self._http.close()

    def ask(
        self,
        method: str,
        path: str,
        contents: Contents | None = None,
        most_bytes: int = 0,
        query: Mapping[str, float] | None = None,
    ) -> Answer:
        """Sends a request, again after each passing failure, and returns the first answer that a retry would not
        change.
        """
        if self._http.is_closed:
            raise ServiceError(f"The connection to {self.url} is closed. Connect again.")
        pause, first_failure, busy_seconds = _FIRST_PAUSE, None, 0.0
        while True:
            try:
                answer = self._ask_once(method, path, contents, most_bytes, query)
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise ServiceError(
                        f"The certificate of {self.url} is not trusted: {error}. "
                        "For one from a private authority, give ca_file (--ca-file)."
                    ) from None
                cause = _printable(str(error)) or type(error).__name__
                failure = ServiceError(f"Cannot reach {self.url}: {cause}. Check the address, and that it is served.")
            else:
                self._was_reached = True
                if answer.status == 429 and busy_seconds < _BUSY_FACTOR * self._patience:
                    asked = float(answer.retry_after) if re.fullmatch("[0-9]+", answer.retry_after) else 1
                    seconds = min(max(asked, _FIRST_PAUSE), _LONGEST_RETRY_AFTER) * random.uniform(1, 1.5)
                    time.sleep(seconds)
                    first_failure, busy_seconds = None, busy_seconds + seconds
                    continue
                if answer.status not in _PASSING:
                    return answer
                failure = self.refusal(answer)
            first_failure = first_failure or time.monotonic()
            allowed = self._patience if self._was_reached else min(self._patience, _FIRST_CONTACT_SECONDS)
            if (left := first_failure + allowed - time.monotonic()) <= 0:
                raise failure
            time.sleep(min(pause * random.uniform(1, 1.5), left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def tell(self, method: str, path: str) -> None:
        """One short try, for a request whose loss costs nothing."""
        with suppress(httpx.HTTPError, ServiceError), self._http.stream(method, path, timeout=2) as response:
            self._read(response, 0)

    def refusal(self, answer: Answer) -> ServiceError:
        detail = answer.fields.get("detail")
        if 300 <= answer.status < 400:
            detail = "This is a redirect, and none is followed. Give the service's own address."
        elif not isinstance(detail, str) or answer.code is None:
            advice = "Raise the proxy's limit on uploads" if answer.status == 413 else "Check the address and any proxy"
            detail = f"This answer does not come from `ringloom serve`. {advice}."
        return ServiceError(f"{self.url} answered {answer.status}: {_printable(detail)}", answer.status)

    def _ask_once(
        self, method: str, path: str, contents: Contents | None, most_bytes: int, query: Mapping[str, float] | None
    ) -> Answer:
        headers = {"Content-Length": str(contents.size), "Content-Type": MEDIA_TYPE} if contents else {}
        pieces = _gathered(contents.pieces("Sending")) if contents else None
        try:
            with self._http.stream(method, path, content=pieces, headers=headers, params=query) as response:
                body = self._read(response, most_bytes if response.status_code == 200 else 0)
                return Answer(response.status_code, body, response.headers.get("Retry-After", ""))
        finally:
            if pieces is not None:
                pieces.close()

    def _read(self, response: httpx.Response, most_bytes: int) -> io.BytesIO:
        """Stops as soon as the declared length, or what has arrived, is too much. It inflates nothing."""
        most, status = most_bytes + _TEXT_BYTES, response.status_code
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise ServiceError(
                f"{self.url} sends a compressed answer, which was not asked for. Turn compression off in its proxy.",
                status,
            )

        def check(size: int) -> None:
            if size > most:
                raise ServiceError(
                    f"{self.url} sends more than the {most:,} bytes that this answer can have. "
                    "Check the address, and tell the service's operator.",
                    status,
                )

        declared = response.headers.get("Content-Length", "")
        body, length = io.BytesIO(), int(declared) if re.fullmatch("[0-9]{1,20}", declared) else None
        check(length or 0)
        with progress("Receiving", length) as advance:
            for piece in response.iter_bytes():
                check(body.tell() + len(piece))
                advance(body.write(piece))
        return body


def _authorities(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context() if ca_file is None else ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"Cannot read certificates from {ca_file}: {error.strerror}. Give a PEM file.") from None


def _gathered(pieces: Iterator[bytes]) -> Generator[bytes, None, None]:
    """Fewer and larger pieces, as each costs a system call on both sides."""
    gathered, size = [], 0
    for piece in pieces:
        gathered.append(piece)
        if (size := size + len(piece)) >= _PIECE_BYTES:
            yield b"".join(gathered)
            gathered, size = [], 0
    yield b"".join(gathered)


def _printable(text: str) -> str:
    """A service's message, shortened and without control characters, as it will reach a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:_MESSAGE_LETTERS])
