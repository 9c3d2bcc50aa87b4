"""Circuits: a function built for encrypted inputs, with its client and its server.

Names load on first use, so that a client never imports the compiler.
"""

from importlib import import_module

_HOMES = {
    "Circuit": "ringloom.circuit.circuit",
    "Client": "ringloom.circuit.client",
    "EncryptedTensor": "ringloom.circuit.encrypted",
    "Encryptor": "ringloom.circuit.client",
    "Interface": "ringloom.circuit.interface",
    "Report": "ringloom.circuit.report",
    "Server": "ringloom.circuit.server",
    "build": "ringloom.circuit.builder",
    "from_bytes": "ringloom.circuit.saved",
    "load": "ringloom.circuit.saved",
    "repeat": "ringloom.compile.export.loops",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
