"""Runs PyTorch models on CKKS-encrypted data.

Names load on first use, so that a command which only encrypts never imports the compiler.
"""

import os as _os

if _os.name == "nt":
    raise ImportError("ringloom runs on Linux, and not on Windows itself. Install it under WSL 2.")

from lazy_loader import attach_stub as _attach_stub

from ringloom.support.forking import end_idle_threads as _end_idle_threads
from ringloom.support.installation import with_advice as _with_advice

__version__ = "0.1.0"

_load, __dir__, __all__ = _attach_stub(__name__, __file__)
__getattr__ = _with_advice(__name__, _load)
_os.register_at_fork(before=_end_idle_threads)
