"""Runs PyTorch models on CKKS-encrypted data.

Names load on first use, so that a command which only encrypts never imports the compiler.
"""

from ringloom.exports import on_first_use

__version__ = "0.1.0"

_EXPORTS = {
    "ringloom.circuit": "Circuit Client EncryptedTensor Encryptor Interface Report Server build from_bytes load repeat",
    "ringloom.ckks": "Ciphertext CkksConfig CkksEngine EvaluationKeys Plaintext PublicKey SecretKey",
    "ringloom.errors": (
        "CaptureError DecryptionError FormatError InputError KeyMismatchError MissingKeyError PlanningError "
        "RingloomError SecurityError StateError"
    ),
}
__all__, __getattr__ = on_first_use(__name__, _EXPORTS)


def __dir__() -> list[str]:
    return __all__
