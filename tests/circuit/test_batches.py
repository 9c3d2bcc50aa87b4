import pytest
import torch
from torch import nn

import ringloom as rl
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.packing.pack import PackPass
from ringloom.compile.pipelines.circuit import tensor_passes
from ringloom.compile.tensor import records
from ringloom.compile.tensor.signature import Signature
from ringloom.pipeline import Pipeline

MODEL = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(2, 3)).eval()


def proved(function, *example, public=()):
    captured = capture_circuit(function, example, ranges=(-1, 1), public=public)
    return records.read(Pipeline([*tensor_passes(), PackPass(64)]).run(captured), Signature).rows


@pytest.mark.parametrize("rows", [1, 3, 4])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (MODEL, (0,)),
        (lambda x: (x * x).sum(1), (0,)),
        (
            lambda x: (x.T.reshape(-1, 1) ** 2 * torch.arange(4.0).repeat_interleave(len(x))[:, None]).view(4, -1).T,
            (0,),
        ),
        (lambda x: (x.T.reshape(-1) ** 2 * torch.arange(4.0 * len(x))).view(4, -1).T, ()),
        (lambda x: (x.T.reshape(-1) * x.reshape(-1)).view(-1, 4), ()),
        (lambda x: (x.T.reshape(-1) ** 2).view(-1, 4), ()),
        (lambda x: x + x.mean(0), ()),
        (lambda x: x.log_softmax(0), ()),
        (lambda x: x.cumsum(0), ()),
        (lambda x: x.flip(0), ()),
        (lambda x: x / len(x), ()),
        (lambda x: x.sum(0, keepdim=True), ()),
        (lambda x: x * (1 + torch.arange(len(x)))[:, None], ()),
    ],
)
def test_other_row_counts_are_allowed_only_where_they_give_the_same_rows(function, expected, rows):
    assert proved(function, torch.zeros(rows, 4)) == expected


def test_a_function_of_a_fixed_batch_is_judged_by_its_program():
    assert proved(lambda x: x.view(2, 2, 2).sum(1), torch.zeros(2, 4)) == (0,)
    assert proved(lambda x: x.view(1, 2, 2).sum(1), torch.zeros(1, 4)) == ()


class Centre(nn.Module):
    def forward(self, x):
        return x + x.mean(0)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_exported_program_is_asked_again_too(rows):
    x = torch.zeros(rows, 4)
    assert proved(torch.export.export(MODEL, (x,)), x) == (0,)
    assert proved(torch.export.export(Centre(), (x,)), x) == ()


@pytest.mark.parametrize("rows", [1, 2])
def test_public_rows_follow_the_encrypted_ones_and_weights_do_not(rows):
    example = torch.zeros(rows, 4), torch.zeros(rows, 4), torch.zeros(4)
    assert proved(lambda x, p, w: x * p * w, *example, public=[1]) == (0, 1)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) <= 1000 else x * 3,
        lambda x: x * 2 if x.shape[0] != 77 else x * 3,
        lambda x: x * 2 if (x.size(0) + 1) % 64 else x * 3,
        lambda x: x * 2 if x.numel() < 10**9 else x * 3,
        lambda x: x * min(len(x) // 500 + 1, 2),
        lambda x: x * 2 if len(x) < 20 or len(x) < 500 else x * 3,
        lambda x: x * 2 if len(x) / 1000 <= 1 else x * 3,
        lambda x: torch.cat([x[:1000] * 2, x[1000:] * 3]),
    ],
    ids=["len", "shape", "size", "numel", "min", "nested", "quotient", "slice"],
)
def test_a_branch_on_the_number_of_rows_keeps_a_circuit_to_its_example(function, rows):
    circuit = rl.build(function, torch.rand(rows, 3), ranges=(0, 1), security=None)
    with pytest.raises(rl.InputError, match="depends on their number"):
        circuit.simulate(torch.rand(1001, 3))


def test_a_branch_that_changes_nothing_leaves_the_rows_free():
    def function(x):
        assert 0 < len(x) <= 10**6 and x.shape[1] < 10**7
        return torch.cat([part * 2 for part in x.split(100)]) if len(x) > 100 else x.view(len(x), -1) * 2

    x = torch.rand(1001, 22)
    assert torch.allclose(rl.build(function, x[:4], ranges=(0, 1), security=None).simulate(x), 2 * x, atol=2e-3)
