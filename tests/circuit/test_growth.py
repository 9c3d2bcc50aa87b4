"""What a build of a table computes and keeps, counted in elements and bytes."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ringloom as rl
from ringloom.ckks.layout import Layout
from ringloom.compile.analysis.bounds import Ranges
from ringloom.compile.analysis.columns import tightened
from ringloom.compile.analysis.evaluate import Evaluator
from ringloom.compile.analysis.runs import CalibrationRuns
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.tensor import records
from ringloom.compile.tensor.request import Calibration
from ringloom.compile.tensor.values import encrypted_values, returned, shape_of
from tests.compile.tensor.clear import assert_close, depth, prepare


@pytest.fixture
def run_sizes(monkeypatch):
    """The shape of the first input in each run of a program, which starts with the number of samples."""
    shapes, run = [], Evaluator.run

    def noting(evaluator, inputs, *rest):
        shapes.append(inputs[0].shape)
        return run(evaluator, inputs, *rest)

    monkeypatch.setattr(Evaluator, "run", noting)
    return shapes


def table(rows, categories):
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(rows, 5, generator=generator, dtype=torch.float64)
    return numbers, F.one_hot(torch.arange(rows) % categories, categories).bool()


def regression(categories):
    weights = torch.randn(1, 5 + categories, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return lambda numbers, flags: F.linear(torch.cat([numbers * torch.arange(1, 6) - 1, flags], 1), weights)


def test_the_noisy_copies_of_a_large_example_run_in_pieces(run_sizes):
    rl.build(nn.Linear(30, 1), torch.rand(300, 30), ranges=(0, 1), security=None)
    assert max(shape.numel() for shape in run_sizes) <= 2**19


def test_boolean_samples_stay_boolean_and_fill_the_last_batch_from_the_first_rows():
    numbers, flags = table(10, 7)
    entries = [(numbers[part], flags[part]) for part in (slice(1), slice(1, 10))]
    compilation = capture_circuit(regression(7), (numbers[:4], flags[:4]), calibration=entries)
    kept = records.read(compilation, Calibration).typical.inputs[1]
    assert kept.dtype == torch.bool
    assert torch.equal(kept.flatten(0, 1), torch.cat([flags, flags[:2]]))


@pytest.mark.parametrize("categories", [40, 1500])
def test_a_regression_on_joined_columns_takes_one_level_and_makes_no_wide_value(categories):
    numbers, flags = table(64, categories)
    function, example = regression(categories), (numbers[:8], flags[:8])
    compilation = prepare(function, example, calibration=(numbers, flags))
    assert_close(compilation, function, *example)
    block = compilation.program.function().body.block
    assert {shape_of(value) for value in encrypted_values(block) if value.owner is not block} == {(8, 1)}
    assert depth(compilation) == 1


def test_proven_bounds_are_not_written_out_for_each_row():
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))
    ranges = Ranges(capture_circuit(model, torch.rand(50, 6), calibration=torch.rand(50, 6)))
    assert max(bound.numel() for interval in ranges.proven.values() for bound in interval) <= 6


def test_a_column_that_one_sample_bears_is_tried_on_no_other(run_sizes):
    samples = torch.rand(20, 40) * torch.tensor([1000.0] + [100.0] * 39)
    compilation = capture_circuit(nn.Linear(40, 1), samples[:1], calibration=samples)
    runs = CalibrationRuns(compilation)
    run_sizes.clear()
    tightened(runs, {returned(compilation.program.function())[0]: (-1e9, 1e9)})
    # Each end of each column has two margins that are narrower than the table's range.
    assert 0 < sum(shape[0] for shape in run_sizes) <= 40 * 2 * 2


def test_a_circuit_that_is_dropped_leaves_no_large_array_behind():
    def build_and_call():
        rows = torch.rand(1500, 8)
        circuit = rl.build(lambda x: (x * x).sum(1), rows, calibration=rows, security=None)
        client = circuit.new_client()
        client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(rows)))

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        build_and_call()
        gc.collect()
        in_cycles = [x.nbytes for x in gc.get_referents(*gc.garbage) if type(x) in (np.ndarray, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert sum(in_cycles) < 8 * 1500
    gc.collect()
    layouts = [x for x in gc.get_objects() if type(x) is Layout and x.shape == (1500, 8)]
    assert not any(isinstance(table, np.ndarray) for layout in layouts for table in vars(layout).values())
