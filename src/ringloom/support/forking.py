"""Lets a forked child use PyTorch's threads.

GNU OpenMP, which PyTorch uses on Linux, waits in a child for the threads that only its parent has. So they are ended
before each fork, and both processes start new ones when they next need them.
"""

import ctypes
import sys
from contextlib import suppress

_OMP_PAUSE_SOFT = 1


def end_idle_threads() -> None:
    """Ends the OpenMP threads that serve the calling thread, if PyTorch is loaded and has any."""
    if "torch" in sys.modules:
        with suppress(ImportError, AttributeError, OSError):
            from ringloom.support.torch_private import EXTENSION_FILE

            ctypes.CDLL(EXTENSION_FILE).omp_pause_resource_all(_OMP_PAUSE_SOFT)
