"""Every supported operation as a small function, with the shapes of its inputs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Case(NamedTuple):
    function: object
    shapes: tuple
    low: float
    high: float
    public: tuple

    def draw(self, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return tuple(
            self.low + (self.high - self.low) * torch.rand(shape, generator=generator) for shape in self.shapes
        )


def case(function, *shapes, low=-2.0, high=2.0, public=()):
    return Case(function.eval() if isinstance(function, nn.Module) else function, shapes, low, high, public)


def trained(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "var" in name or "weight" in name else tensor.normal_(0, 0.3)
    return module


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, 2, 1, bias=False), trained(nn.BatchNorm2d(4))

    def forward(self, x):
        out = self.norm(self.conv(x))
        out += F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 1, 1))
        return F.silu(out, inplace=True).mean((2, 3))


def assign(x):
    out = torch.zeros(3, 5)
    out[0] = x[1] * x[2]
    out[1:, ::2] += x[:2, :3]
    row = out[2]
    out.mul_(2)
    x = x.clone()
    x.t()[1].zero_()
    return out, row + 1, x


def unrolled(cell):
    def run(x):
        state = None
        for step in x:
            state = cell(step, state)
        return state

    return run


def decided(x):
    """Keeps the values of a comparison away from equality."""
    return x + torch.tensor([-3.0, 3.0, 3.0, -3.0, 3.0])


with torch.random.fork_rng():
    torch.manual_seed(0)
    W, V, B = torch.randn(7, 5), torch.randn(7), torch.randn(3, 7, 2)
    COLUMNS = torch.tensor([1e-3, 1.0, 1e4])
    public_layers = nn.Sequential(nn.Linear(4, 4), trained(nn.BatchNorm1d(4)), nn.ReLU(), nn.LayerNorm(4)).eval()
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()

    CASES = {
        # Arithmetic
        "broadcasting": case(lambda x, y: (x + y, x - y, x * y, 2 - x / V, torch.add(x, y, alpha=3)), (3, 7), (3, 1)),
        "one element": case(lambda x, y: -x * y + 1, (1,), ()),
        "zeros": case(lambda x: (x - x, x * 0, x * torch.tensor([1.0, 0.0, 2.0]), torch.ones(2)), (3,)),
        "identity": case(lambda x: {"same": x, "again": [x, x.clone()]}, (5,)),
        "powers": case(lambda x: (x**2, x.pow(3), x**7, x.square(), x**0), (11,)),
        "division": case(lambda x, y: (x / y, 1 / y, y**-2), (7,), (7,), low=0.5, high=4),
        "in place": case(assign, (3, 5)),
        "public operands": case(
            lambda x, w, b: x @ w.t().tanh() * b.exp() - b / 2, (2, 7), (3, 7), (3,), public=(1, 2)
        ),
        "public only": case(lambda x, p: (x.sum() * p, p * 2, torch.cat([x, p])), (3,), (3,), public=(1,)),
        "public layers": case(
            lambda x, p: x * public_layers(p).chunk(2, 1)[1] + p.max(1).values, (2, 2), (2, 4), public=(1,)
        ),
        # Products
        "vmap and bilinear": case(lambda x: (torch.vmap(lambda row: row @ row)(x), F.bilinear(x, x[:, :2], B)), (2, 7)),
        "other linear maps": case(
            lambda x: (
                F.fold(x, (3, 3), 2),
                x[:2].index_add(0, torch.tensor([0, 1, 0, 0]), x * x),
                F.conv3d(x.reshape(1, 2, 2, 4), B.reshape(7, 1, 2, 1, 3)),
            ),
            (4, 4),
        ),
        "linear": case(nn.Linear(13, 7), (2, 3, 13)),
        "linear to one": case(nn.Sequential(nn.Linear(7, 1), nn.Linear(1, 3, bias=False)), (7,)),
        "matmul constant": case(lambda x: (x @ W, W.T @ x.T, x @ V, torch.bmm(x[:, None], B), x[0].dot(V)), (3, 7)),
        "matmul encrypted": case(lambda x, y: (x @ y, x[0] @ y, torch.dot(x[1], y[:, 0])), (3, 7), (7, 2)),
        "bmm": case(torch.bmm, (2, 3, 5), (2, 5, 3)),
        "addmm and outer": case(lambda x, y: (torch.addmm(y, x, W, beta=2), torch.outer(x[0], y)), (3, 7), (5,)),
        "einsum": case(
            lambda x, y: (
                torch.einsum("bi,bij->jb", x, B),
                torch.einsum("...i,ji", x, y),
                torch.einsum("ii->i", y[:, :3]),
                torch.einsum("bi,ij,ci->bcj", x, W, y),
            ),
            (3, 7),
            (3, 7),
        ),
        # Convolution and pooling
        "conv1d": case(nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (2, 4, 13)),
        "conv2d": case(nn.Conv2d(3, 5, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)), (1, 3, 7, 5)),
        "conv2d depthwise": case(nn.Conv2d(3, 3, (2, 3), padding="same", groups=3), (3, 5, 7)),
        "conv2d reflected": case(nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"), (2, 1, 5, 5)),
        "conv2d encrypted": case(lambda x, w: F.conv2d(x, w, stride=2, padding=1), (1, 2, 5, 5), (3, 2, 3, 3)),
        "conv transpose": case(nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1, groups=2), (1, 4, 3, 5)),
        "average pooling": case(
            lambda x: (
                F.avg_pool2d(x, 2),
                F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
                F.avg_pool1d(x[0], 3, 2, 1),
            ),
            (1, 2, 7, 6),
        ),
        "adaptive pooling": case(
            lambda x: (F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool2d(x, 1)), (2, 3, 7, 5)
        ),
        "max pooling": case(nn.MaxPool2d(2), (1, 2, 5, 4)),
        "max pooling padded": case(lambda x: (F.max_pool1d(x, 3, 2, 1), F.adaptive_max_pool1d(x, 3)), (2, 7)),
        "unfold": case(lambda x: (F.unfold(x, 2, padding=1, stride=2), x.unfold(2, 3, 2)), (1, 2, 5, 3)),
        "upsampling": case(
            lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 4), mode="bilinear")), (1, 2, 3, 3)
        ),
        # Layers
        "batch norm": case(
            nn.Sequential(trained(nn.BatchNorm1d(7)), nn.Linear(7, 3), trained(nn.BatchNorm1d(3))), (2, 7)
        ),
        "layer norm": case(trained(nn.LayerNorm(11)), (3, 11)),
        "other norms": case(lambda x: (F.group_norm(x, 2), F.instance_norm(x), F.rms_norm(x, (11,))), (1, 4, 11)),
        "dropout": case(nn.Sequential(nn.Dropout(0.5), nn.Linear(5, 2), nn.Dropout1d(0.3)), (3, 5)),
        "residual": case(Residual(), (1, 2, 6, 6)),
        "softmax": case(lambda x: (x.softmax(0), F.log_softmax(x, -1), x.logsumexp((0, 1))), (3, 5)),
        "softmax wide": case(lambda x: x.softmax(-1), (2, 7), low=-20, high=20),
        "attention": case(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), *[(1, 3, 4)] * 3),
        "attention module": case(lambda x: attention(x, x, x), (1, 3, 4)),
        "rnn cell": case(unrolled(nn.RNNCell(3, 5)), (3, 1, 3)),
        "gru cell": case(unrolled(nn.GRUCell(3, 2)), (2, 1, 3)),
        "lstm cell": case(unrolled(nn.LSTMCell(3, 2)), (2, 1, 3)),
        "lstm": case(nn.LSTM(3, 2, batch_first=True), (1, 2, 3)),
        "gru": case(nn.GRU(2, 2, bidirectional=True), (2, 1, 2)),
        # Rearrangements
        "reshapes": case(lambda x: (x.reshape(5, 6), x.flatten(1)[:, None], x.view(-1) * x.flatten()), (2, 3, 5)),
        "permutations": case(lambda x: (x.permute(2, 0, 1), x.transpose(0, 2).reshape(3, 10), x.mT), (2, 3, 5)),
        "expand and repeat": case(lambda x: (x.expand(2, 3, 5), x.repeat(2, 2), x.repeat_interleave(2, 0)), (3, 1)),
        "slicing": case(lambda x: (x[1:, ::2], x[-1], x[..., 3], x[[2, 0, 0]], x[[0, 2], [1, 4]], x.tril()), (3, 5)),
        "cat and stack": case(
            lambda x, y: (torch.cat([x, y, W[:2]]), torch.stack([x[0], y[0] * y[0]], 1)), (3, 5), (1, 5)
        ),
        "split": case(lambda x: [*x.split(3, 1), *x.chunk(2), x.unbind(1)[2]], (2, 7)),
        "pad": case(
            lambda x: (F.pad(x, (1, 2, 0, 1), value=1.0), F.pad(x, (2, 1), "circular"), F.pad(x, (-1, 0))), (2, 5)
        ),
        "roll and flip": case(lambda x: (x.roll(2, 1) * x, x.roll(-4), x.flip(0, 1)), (3, 7)),
        # Reductions
        "sum and mean": case(lambda x: (x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), x.mean(-1)), (2, 3, 7)),
        "variance": case(lambda x: (x.var(), x.var(0, correction=0), x.std(1), *torch.var_mean(x, 1)), (3, 11)),
        "correlation": case(lambda x: (torch.cov(x), torch.corrcoef(x)), (2, 23)),
        "uneven columns": case(lambda x: (x * COLUMNS - (x * COLUMNS).mean(0)) / (x * COLUMNS).std(0), (23, 3)),
        "cumsum": case(lambda x: (x.cumsum(0), x.cumsum(1), x.diff()), (3, 7)),
        "long cumsum": case(lambda x: x.cumsum(0), (301,)),
        "norms": case(lambda x: (x.norm(), x.norm(dim=1), torch.linalg.vector_norm(x, 1, 0)), (3, 7)),
        "normalize": case(
            lambda x, y: (F.normalize(x), F.cosine_similarity(x, y), F.cosine_similarity(x, V)), (3, 7), (3, 7)
        ),
        "distances": case(lambda x: torch.cdist(x, W.T), (2, 7)),
        "extremes": case(lambda x: (x.amax(0), x.min(1).values), (2, 3)),
        "product": case(lambda x: x.prod(1), (2, 5)),
        "losses": case(
            lambda x, y: (
                F.mse_loss(x, y),
                F.binary_cross_entropy_with_logits(x, y),
                F.cross_entropy(x, torch.tensor([1, 4])),
            ),
            (2, 5),
            (2, 5),
        ),
        # Functions of one variable
        "relu": case(nn.ReLU(), (13,)),
        "leaky relu": case(nn.LeakyReLU(0.2), (13,)),
        "silu and gelu": case(lambda x: (F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")), (13,), low=-6, high=6),
        "elu and softplus": case(lambda x: (F.elu(x), F.softplus(x, 2), F.mish(x)), (13,), low=-4, high=4),
        "sigmoid and tanh": case(lambda x: (x.sigmoid(), torch.tanh(x), 1 / (1 + (-x).exp())), (13,), low=-8, high=8),
        "exp and sin": case(lambda x: (x.exp(), x.sin(), x.erf(), 2**x), (13,)),
        "log and roots": case(lambda x: (x.log(), x.sqrt(), x.rsqrt(), x**1.5, x.log1p()), (13,), low=0.1, high=9),
        "abs": case(torch.abs, (13,)),
        "clamp": case(lambda x: (x.clamp(-1, 1.5), x.clamp(min=0.5)), (13,)),
        "hard activations": case(lambda x: (F.hardswish(x), F.relu6(x * 2)), (13,), low=-4, high=4),
        "maximum and minimum": case(lambda x, y: (torch.maximum(x, y), torch.minimum(x, V)), (7,), (7,)),
        "where": case(lambda x, y: torch.where(decided(x) > y / 4, x, y * y), (2, 5), (5,)),
        "where on one variable": case(lambda x: torch.where(x > 0, x, 0.1 * x), (13,)),
        "comparisons": case(lambda x: (decided(x) <= 0, ((decided(x) > 0) & ~(decided(x) > 6)).float().sum()), (5,)),
    }
