"""Fourier transforms, as products with matrices. A last axis of two holds the real and the imaginary part."""

from typing import Any

import numpy as np
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import defines, known_integer, tensor, times_along


@defines("DFT")
def _transform(
    x: Tensor, length: Any = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = ((-2 if opset >= 20 else 1) if axis is None else known_integer(axis)) % x.ndim
    size, parts = x.shape[axis], x.shape[-1]
    function = (np.fft.irfft if onesided else np.fft.ifft) if inverse else np.fft.fft
    # The transform of each real and each imaginary unit.
    units = np.kron(np.eye(size), np.array([[1], [1j]])[:parts])
    spectra = function(units, None if length is None else known_integer(length))
    if onesided and not inverse:
        spectra = spectra[:, : spectra.shape[1] // 2 + 1]
    matrix = np.stack([spectra.real, spectra.imag] if np.iscomplexobj(spectra) else [spectra], -1)
    y = times_along(x.movedim(axis, -2).flatten(-2), -1, matrix.reshape(len(units), -1).T)
    return y.unflatten(-1, matrix.shape[1:]).movedim(-2, axis)


@defines("STFT")
def _transform_frames(x: Any, step: Any, window: Any = None, length: Any = None, onesided: int = 1) -> Tensor:
    size = len(window) if length is None else known_integer(length)
    starts = np.arange(0, x.shape[1] - size + 1, known_integer(step))
    frames = tensor(x).reshape(*x.shape[:2], -1)[:, tensor(starts[:, None] + np.arange(size))]
    return _transform(frames if window is None else frames * tensor(window)[:, None], opset=20, onesided=onesided)
