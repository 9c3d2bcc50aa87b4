import json
import pickle

import numpy as np
import pytest

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.layout import IndexBit, Layout
from ringloom.storage.fields import Fields
from ringloom.support.errors import FormatError
from tests.compile.packing.maps import random_layout

WINDOWS = Layout((3,), (2, 2), (IndexBit(1, 0), IndexBit(0, 0)), ((-1, 0, 1, 2),))


def read(description):
    return Layout.from_json(Fields(json.loads(json.dumps(description)), "layout"))


def test_a_small_tensor_repeats_and_a_large_one_is_cut():
    assert Layout.row_major((3,), 8).pack([1, 2, 3], 8).tolist() == [[1, 2, 3, 0, 1, 2, 3, 0]]
    assert Layout.row_major((5,), 2).pack([1, 2, 3, 4, 5]).tolist() == [[1, 2], [3, 4], [5, 0]]


def test_each_kind_of_bit():
    layout = Layout((2, 2), (2, 2), ("copy", "gap", IndexBit(0, 0)))
    assert layout.pack([[1, 2], [3, 4]]).tolist() == [[1, 1, 0, 0, 3, 3, 0, 0], [2, 2, 0, 0, 4, 4, 0, 0]]
    assert str(layout) == "2x2[a0 gap*2 copy*2] in 2"


def test_a_gather_pads_and_picks():
    assert WINDOWS.pack([5, 6, 7]).tolist() == [[0, 5, 6, 7]]
    assert WINDOWS.unpack([[9, 5, 6, 7]]).tolist() == [5, 6, 7]


@pytest.mark.parametrize("shape", [(), (1,), (17,), (3, 1, 5), (4, 6, 2)], ids=str)
def test_random_layouts_round_trip_with_no_empty_ciphertext(shape):
    rng = np.random.default_rng(0)
    for _ in range(30):
        layout, values = random_layout(rng, shape, 16), rng.normal(size=(2, *shape))
        packed = layout.pack(values, 16)
        assert packed.shape == (2, layout.count, 16)
        assert packed.any(-1).all()
        assert np.array_equal(layout.unpack(packed), values)
        assert read(layout.to_json()) == pickle.loads(pickle.dumps(layout)) == layout


@pytest.mark.parametrize(
    "change",
    [
        {"view": [5]},
        {"shape": [0]},
        {"bits": [[0, 0], [0, 0]]},
        {"bits": [[2, 0]]},
        {"bits": [[0, 1]]},
        {"bits": ["junk"]},
        {"bits": ["gap"] * 17},
        {"gather": [[0, 1, 2, 3]]},
        {"gather": [None, None]},
        {"shape": [2**30], "view": [2**30], "gather": [], "bits": ["gap"] * 16},
    ],
    ids=str,
)
def test_a_wrong_description_is_refused(change):
    assert read(WINDOWS.to_json()) == WINDOWS
    with pytest.raises(FormatError, match="layout"):
        read(WINDOWS.to_json() | change)


@pytest.mark.parametrize("shape", [(3, 5, 7), (9000, 3), (2, 1, 70_000)])
def test_the_positions_of_some_elements_are_those_among_all(shape):
    rng = np.random.default_rng(0)
    layout, elements = random_layout(rng, shape, 256), rng.integers(np.prod(shape), size=500)
    np.testing.assert_array_equal(layout.positions_of(elements), layout.positions()[elements])


def test_a_block_matrix_follows_its_equation():
    values, codes = np.array([[2.0, 3.0], [5.0, 0.0]]), np.array([[0, 1, 1, 0], [0, 0, 1, 1]], np.uint8)
    matrix = BlockMatrix(2, 1, np.array([[0, 0, 0, 0, 0], [0, 2, 1, -1, 1]]), values, codes)
    x = np.arange(16.0).reshape(2, 8)
    expected = np.tile([2, 3, 3, 2], 2) * x[0] + np.roll(np.tile([5, 5, 0, 0], 2) * np.roll(x[1], -1), 2)
    assert np.array_equal(BlockMatrix.from_tensors(matrix.to_tensors()).apply(x), [expected])
    assert (matrix.shifts, matrix.counts) == ({2, -1}, (1, 1, 2))
