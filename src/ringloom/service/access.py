"""Who a request comes from. Keys and jobs are filed under their owner, so no name reaches those of another."""

import hashlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ringloom.client.connection.transport import TOKEN, names_loopback
from ringloom.service.refusals import Refusal, log
from ringloom.support.errors import InputError

# With fewer letters, a token may be guessed.
_SOUND_LENGTH = 16


def _owner_of(token: str) -> str:
    """A token's digest, so that the state folder holds no token and the time of a look-up says nothing about one."""
    return hashlib.sha256(token.encode()).hexdigest()[:32]


class Access:
    """With a file of tokens, each is an owner. Without one, everyone on this machine is the same owner."""

    def __init__(self, tokens: Path | None, metrics_tokens: Path | None) -> None:
        self._owners = None if tokens is None else frozenset(map(_owner_of, _read_tokens(tokens)))
        self._monitors = frozenset(map(_owner_of, _read_tokens(metrics_tokens) if metrics_tokens else ()))
        self.has_several_owners = len(self._owners or ()) > 1

    def owner(self, token: str | None, host: str) -> str:
        """The owner of a request, from its bearer token and its Host header. Raises `Refusal` if it has none."""
        if self._owners is None:
            # A web page can point its own name at loopback, and a proxy opens loopback to everyone.
            with suppress(ValueError):
                if names_loopback(urlsplit(f"//{host}").hostname or ""):
                    return "local"
            raise Refusal(403, "not_local", "Under another name than that of loopback, the service needs --tokens.")
        if token is None or (owner := _owner_of(token)) not in self._owners:
            detail = "The token is missing or unknown. Give token= (--token-file) one from the service's operator."
            raise Refusal(401, "no_access", detail, {"WWW-Authenticate": "Bearer"})
        return owner

    def check_monitor(self, token: str | None, host: str) -> None:
        """Metrics show what all clients do, so a client's token does not read them. Raises `Refusal`."""
        if self._owners is None and not self._monitors:
            self.owner(token, host)
        elif token is None or _owner_of(token) not in self._monitors:
            detail = "/metrics takes a token from the file that the service was given as --metrics-tokens."
            raise Refusal(401, "no_access", detail, {"WWW-Authenticate": "Bearer"})


def _read_tokens(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    except OSError as error:
        raise InputError(f"Cannot read the tokens in {path}: {error.strerror}. Check the path.") from None
    tokens = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    for number, token in tokens.items():
        if not TOKEN.fullmatch(token):
            raise InputError(f"{path}, line {number}: a token is one word of ASCII. Put each on a line of its own.")
        if len(token) < _SOUND_LENGTH:
            log.warning("%s, line %d: this token is short enough to guess. Use `openssl rand -hex 24`.", path, number)
    if not tokens:
        raise InputError(f"{path} holds no token. Add one with: openssl rand -hex 24 >> {path}")
    return list(tokens.values())
