"""Lattigo 6, through the C interface of the shared library in the orion-fhe wheel. Objects are integer handles."""

import ctypes
import importlib.metadata
import time
from collections.abc import Callable

import numpy as np

from benchmarks.contenders import workloads
from benchmarks.contenders.workloads import BOOTSTRAP_LOG_N, FIRST_MODULUS_BITS, SCALE_BITS, Figures

_SPECIAL_PRIME_BITS = {14: [50] * 2, 15: [54] * 4, 16: [50] * 9}
_SETUP = (
    *("NewKeyGenerator", "GenerateSecretKey", "GeneratePublicKey", "GenerateRelinearizationKey"),
    *("GenerateEvaluationKeys", "NewEncoder", "NewEncryptor", "NewDecryptor", "NewEvaluator"),
)


class _FloatSlice(ctypes.Structure):
    _fields_ = (("start", ctypes.POINTER(ctypes.c_float)), ("count", ctypes.c_ulong))


def _slice(element: type, values: list[int] | list[float]) -> tuple[ctypes.Array, int]:
    return (element * len(values))(*values), len(values)


class _Scheme:
    """The library's one global scheme, and an encryption `x` of `values`."""

    def __init__(self, log_n: int, depth: int, special_bits: list[int], secret_weight: int) -> None:
        wheel = importlib.metadata.distribution("orion-fhe")
        self.library = library = ctypes.CDLL(str(wheel.locate_file("orion/backend/lattigo/lattigo-linux.so")))
        library.Decode.restype = _FloatSlice
        q, p = _slice(ctypes.c_int, [FIRST_MODULUS_BITS] + [SCALE_BITS] * depth), _slice(ctypes.c_int, special_bits)
        library.NewScheme(log_n, *q, *p, SCALE_BITS, secret_weight, b"standard", b"", b"none")
        for step in _SETUP:
            library[step]()
        self.values = workloads.message(log_n)
        floats = _slice(ctypes.c_float, self.values.tolist())
        self.x = library.Encrypt(library.Encode(*floats, depth, ctypes.c_ulong(1 << SCALE_BITS)))

    def decrypt(self, handle: int) -> np.ndarray:
        decoded = self.library.Decode(self.library.Decrypt(handle))
        return np.ctypeslib.as_array(decoded.start, (decoded.count,))


def operations(log_n: int, depth: int) -> Figures:
    scheme = _Scheme(log_n, depth, _SPECIAL_PRIME_BITS[log_n], secret_weight=1 << (log_n - 1))
    library, x, live = scheme.library, scheme.x, []

    def freeing_the_last_result(action: Callable[[], int]) -> Callable[[], int]:
        def run() -> int:
            if live:
                library.DeleteCiphertext(live.pop())
            live.append(action())
            return live[0]

        return run

    actions = {
        workloads.MULTIPLY: freeing_the_last_result(lambda: library.Rescale(library.MulRelinCiphertextNew(x, x))),
        workloads.ROTATE: freeing_the_last_result(lambda: library.RotateNew(x, 1)),
    }
    return workloads.time_operations(scheme.values, scheme.decrypt, actions)


def bootstrap() -> Figures:
    """Lattigo's default circuit. Its secret of weight 192 is below 128-bit security here, which favours it."""
    scheme = _Scheme(BOOTSTRAP_LOG_N, depth=9, special_bits=[61] * 5, secret_weight=192)
    library, slots = scheme.library, len(scheme.values)
    library.NewBootstrapper(*_slice(ctypes.c_int, [61] * 9), slots)
    started = time.perf_counter()
    fresh = library.Bootstrap(scheme.x, slots)
    seconds = time.perf_counter() - started
    levels_left = library.GetCiphertextLevel(fresh)
    return {"bootstrap": workloads.bootstrap_figure(seconds, scheme.values, scheme.decrypt(fresh), levels_left)}
