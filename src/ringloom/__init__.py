"""Runs PyTorch models on CKKS-encrypted data.

Names load on first use, so that a command which only encrypts never imports the compiler.
"""

import os as _os

if _os.name == "nt":
    raise ImportError("ringloom runs on Linux, and not on Windows itself. Install it under WSL 2.")

from ringloom.exports import declared_in_stub, on_first_use
from ringloom.forking import end_idle_threads as _end_idle_threads

__version__ = "0.1.0"

__all__, __getattr__ = on_first_use(__name__, declared_in_stub(__name__))
_os.register_at_fork(before=_end_idle_threads)


def __dir__() -> list[str]:
    return __all__
