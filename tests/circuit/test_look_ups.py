"""Indices that come from the inputs, against PyTorch on inputs that the calibration did not see."""

import pytest
import torch
import torch.nn.functional as F

import ringloom as rl
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.tensor import records
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.dialects.tensor import FunctionOp
from tests.circuit.running import assert_within, run
from tests.compile.tensor import clear

TABLE = torch.randn(5, 6, 7, generator=torch.Generator().manual_seed(0))
COLUMNS = torch.tensor([True, False, True, True, False, False])
CALLS = {
    "rows": lambda table, ids: table[ids],
    "numbers": lambda table, ids: table[:, 0, 0][ids],
    "a middle axis": lambda table, ids: table[:, ids],
    "two indices": lambda table, ids: table[ids[:, :1], ids[:1]],
    "two indices apart": lambda table, ids: table[ids[0], :, ids[1]],
    "beside a constant": lambda table, ids: table[torch.arange(3), ids],
    "after a constant mask": lambda table, ids: table[:, COLUMNS, ids[0]],
    "index_select": lambda table, ids: table.index_select(-1, ids[1]),
    "gather": lambda table, ids: table.gather(1, ids[:, :, None].expand(2, 3, 4)),
    "take": lambda table, ids: table.take(ids),
    "take_along_dim": lambda table, ids: table[:2, :1].take_along_dim(ids[:, None], 2),
    "broadcast": lambda table, ids: table[:2].take_along_dim(ids[:, None], 2),
    "embedding": lambda table, ids: F.embedding(ids, table[0]),
    "from the end": lambda table, ids: table[ids - 3],
    "computed": lambda table, ids: table[ids[0] - ids[1]],
    "counted": lambda table, ids: table[(ids > 1).cumsum(1) + 1],
    "looked up": lambda table, ids: table[torch.tensor([4, -1, 0, 2, 2])[ids]],
}


def draw(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.rand(TABLE.shape, generator=generator), torch.randint(5, (2, 3), generator=generator))
        for _ in range(count)
    ]


@pytest.mark.parametrize("secret", ["ids", *(pytest.param(each, marks=pytest.mark.slow) for each in ("table", "both"))])
@pytest.mark.parametrize("name", CALLS)
def test_a_look_up(name, secret):
    def function(x, ids):
        return CALLS[name](TABLE if secret == "ids" else x, ids)

    compilation = capture_circuit(function, draw(1, 0)[0], calibration=draw(4, 1), public=[1] * (secret == "table"))
    for inputs in draw(4, 2):
        assert torch.allclose(clear.run(compilation, *inputs)[0].float(), function(*inputs), atol=1e-6)


def test_a_table_takes_every_valid_id_under_encryption_and_no_other():
    ids = torch.tensor([[0, 4, 3], [1, 2, 4]])
    circuit = rl.build(lambda ids: TABLE[ids], ids[:1], calibration=ids % 2, security=None)
    assert_within(run(circuit, ids), TABLE[ids])
    for wrong in (ids + 1, ids - 1):
        with pytest.raises(rl.InputError, match="outside"):
            circuit.new_client().encrypt(wrong)


@pytest.mark.parametrize("options", [{"ranges": (-5, 4)}, {"calibration": torch.tensor([[-1, 0]])}])
def test_negative_ids_count_from_the_end_where_the_build_has_some(options):
    ids = torch.arange(-5, 5).view(5, 2)
    assert_within(run(rl.build(lambda ids: TABLE[ids], ids[:1], security=None, **options), ids), TABLE[ids])


def test_an_index_that_also_masks_takes_only_zeros_and_ones():
    def function(ids):
        return (TABLE[:, 0, 0][ids] + (1 - ids) * -1e9).softmax(-1)

    ids = torch.tensor([[1, 0], [0, 1], [1, 1]])
    argument = records.read(capture_circuit(function, ids[:1], calibration=ids), Signature).arguments[0]
    assert [end.item() for end in argument.ends] == [0, 1]


@pytest.mark.parametrize("words", [300, 5000])
def test_a_function_of_an_id_is_one_more_look_up(words):
    table = torch.rand(words)

    def function(ids):
        return table[ids] * (ids != 1) + (ids[:, :1] <= 7)

    compilation = capture_circuit(function, torch.zeros(1, 3).long(), calibration=torch.randint(words, (8, 3)))
    assert not clear.operations(compilation, FunctionOp)
    for ids in torch.tensor([[[0, 1, 2]], [[7, words - 1, 1]], [[8, 1, 1]]]):
        assert torch.allclose(clear.run(compilation, ids)[0].float(), function(ids))
