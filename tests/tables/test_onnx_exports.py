"""What both of PyTorch's exporters give for the operations of docs/models.md."""

import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.tables.onnx_models import assert_builds, normal

ROWS, SEQUENCE, IMAGE = (3, 4), (2, 3, 4), (1, 2, 4, 4)


class Call(nn.Module):
    """A function of the input and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def fixed(*shape):
    return torch.from_numpy(normal(*shape, seed=1)).float()


def assigned(x):
    y = x.clone()
    y[:, 1:3] = 2 * x[:, :2]
    y[0] = 1.0
    return y


def trained(norm):
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


def positive(x):
    return x.square() + 0.5


WEIGHTS, GRID, LABELS = fixed(4, 4), fixed(1, 3, 3, 2).tanh(), torch.tensor([0, 3, 1])
SCORES = fixed(3, 5)
MASK = torch.ones(3, 3, dtype=torch.bool).triu(1)
# Each case has the input's shape, and a function or what makes a module.
FUNCTIONS = {
    "arithmetic": (ROWS, lambda x: (x + 1) * (x - 2) / 3 - x**3 + positive(x).reciprocal()),
    "lerp": (ROWS, lambda x: torch.addcmul(torch.lerp(x, -x, 0.3), x, x, value=2)),
    "products": (ROWS, lambda x: (torch.addmm(x, x, WEIGHTS), x @ x.T, torch.bmm(x[None], x.T[None]))),
    "vectors": (ROWS, lambda x: (torch.dot(x[0], x[1]), torch.outer(x[0], x[1]))),
    "einsum": (ROWS, lambda x: (torch.einsum("ij,kj->ik", x, x), torch.tensordot(x, WEIGHTS, 1))),
    "kron": (ROWS, lambda x: torch.kron(x, WEIGHTS)),
    "encrypted weights": (IMAGE, lambda x: F.conv2d(x, x[:, :, :2, :2])),
    "rearrangements": (
        SEQUENCE,
        lambda x: x.permute(2, 0, 1).reshape(4, 6).T[1::2].repeat(2, 1)[None].expand(2, -1, -1),
    ),
    "constant indices": (ROWS, lambda x: (x[LABELS % 3], x[:, LABELS], x[LABELS % 3, LABELS])),
    "constant mask": (ROWS, lambda x: x[:, :3][MASK]),
    "assignment": (ROWS, assigned),
    "cat and split": (
        ROWS,
        lambda x: (torch.cat(x.split([1, 3], 1)[::-1], 1), torch.stack(x.unbind(), 1), *x.chunk(2, 1)),
    ),
    "pad": (
        IMAGE,
        lambda x: [F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    ),
    "roll": (ROWS, lambda x: (x.roll(1, 1), x.flip(0), x.tril())),
    "diagonal": (ROWS, lambda x: x.diagonal(1)),
    "sums": (ROWS, lambda x: (x.sum(), x.mean(0), x.cumsum(1), x.prod(0))),
    "variance": (ROWS, lambda x: (x.var(1), x.std())),
    "norms": (ROWS, lambda x: (x.norm(dim=1), F.normalize(x), F.cosine_similarity(x, x.flip(0)))),
    "cdist": (ROWS, lambda x: torch.cdist(x, WEIGHTS)),
    "extremes": (ROWS, lambda x: (x.amax(1), x.amin(0), x.logsumexp(1))),
    "softmax": (ROWS, lambda x: (x.softmax(0), x.log_softmax(1))),
    "activations": (ROWS, lambda x: (x.sigmoid(), x.tanh(), F.silu(x), F.elu(x), F.softplus(x), F.mish(x))),
    "gelu": (ROWS, lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"))),
    "powers": (ROWS, lambda x: (x.exp(), positive(x).log(), positive(x).sqrt(), positive(x).rsqrt())),
    "trigonometry": (ROWS, lambda x: (x.erf(), x.sin(), x.cos(), x.atan())),
    "kinks": (ROWS, lambda x: (x.relu(), F.leaky_relu(x), F.hardswish(x), x.abs(), x.clamp(-1.0, 0.5), x.maximum(-x))),
    "comparisons": (
        ROWS,
        lambda x: (torch.where((x > 0) & ~(x >= 1) | (x < -1), x, -x), x.masked_fill(x <= 0, 2), x.sign()),
    ),
    "argmax": (ROWS, lambda x: (x.argmax(1), x.argmin(0))),
    "topk": (ROWS, lambda x: (x.topk(2).values, x.sort().values)),
    "losses": (ROWS, lambda x: (F.mse_loss(x, WEIGHTS[:3]), F.cross_entropy(x, LABELS))),
    "L1 loss": (ROWS, lambda x: F.l1_loss(x, WEIGHTS[:3])),
    "logistic loss": (ROWS, lambda x: F.binary_cross_entropy_with_logits(x, WEIGHTS[:3].sigmoid())),
    "causal attention": ((1, 2, 3, 4), lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "masked attention": ((1, 2, 3, 4), lambda x: F.scaled_dot_product_attention(x, x, x, ~MASK)),
    "fft": (
        ROWS,
        lambda x: (torch.view_as_real(torch.fft.rfft(x)), torch.fft.irfft(torch.fft.rfft(x) * WEIGHTS[0, :3])),
    ),
    "scatter": (ROWS, lambda x: (x.scatter(1, LABELS[:, None], x[:, :1]), x.scatter_add(1, LABELS[:, None], x[:, :1]))),
    "index_add": (ROWS, lambda x: x.index_add(1, LABELS, x[:, :3])),
    "grid_sample": (IMAGE, lambda x: F.grid_sample(x, GRID, align_corners=False)),
    "cond": (ROWS, lambda x: torch.cond(x.sum() > 0, torch.square, torch.neg, (x,))),
}
LAYERS = {
    "Linear": (SEQUENCE, lambda: nn.Linear(4, 2)),
    "Bilinear": (ROWS, lambda: Call(lambda x, layer: layer(x, x), nn.Bilinear(4, 4, 2))),
    "Conv1d": (SEQUENCE, lambda: nn.Conv1d(3, 3, 2, padding="same", groups=3)),
    "Conv2d": (IMAGE, lambda: nn.Conv2d(2, 4, 2, stride=2, padding=1, dilation=2, groups=2)),
    "Conv3d": ((1, 1, 3, 3, 3), lambda: nn.Conv3d(1, 2, 2)),
    "ConvTranspose1d": (SEQUENCE, lambda: nn.ConvTranspose1d(3, 2, 3, stride=2)),
    "ConvTranspose2d": (IMAGE, lambda: nn.ConvTranspose2d(2, 2, 3, stride=2, padding=1, output_padding=1)),
    "AvgPool1d": (SEQUENCE, lambda: nn.AvgPool1d(2)),
    "AvgPool2d": (IMAGE, lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    "AdaptiveAvgPool2d": (IMAGE, lambda: nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.AdaptiveAvgPool2d(1))),
    "AdaptiveMaxPool2d": (IMAGE, lambda: nn.AdaptiveMaxPool2d(2)),
    "MaxPool2d": (IMAGE, lambda: nn.MaxPool2d(2, padding=1)),
    "Unfold": (IMAGE, lambda: nn.Unfold(2, padding=1, stride=2)),
    "Fold": ((1, 4, 4), lambda: nn.Fold(3, 2)),
    "nearest": (IMAGE, lambda: nn.Upsample(scale_factor=1.5)),
    "bilinear": (IMAGE, lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "bicubic": (IMAGE, lambda: nn.Upsample((5, 7), mode="bicubic", align_corners=True)),
    "PixelShuffle": ((1, 4, 2, 2), lambda: nn.PixelShuffle(2)),
    "BatchNorm2d": (IMAGE, lambda: nn.Sequential(trained(nn.BatchNorm2d(2)), nn.Dropout())),
    "LayerNorm": ((2, 8), lambda: nn.LayerNorm(8)),
    "GroupNorm": (IMAGE, lambda: nn.GroupNorm(2, 2)),
    "InstanceNorm2d": (IMAGE, lambda: nn.InstanceNorm2d(2, affine=True)),
    "RMSNorm": ((2, 8), lambda: nn.RMSNorm(8)),
    "PReLU": (IMAGE, lambda: nn.PReLU(2)),
    "MultiheadAttention": (
        SEQUENCE,
        lambda: Call(lambda x, layer: layer(x, x, x, attn_mask=MASK), nn.MultiheadAttention(4, 2, batch_first=True)),
    ),
    "TransformerEncoderLayer": (
        (3, 1, 8),
        lambda: Call(lambda x, layer: layer(x), nn.TransformerEncoderLayer(8, 2, 8, activation="gelu")),
    ),
    "RNN": (SEQUENCE, lambda: nn.RNN(4, 2)),
    "RNN with ReLU": (SEQUENCE, lambda: nn.RNN(4, 2, nonlinearity="relu", bidirectional=True)),
    "GRU": (SEQUENCE, lambda: nn.GRU(4, 2, 2, batch_first=True)),
    "LSTM": (SEQUENCE, lambda: nn.LSTM(4, 2)),
    "bidirectional LSTM": (SEQUENCE, lambda: nn.LSTM(4, 2, bidirectional=True)),
    "RNNCell": (ROWS, lambda: nn.RNNCell(4, 2)),
    "GRUCell": (ROWS, lambda: nn.GRUCell(4, 2)),
    "LSTMCell": (ROWS, lambda: nn.LSTMCell(4, 2)),
}
# These take whole numbers below 5.
ON_INTEGERS = {
    "Embedding": (ROWS, lambda: nn.Embedding(5, 3)),
    "one_hot": (ROWS, lambda: Call(lambda x: F.one_hot(x, 5))),
    "encrypted labels": ((3,), lambda: Call(lambda x: F.cross_entropy(SCORES, x))),
    "equality": (ROWS, lambda: Call(lambda x: ((x == 2).float(), (x != 3).float()))),
}
CASES = {name: (shape, lambda f=f: Call(f)) for name, (shape, f) in FUNCTIONS.items()} | LAYERS | ON_INTEGERS
# What an exporter itself cannot write, by the value of `dynamo`. Neither can write `cumprod` or `cov`.
NOT_EXPORTED = {False: {"kron", "L1 loss", "fft", "cond", "Bilinear", "RMSNorm"}, True: {"cdist"}}
QUICK = {("LSTM", False), ("ConvTranspose2d", False), ("bilinear", False)}


def cases():
    for name in CASES:
        for dynamo in (False, True):
            if name not in NOT_EXPORTED[dynamo]:
                marks = () if (name, dynamo) in QUICK else pytest.mark.slow
                yield pytest.param(name, dynamo, marks=marks, id=f"{name}-{'dynamo' if dynamo else 'script'}")


@pytest.mark.parametrize(("name", "dynamo"), list(cases()))
def test_an_export_builds_and_matches_onnxruntime(name, dynamo, tmp_path):
    shape, make = CASES[name]
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        samples = torch.randint(5, (32, *shape)) if name in ON_INTEGERS else torch.randn(32, *shape)
        torch.onnx.export(make().eval(), (samples[0],), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    assert_builds(tmp_path / "model.onnx", samples.numpy(), judge=onnx.load(tmp_path / "model.onnx"))
