"""Runs PyTorch models on CKKS-encrypted data.

Names load on first use, so that a command which only encrypts never imports the compiler.
"""

from importlib import import_module

__version__ = "0.1.0"

_EXPORTS = {
    "ringloom.circuit": "Circuit Client EncryptedTensor Encryptor Interface Report Server build from_bytes load repeat",
    "ringloom.ckks": "Ciphertext CkksConfig CkksEngine EvaluationKeys Plaintext PublicKey SecretKey",
    "ringloom.errors": (
        "CaptureError DecryptionError FormatError InputError KeyMismatchError MissingKeyError PlanningError "
        "RingloomError SecurityError StateError"
    ),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringloom' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
