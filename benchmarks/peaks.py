"""What one core of this machine can do at best: modular products in registers, and bytes from memory."""

import ctypes

import numpy as np

from benchmarks.timing import best_seconds
from ringloom.kernels.cpu import memory
from ringloom.kernels.cpu.arithmetic import Register, arithmetic_of
from ringloom.kernels.cpu.compiler import load_function
from ringloom.kernels.cpu.emitter import ENTRY, LlvmEmitter
from ringloom.kernels.cpu.targets import current_target

_PRIME = (1 << 40) - 87
_CHAINS, _ROUNDS, _REPEATS = 12, 8, 20_000


def modular_products_per_second() -> float:
    """Independent chains of the product that a butterfly uses, with nothing else to do."""
    target = current_target()
    out, arithmetic = LlvmEmitter(target), arithmetic_of(target)
    with out.function(ENTRY, "ptr noalias %record, ptr noalias %twiddle, ptr noalias %x"):
        field = arithmetic(out, "%record")
        twiddle = field.twiddle(lambda plane: out.broadcast(out.address("%twiddle", plane)), shared=True)
        addresses = [out.address("%x", chain * out.lanes) for chain in range(_CHAINS)]
        with out.loop(_REPEATS, 1):
            values = [Register(out.load(address), 1) for address in addresses]
            for _ in range(_ROUNDS):
                values = [field.times_twiddle(value, twiddle) for value in values]
            for value, address in zip(values, addresses, strict=True):
                out.store(value.register, address)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(load_function(target, out.text()))
    twiddles = np.concatenate(arithmetic.twiddle_planes(np.array([3]), _PRIME, inverse=True))
    arrays = np.array(arithmetic.constants(_PRIME)), twiddles, np.zeros(_CHAINS * out.lanes, np.int64)
    seconds = best_seconds(lambda: function(*(array.ctypes.data for array in arrays)), seconds=0.3)
    return _CHAINS * _ROUNDS * _REPEATS * out.lanes / seconds


def bytes_per_second() -> float:
    """One pass of reads over far more memory than the caches hold."""
    words = memory.empty((64 << 20,)).fill_(1).numpy()
    return words.nbytes / best_seconds(words.max, seconds=0.3)
