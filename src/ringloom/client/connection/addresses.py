"""The address of a service, and whether traffic to it stays on this machine."""

import ipaddress
import socket
from contextlib import suppress

import httpx

from ringloom.support.errors import InputError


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
