"""Circuits: a function built for encrypted inputs, with its client and its server.

Names load on first use, so that a client never imports the compiler.
"""

from ringloom.exports import on_first_use

_EXPORTS = {
    "ringloom.circuit.builder": "build",
    "ringloom.circuit.circuit": "Circuit",
    "ringloom.circuit.client": "Client Encryptor",
    "ringloom.circuit.encrypted": "EncryptedTensor",
    "ringloom.circuit.interface": "Interface",
    "ringloom.circuit.report": "Report",
    "ringloom.circuit.saved": "from_bytes load",
    "ringloom.circuit.server": "Server",
    "ringloom.compile.export.loops": "repeat",
}
__all__, __getattr__ = on_first_use(__name__, _EXPORTS)
