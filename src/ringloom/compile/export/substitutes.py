"""Equal forms of the Torch functions whose own cannot be traced, or differentiates badly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.errors import CaptureError


def _deviations(table: Tensor) -> Tensor:
    return torch.atleast_2d(table - table.mean(-1, keepdim=True))


def _covariance(input: Tensor, *, correction: int = 1, fweights: object = None, aweights: object = None) -> Tensor:
    if fweights is not None or aweights is not None:
        raise CaptureError("cov with weights is not supported; weigh the products yourself")
    deviations = _deviations(input)
    return (deviations @ deviations.T / (input.shape[-1] - correction)).squeeze()


def _correlation(input: Tensor) -> Tensor:
    deviations = _deviations(input)
    scale = deviations.square().mean(1).rsqrt()
    return (_covariance(input, correction=0) * torch.outer(scale, scale)).squeeze()


def _logistic_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", **others: Any
) -> Tensor:
    """Through softplus, whose derivative is a sigmoid. Torch's own form differentiates into branches."""
    if (positive := others.get("pos_weight")) is None:
        loss = F.softplus(input) - input * target
    else:
        loss = (1 + (positive - 1) * target) * F.softplus(-input) + (1 - target) * input
    loss = loss if weight is None else loss * weight
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()


ALWAYS: dict[Any, Callable[..., Tensor]] = {
    torch.cov: _covariance,
    Tensor.cov: _covariance,
    torch.corrcoef: _correlation,
    Tensor.corrcoef: _correlation,
}
UNDER_GRADIENTS: dict[Any, Callable[..., Tensor]] = {
    F.binary_cross_entropy_with_logits: _logistic_loss,
    F.logsigmoid: lambda x: -F.softplus(-x),
}
