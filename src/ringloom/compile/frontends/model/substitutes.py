"""Equal forms of the Torch functions whose own cannot be traced, or differentiates badly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringloom.support.errors import CaptureError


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


def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """As a product with the image's patches, whose gradients are again products and linear maps."""
    shape = F.conv2d(input.detach(), weight.detach(), None, stride, padding, dilation, groups).shape
    patches = F.unfold(input, (weight.shape[2], weight.shape[3]), dilation, padding, stride).unflatten(-2, (groups, -1))
    result = (weight.flatten(1).unflatten(0, (groups, -1)) @ patches).reshape(shape)
    return result if bias is None else result + bias[:, None, None]


def _logistic_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", **others: Any
) -> Tensor:
    """Through softplus, whose derivative is a sigmoid. Torch's own form differentiates into branches."""
    if (legacy := (others.get("size_average"), others.get("reduce"))) != (None, None):
        reduction = "none" if legacy[1] is False else "sum" if legacy[0] is False else "mean"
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
    torch.cdist: _distances,
    F.bilinear: _bilinear,
}
UNDER_GRADIENTS: dict[Any, Callable[..., Tensor]] = {
    F.binary_cross_entropy_with_logits: _logistic_loss,
    F.conv2d: _convolution,
    F.logsigmoid: lambda input: -F.softplus(-input),
}
