"""Runs PyTorch models on CKKS-encrypted data.

Names load on first use, so that a command which only encrypts never imports the compiler.
"""

from ringloom.exports import declared_in_stub, on_first_use

__version__ = "0.1.0"

__all__, __getattr__ = on_first_use(__name__, declared_in_stub(__name__))


def __dir__() -> list[str]:
    return __all__
