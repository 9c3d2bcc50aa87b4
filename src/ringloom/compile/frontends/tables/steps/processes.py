"""Gaussian processes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.linalg import solve_triangular
from sklearn.gaussian_process import _gpc, kernels
from torch import Tensor

from ringloom.client.columns import Floats
from ringloom.compile.frontends.tables.algebra import Features, computed, constant, linear
from ringloom.compile.frontends.tables.machines import squared_distances
from ringloom.compile.frontends.tables.reading import Data, labelled, reads
from ringloom.compile.frontends.tables.scores import normalised
from ringloom.support.errors import CaptureError

# For each ν, the polynomial p of the Matérn kernel p(r)·exp(−r), in which r is √(2ν) times the distance.
_MATERN: dict[float, Callable[[Tensor], Any]] = {
    0.5: lambda r: 1,
    1.5: lambda r: 1 + r,
    2.5: lambda r: 1 + r + r * r / 3,
}


def _covariances(kernel: Any, x: Tensor, rows: Floats | None) -> Any:
    """Of each row of x with each of the rows; or without those, with itself."""

    def squares(scale: Any) -> Tensor:
        if rows is None:
            return torch.zeros(1, dtype=torch.float64)
        return squared_distances(x / constant(scale), rows / scale)

    def distances(scale: Any) -> Tensor:
        return squares(scale).abs().sqrt()

    match type(kernel):
        case kernels.Sum:
            return _covariances(kernel.k1, x, rows) + _covariances(kernel.k2, x, rows)
        case kernels.Product:
            return _covariances(kernel.k1, x, rows) * _covariances(kernel.k2, x, rows)
        case kernels.Exponentiation:
            return _covariances(kernel.kernel, x, rows) ** kernel.exponent
        case kernels.ConstantKernel:
            return float(kernel.constant_value)
        case kernels.WhiteKernel:
            return float(kernel.noise_level) if rows is None else 0.0
        case kernels.DotProduct:
            return (x.square().sum(1, True) if rows is None else x @ constant(rows.T)) + float(kernel.sigma_0**2)
        case kernels.RBF | kernels.Matern if getattr(kernel, "nu", math.inf) == math.inf:
            return (-squares(kernel.length_scale) / 2).exp()
        case kernels.Matern if kernel.nu in _MATERN:
            r = distances(np.divide(kernel.length_scale, math.sqrt(2 * kernel.nu)))
            return _MATERN[kernel.nu](r) * (-r).exp()
        case kernels.RationalQuadratic:
            return (1 + squares(kernel.length_scale * math.sqrt(2 * kernel.alpha))) ** -float(kernel.alpha)
        case kernels.ExpSineSquared:
            return (-2 * (distances(kernel.periodicity / math.pi).sin() / float(kernel.length_scale)).square()).exp()
    raise CaptureError(
        f"its {type(kernel).__name__} kernel is not supported. Use sums, products and powers of ConstantKernel, "
        "WhiteKernel, DotProduct, RBF, RationalQuadratic, ExpSineSquared, and Matern with nu of 0.5, 1.5 or 2.5"
    )


def _with_training_rows(step: Any, x: Data) -> Features:
    rows = np.asarray(step.X_train_, np.float64)
    return computed(lambda y: _covariances(step.kernel_, y, rows) + y.new_zeros(len(y), len(rows)), x.features)


@reads("GaussianProcessRegressor", "predict")
def _mean(step: Any, x: Data) -> Features:
    return linear(_with_training_rows(step, x), (step.alpha_ * step._y_train_std).T, step._y_train_mean)


@reads("_BinaryGaussianProcessClassifierLaplace", "predict")
def _label(step: Any, x: Data) -> Data:
    return labelled(linear(_with_training_rows(step, x), step.y_train_ - step.pi_), step.classes_)


@reads("_BinaryGaussianProcessClassifierLaplace", "predict_proba")
def _probabilities(step: Any, x: Data) -> Features:
    """The logistic function is taken for a sum of error functions, whose means under a normal law are known."""
    whitener = constant(solve_triangular(step.L_, np.diag(step.W_sr_), lower=True))
    # A last term of no weight keeps the prior's whole variance, as a row far from all others would. The fits then
    # cover such rows even if the calibration is the rows that it was fitted on, whose variance is small.
    slopes, weights = constant([*_gpc.LAMBDAS.flat, _gpc.LAMBDAS.min()]), constant([*_gpc.COEFS.flat, 0])[:, None] / 2
    is_term = constant([1] * len(_gpc.COEFS) + [0])

    def probabilities(y: Tensor, covariances: Tensor) -> Tensor:
        mean = covariances @ constant(step.y_train_ - step.pi_)[:, None]
        variance = _covariances(step.kernel_, y, None) - (covariances @ whitener.T).square().sum(1, True) * is_term
        return normalised((mean * (slopes**-2 + 2 * variance).rsqrt()).erf() @ weights + weights.sum())

    return computed(probabilities, x.features, _with_training_rows(step, x))
