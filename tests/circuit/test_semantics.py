"""PyTorch's semantics where they are easy to miss: dtypes, integers, views, default eps, labels and linear calls."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ringloom as rl
from tests.circuit.matching import assert_matches_torch

TENTHS = torch.tensor([0.1, 0.3, 0.7, 0.9])


def matches(function, *shape, **options):
    return assert_matches_torch(function, torch.rand(shape) * 2 - 1, ranges=(-1, 1), **options)


def refusal(function, *examples, ranges=(0, 1)):
    with pytest.raises(rl.CaptureError) as caught:
        rl.build(function, examples, ranges=ranges, security=None)
    return str(caught.value)


def run(circuit, *inputs):
    client = circuit.new_client()
    encrypted = [client.encrypt(x, input=position) for position, x in enumerate(inputs)]
    return client.decrypt(circuit.server(client.evaluation_keys)(*encrypted))


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_clear_work_runs_in_its_own_dtype(public, dtype):
    def function(x, w):
        return x * (w > 0.1), x * (w * 10).floor(), x * (w.half() >= 0.3), x * ((w + 1e8) - 1e8 + 1)

    w = TENTHS.to(dtype)
    if public:
        assert_matches_torch(function, torch.ones(4), w, ranges=(0, 1), public=[1])
    else:
        assert_matches_torch(lambda x: function(x, w), torch.ones(4), ranges=(0, 1))


def test_pinv_cuts_at_the_rank_that_float32_sees():
    m = torch.randn(4, 2) @ torch.randn(2, 4)
    matches(lambda x: x @ torch.linalg.pinv(m), 4)
    assert_matches_torch(lambda x, m: x @ torch.linalg.pinv(m), torch.rand(4), m, public=[1])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_takes_the_element_that_pytorch_takes(mode, dtype):
    def function(x):
        return F.interpolate(x, 22, mode=mode), F.interpolate(x[None], (2, 46), mode=mode)

    assert_matches_torch(function, torch.arange(26, dtype=dtype)[None, None], ranges=(0, 26))


@pytest.mark.parametrize("ignored", [-1, 1, 3])
def test_ignored_labels_leave_the_mean(ignored):
    labels = torch.tensor([[0, 2, 0, 2], [2, ignored, 0, 0], [ignored, ignored, ignored, 0]] * 3)
    calibration = [(-torch.rand(4, 3), each) for each in labels]
    inputs = -torch.rand(4, 3), torch.tensor([ignored, 2, ignored, 0])
    assert_matches_torch(lambda x, y: F.nll_loss(x, y, ignore_index=ignored), *inputs, calibration=calibration)


def test_a_label_that_is_no_class_is_refused_at_encrypt():
    circuit = assert_matches_torch(F.nll_loss, -torch.rand(4, 3), torch.tensor([0, 1, 2, 1]))
    for label in (-100, -1, 3):
        with pytest.raises(rl.InputError, match=r"\[0, 2\]"):
            circuit.new_client().encrypt(torch.tensor([0, 1, 2, label]), input=1)


def test_cross_entropy_with_weights_and_smoothing():
    def function(x, y):
        return F.cross_entropy(x, y, weight=torch.tensor([1.0, 2.0, 0.5]), label_smoothing=0.1)

    calibration = [(torch.rand(4, 3), torch.randint(3, (4,))) for _ in range(64)]
    assert_matches_torch(function, torch.rand(4, 3), torch.tensor([0, 2, 1, 1]), calibration=calibration)


def test_rms_norm_takes_the_eps_of_float32_in_bfloat16():
    norm = nn.RMSNorm(4, dtype=torch.bfloat16)
    draws = (0.08 + 0.04 * torch.rand(33, 2, 4)).bfloat16()
    assert_matches_torch(norm, draws[0], calibration=draws[1:], tolerance=2e-2)


def test_cosine_similarity_clamps_a_norm_at_eps():
    def draw():
        return (0.5 + torch.rand(6, 2)) * 1e-4 * torch.linspace(0.4, 1.2, 6)[:, None], 0.5 + torch.rand(6, 2)

    calibration = [draw() for _ in range(32)]
    assert_matches_torch(lambda a, b: F.cosine_similarity(a, b, eps=1e-4), *draw(), calibration=calibration)


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x.to(torch.float32, copy=True),
        lambda x: x.to(torch.float32),
        lambda x: x.to("cpu", copy=True),
        lambda x: x.type_as(x),
        lambda x: x.double(),
        lambda x: x.T.contiguous(),
        lambda x: x.T.reshape(6),
        lambda x: torch.einsum("ij->ji", x),
        lambda x: torch.einsum("ii->i", x[:, :2]),
        lambda x: torch.broadcast_tensors(torch.ones(2, 3), x)[1],
        lambda x: torch.atleast_3d(x),
        lambda x: x.sum_to_size(2, 3),
        lambda x: x.unbind(1)[1],
        lambda x: F.dropout(x, training=False),
    ],
)
def test_a_write_reaches_views_and_spares_copies(take):
    def function(x):
        x = x * 2
        y = take(x)
        y += 1
        before = x * 1
        x.mul_(3)
        return before, y * 1

    matches(function, 2, 3)


@pytest.mark.parametrize("make", [torch.empty, lambda *shape: torch.ones(shape).new_empty(shape)])
def test_an_empty_tensor_filled_row_by_row(make):
    def function(x):
        out = make(3, 4)
        for row in range(3):
            out[row] = x * (row + 1)
        return out

    torch.use_deterministic_algorithms(True)  # Fills empty tensors with NaN.
    try:
        matches(function, 4)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a - b).float(),
        lambda a, b: a * b * b * b,
        lambda a, b: -a,
        lambda a, b: (a.long() * 100).to(torch.uint8),
        lambda a, b: a.cumsum(0, dtype=torch.uint8) * 20,
    ],
)
def test_an_integer_that_could_wrap_is_refused(function):
    a = torch.ones(2, dtype=torch.uint8)
    assert "may leave the range of torch.uint8" in refusal(function, a, a, ranges=(0, 10))


def test_integers_that_cannot_wrap_match():
    a, b = torch.tensor([[1, 10], [3, 7]], dtype=torch.uint8)
    assert_matches_torch(lambda a, b: (a * b + 100, a.int() - b, a.float() - b), a, b, ranges=(0, 10))


def test_a_public_integer_counts_with_its_range():
    a = torch.tensor([1, 10], dtype=torch.int32)
    assert_matches_torch(torch.add, a, a, ranges=(0, 10), public=[1])


def test_a_remote_bound_leaves_the_data_whole():
    matches(lambda x: (x.clamp(min=torch.finfo().min), x.clamp(-1e20, 1e20), x.clamp(max=1e30)), 4)


def test_only_the_upper_bound_of_a_clamp_is_encrypted():
    def function(x, w):
        return TENTHS.clamp(TENTHS.flip(0), x), w.clamp(TENTHS, x)

    assert_matches_torch(function, torch.rand(4), torch.rand(4), ranges=(0, 1), public=[1])


def test_cosine_similarity_of_scalars():
    assert_matches_torch(lambda x: F.cosine_similarity(x, torch.tensor(-2.0), 0), torch.tensor(1.5), ranges=(1, 2))


def test_a_number_stored_in_integers_is_truncated():
    mask = torch.tensor([True, False, True])

    def function(x, flags):
        filled = x.masked_fill(mask, 2.7), x.masked_fill(flags, torch.tensor(-2.7)), F.pad(x, (1, 0), value=2.7)
        logic = flags.masked_fill(~mask, 2.7), flags + mask, flags * mask, torch.add(flags, mask, alpha=False)
        return [each.float() for each in (*filled, *logic, x.clone().fill_(2.7))]

    assert_matches_torch(function, torch.tensor([1, 4, 5]), torch.tensor([True, False, False]), ranges=(0, 5))


def test_a_client_accepts_only_what_the_dtype_holds():
    pixels = torch.randint(256, (16, 8), dtype=torch.uint8)
    client = rl.build(lambda x: x / 255, pixels[0], calibration=pixels, security=None).new_client()
    with pytest.raises(rl.InputError, match=r"\[0, 255\]"):
        client.encrypt(torch.full((8,), 256))


@pytest.mark.parametrize("options", [{"calibration": torch.arange(12).reshape(4, 3) % 10}, {"ranges": (-5, 20)}])
def test_an_index_outside_an_embedding_is_refused_at_encrypt(options):
    circuit = rl.build(nn.Embedding(10, 8), torch.zeros(3, dtype=torch.int64), security=None, **options)
    for index in (10, -1):
        with pytest.raises(rl.InputError, match=r"\[0, 9\]"):
            circuit.new_client().encrypt(torch.tensor([0, index, 9]))


def test_an_embedding_takes_indices_that_calibration_lacks():
    assert_matches_torch(nn.Embedding(20, 8), torch.tensor([19, 0, 16]), calibration=torch.arange(15).reshape(5, 3))


def test_each_column_of_indices_has_the_range_of_its_table():
    small, large = nn.Embedding(3, 2), nn.Embedding(8, 2)
    calibration = torch.randint(1, 3, (8, 2, 2))
    circuit = assert_matches_torch(
        lambda x: small(x[:, 0]) + large(x[:, 1] - 1), torch.tensor([[0, 8], [2, 1]]), calibration=calibration
    )
    for row in ([3, 1], [0, 0], [0, 9]):
        with pytest.raises(rl.InputError, match="outside the accepted range"):
            circuit.new_client().encrypt(torch.tensor([row, [0, 1]]))


@pytest.mark.parametrize("function", [lambda x: x.floor().add_(1), lambda x: x.floor()[0].mul_(x[1])])
def test_a_write_to_a_refused_value_names_the_refusal(function):
    assert "floor is not supported" in refusal(function, torch.zeros(2, 3))


def test_an_assertion_of_a_library_is_no_branch():
    net = nn.Linear(3, 3)
    matches(lambda x: torch.distributions.Normal(net(x), 0.5).log_prob(x), 2, 3)


GRAPH = (torch.eye(5) + torch.eye(5).roll(1, 0) * 2).to_sparse()
with warnings.catch_warnings(action="ignore"):
    COMPRESSED = GRAPH.to_sparse_csr()
SYSTEM = torch.eye(5) * 3 + torch.linspace(-1, 1, 25).reshape(5, 5)


def low_pass(x):
    spectrum = torch.fft.rfft(x)
    spectrum[:, 3:] = 0
    spectrum[0] = spectrum[1] * 1j
    return torch.fft.irfft(spectrum)


LINEAR = {
    "low pass": low_pass,
    "sparse.mm": lambda x: torch.sparse.mm(GRAPH, x),
    "sparse @": lambda x: GRAPH @ x,
    "compressed": lambda x: COMPRESSED @ x,
    "solve": lambda x: torch.linalg.solve(SYSTEM, x),
    "cholesky_solve": lambda x: torch.cholesky_solve(x, SYSTEM.tril()),
    "power spectrum": lambda x: torch.fft.rfft(x).abs() ** 2,
    "parts": lambda x: (z := torch.fft.rfft(x)).real ** 2 + z.imag**2,
    "conjugate": lambda x: ((z := torch.fft.fft2(x)) * z.conj()).real,
    "filter": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.tensor([1, 0.5j, 2 - 1j, 0, 1])),
    "convolution": lambda x: torch.fft.irfft(torch.fft.rfft(x[0]) * torch.fft.rfft(x[1])),
    "antialias": lambda x: F.interpolate(x[None, None], (3, 3), mode="bilinear", antialias=True),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_call_works_whatever_its_name(name):
    matches(LINEAR[name], 5, 8)


@torch.library.custom_op("semantics::bend", mutates_args=())
def bend(x: torch.Tensor, at: float) -> torch.Tensor:
    return (x.flip(0) * 3 + 1).clamp(max=at)


bend.register_fake(lambda x, at: torch.empty_like(x))


def test_an_unknown_call_works_if_and_only_if_it_is_linear():
    matches(lambda x: bend(x, float("inf")), 4)
    assert "bend is not supported" in refusal(lambda x: bend(x, 1e9), torch.zeros(4))
    assert "linalg_solve is not supported" in refusal(lambda x: torch.linalg.solve(x, SYSTEM), torch.eye(5))
    assert "returns complex numbers" in refusal(torch.fft.fft, torch.zeros(4))


def test_a_linear_call_keeps_rows_apart():
    circuit = matches(lambda x: torch.fft.rfft(x).real, 2, 8)
    x = torch.rand(7, 8)
    torch.testing.assert_close(run(circuit, x), torch.fft.rfft(x).real, atol=8e-3, rtol=0)


def test_threads_build_one_model_at_once():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Softsign(), nn.Linear(4, 2)), torch.rand(2, 4)
    with ThreadPoolExecutor(3) as pool:
        circuits = list(pool.map(lambda _: rl.build(model, x, ranges=(0, 1), security=None), range(3)))
    for circuit in circuits:
        torch.testing.assert_close(run(circuit, x), model(x).detach(), atol=2e-3, rtol=0)
