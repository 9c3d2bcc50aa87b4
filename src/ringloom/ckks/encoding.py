"""Between slot values and the coefficients of a polynomial: the canonical embedding.

Slot j of m is m(ζ^(5^j)), for ζ = exp(iπ/N). Values that repeat every p slots belong to a polynomial in X^(N/2p), and
are encoded in the ring of degree 2p.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import State
from ringloom.rns import Compact, Residues, Ring, Runner
from ringloom.support.arrays import Array, is_tensor, on_host
from ringloom.support.errors import InputError

Values = Array | NDArray[Any] | Sequence[Any] | complex
# float64 or complex128. The last axis is one period of the slots; with no axis, it is one number for all of them.
Slots = NDArray[Any]

# The slots of the smallest ring that the kernels transform.
_SHORTEST_PERIOD = 8
# The most positions that an error lists.
_NAMED_POSITIONS = 100


@cache
def _tables(period: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.complex128]]:
    """With 5^j = 4t + 1: t by j, j by t, and the twist ζ^k that makes the embedding a Fourier transform in t."""
    powers = np.ones(1, np.int64)
    while len(powers) < period:
        powers = np.concatenate([powers, powers * pow(5, len(powers), 4 * period) % (4 * period)])
    positions = (powers // 4).astype(np.intp)
    return positions, np.argsort(positions), np.exp(0.5j * np.pi * np.arange(period) / period)


@lru_cache(maxsize=16)
def _untwist(period: int, scale: float) -> NDArray[np.complex128]:
    return _tables(period)[2].conj() * (scale / period)


@np.errstate(over="ignore", invalid="ignore")
def to_coefficients(slots: Slots, scale: float) -> NDArray[np.float64]:
    """[..., p] values to the 2p coefficients of scale·m, rounded. `Runner.from_integers` refuses any that overflow.

    Real values have c[2p − k] = −c[k], so half a transform gives them all.
    """
    period, is_real = slots.shape[-1], slots.dtype.kind != "c" and slots.shape[-1] > 1
    ordered = slots.take(_tables(period)[1], axis=-1, mode="wrap")
    # Not PyTorch's transform: its threads would spin for milliseconds afterwards, on the cores that the kernels need.
    packed = (np.fft.rfft if is_real else np.fft.fft)(ordered)
    packed *= _untwist(period, scale)[: (count := packed.shape[-1])]
    np.rint(packed.view(np.float64), out=packed.view(np.float64))
    coefficients = np.empty((*slots.shape[:-1], 2, period))
    coefficients[..., 0, :count], coefficients[..., 1, :count] = packed.real, packed.imag
    if is_real:
        # The middle term has two parts that are opposite, but that may have been rounded differently.
        coefficients[..., 1, count - 1] = -coefficients[..., 0, count - 1]
        np.negative(coefficients[..., ::-1, count - 2 : 0 : -1], out=coefficients[..., count:])
    return coefficients.reshape(*slots.shape[:-1], 2 * period)


def to_slots(coefficients: NDArray[np.float64], scale: float) -> NDArray[np.complex128]:
    """Inverts `to_coefficients`."""
    period = coefficients.shape[-1] // 2
    positions, _, twist = _tables(period)
    packed = (coefficients[..., :period] + 1j * coefficients[..., period:]) * (twist / scale)
    return np.fft.ifft(packed, norm="forward").take(positions, axis=-1)


def encode_rows(runner: Runner, rows: Slots, scale: float, basis: range, staggered: bool = False) -> Residues:
    """[*batch, count, p] values as `count` polynomials in the NTT domain, no wider than their period needs."""
    if rows.shape[-1] < _SHORTEST_PERIOD:
        rows = np.tile(rows, _SHORTEST_PERIOD // rows.shape[-1])
    return runner.from_integers(to_coefficients(rows, scale), basis, staggered=staggered)


def is_mirrored(matrix: BlockMatrix) -> bool:
    """Real values equal their conjugates, and conjugation reverses a transform. So half of it says all."""
    return matrix.is_real and matrix.period > _SHORTEST_PERIOD


def encode_diagonals(
    runner: Runner, matrix: BlockMatrix, numbers: Sequence[int], scale: float, basis: range
) -> Compact | Residues:
    """The polynomials that `encode_rows` gives for these diagonals, each in `diagonal_bytes`."""
    rows = matrix.diagonals(numbers)
    if is_mirrored(matrix):
        return runner.compact(runner.first_halves(to_coefficients(rows, scale), basis), mirrored=True)
    return runner.compact(encode_rows(runner, rows, scale, basis, staggered=True))


def diagonal_bytes(ring: Ring, matrix: BlockMatrix, basis: range) -> int:
    residues = max(matrix.period, _SHORTEST_PERIOD) * (1 if is_mirrored(matrix) else 2)
    return residues * (8 * len(basis) - 4 * len(ring.packed_rows(basis)))


def as_numbers(values: Any, what: str = "The values") -> Slots:
    """Finite numbers of any shape, or an `InputError` that names the positions of the others."""
    try:
        if is_tensor(values):
            array = on_host((values.cdouble() if values.is_complex() else values.double()).resolve_conj().resolve_neg())
        else:
            if isinstance(values, np.ndarray) and np.any(getattr(values, "mask", False)):
                raise TypeError("found masked entries, which `filled` replaces")
            array = np.asarray(values)
            if array.dtype.kind == "O" and all(isinstance(item, int | float) for item in array.flat):
                array = array.astype(np.float64)
            if array.dtype.kind not in "biufc":
                raise TypeError(f"found {type(values).__name__} of {array.dtype}")
            array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        cause = str(error).rstrip(".")
        raise InputError(f"{what} must be a tensor, an array, a list of numbers or a number: {cause}.") from None
    if not (finite := np.isfinite(array)).all():
        indices = _positions(~finite)
        raise InputError(f"{what} hold NaN or infinity, first at position {indices[0]}. Replace those.", indices)
    return array


def _positions(mask: NDArray[np.bool_]) -> list[tuple[int, ...]]:
    return [tuple(index) for index in np.argwhere(mask)[:_NAMED_POSITIONS].tolist()]


def as_slots(config: CkksConfig, values: object, *, repeat: bool = False) -> Slots:
    """Checks the values, and pads their last axis with zeros unless they repeat. A number fills every slot."""
    array = as_numbers(values)
    if array.ndim == 0:
        return array
    length = array.shape[-1]
    if length > config.slots:
        raise InputError(
            f"The last axis has {length} values, and a ciphertext has {config.slots} slots. "
            "Cut it into a batch of rows, or use a larger log_n."
        )
    if repeat and (not length or config.slots % length):
        raise InputError(f"{length} values cannot repeat in {config.slots} slots. Give a power of two.")
    if repeat or length == config.slots:
        return array
    padded = np.zeros((*array.shape[:-1], config.slots), array.dtype)
    padded[..., :length] = array
    return padded


def check_fits(config: CkksConfig, slots: Slots, state: State) -> None:
    """No coefficient exceeds the largest value times the scale, so values that pass cannot wrap around the modulus."""
    limit = 2.0 ** (min(math.log2(config.modulus(state.depth)) - 1, 890) - math.log2(state.scale))
    magnitudes = np.abs(slots)
    if state.scale == 1 and (slots != np.rint(np.atleast_1d(slots)[..., :1])).any():
        raise InputError("At a scale of 1, only one whole number for all slots can be encoded. Use a larger scale.")
    if magnitudes.max(initial=0) >= limit:
        indices = _positions(magnitudes >= limit)
        raise InputError(
            f"The value {slots[indices[0]]:g} at position {indices[0]} is too large: depth {state.depth} holds "
            f"magnitudes below {limit:.3g} at this scale. Scale the values down.",
            indices,
        )
