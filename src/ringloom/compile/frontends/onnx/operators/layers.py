"""The operators for products of matrices, Fourier transforms, normalisation and losses."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.compile.frontends.onnx.operators.table import (
    OPERATORS,
    Operator,
    defines,
    known_integer,
    on_tensors,
    tensor,
    times_along,
)
from ringloom.support.errors import CaptureError


def _product(x: Tensor, y: Tensor) -> Tensor:
    common = torch.promote_types(x.dtype, y.dtype)
    return x.to(common) @ y.to(common)


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    product = _product(a.mT if transA else a, b.mT if transB else b) * alpha
    return product if c is None else product + c * beta


def _normalize_layer(
    x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    axes = list(range(axis % x.ndim, x.ndim))
    y = F.layer_norm(x, x.shape[axes[0] :], eps=epsilon) * scale
    return (
        y if bias is None else y + bias,
        x.mean(axes, True),
        (x.var(axes, correction=0, keepdim=True) + epsilon).rsqrt(),
    )


def _normalize_batch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise CaptureError("it is in training mode; export the model for inference")
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _normalize_groups(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21 a group has one scale and one bias for all its channels."""
    scale, bias = (each[:, None].expand(-1, x.shape[1] // len(each)).flatten() for each in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


def _likelihood_loss(
    x: Tensor, target: Tensor, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    return F.nll_loss(x, target.long(), weight, ignore_index=ignore_index, reduction=reduction)


def _cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    logarithms = x.log_softmax(1)
    return _likelihood_loss(logarithms, target, weight, ignore_index, reduction), logarithms


_LAYERS: dict[str, Operator] = {
    "MatMul": _product,
    "Gemm": _gemm,
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "CDist": lambda x, y, metric: (x[:, None] - y).square().sum(-1) ** {"sqeuclidean": 1, "euclidean": 0.5}[metric],
    "LayerNormalization": _normalize_layer,
    "BatchNormalization": _normalize_batch,
    "RMSNormalization": lambda x, scale, axis=-1, epsilon=1e-5, stash_type=1: (
        F.rms_norm(x, x.shape[axis:], eps=epsilon) * scale
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, bias, epsilon),
    "GroupNormalization": _normalize_groups,
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    "NegativeLogLikelihoodLoss": _likelihood_loss,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
OPERATORS.update({name: on_tensors(function) for name, function in _LAYERS.items()})


@defines("DFT")
def _transform(
    x: Tensor, length: Any = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Tensor:
    """A product with a matrix. A last axis of two holds the real and the imaginary part."""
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
