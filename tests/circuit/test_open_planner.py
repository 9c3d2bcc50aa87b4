"""The stages of `build`, one by one: saved and resumed, and replaced from outside the package."""

import ast
import pkgutil
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import ringloom as rl
from examples import custom_approximation, custom_bootstrap, custom_placement, planned_operation
from ringloom import compile as fc
from ringloom import ir
from ringloom.ckks.layout import Layout
from ringloom.cli import app
from tests.circuit.running import assert_within, run
from tests.compile.packing.maps import random_layout

PASSES = fc.default_circuit_pipeline().passes
NAMES = fc.default_circuit_pipeline().names
torch.manual_seed(0)
MODEL = nn.Sequential(nn.Conv1d(2, 3, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3), nn.Softmax(-1)).eval()
SAMPLES = torch.randn(24, 2, 9)


@pytest.fixture(scope="module")
def stages():
    """The compilation before each pass, and after the last."""
    found = [fc.capture_model(MODEL, SAMPLES[:2], calibration=SAMPLES, security=None, tolerance=1e-2)]
    fc.default_circuit_pipeline().run(found[0], observer=found.append)
    return found


@pytest.fixture(scope="module")
def built():
    return rl.build(MODEL, SAMPLES[:2], calibration=SAMPLES, security=None, tolerance=1e-2).to_bytes()


def test_the_three_steps_are_build(stages, built):
    assert rl.Circuit.from_compilation(stages[-1]).to_bytes() == built


@pytest.mark.parametrize("done", range(len(PASSES) + 1))
def test_a_compilation_saved_after_any_pass_gives_the_same_circuit(done, built):
    captured = fc.capture_model(MODEL, SAMPLES[:2], calibration=SAMPLES, security=None, tolerance=1e-2)
    resumed = rl.from_bytes(fc.Pipeline(PASSES[:done]).run(captured).to_bytes())
    assert rl.Circuit.from_compilation(fc.Pipeline(PASSES[done:]).run(resumed)).to_bytes() == built


def test_other_processes_resume_through_opt(tmp_path, built):
    captured, cut = tmp_path / "captured", NAMES.index("pack")
    fc.capture_model(MODEL, SAMPLES[:2], calibration=SAMPLES, security=None, tolerance=1e-2).save(captured)
    for source, names, target in (("captured", NAMES[:cut], "half"), ("half", NAMES[cut:], "whole")):
        command = [sys.executable, "-m", "ringloom", "opt", tmp_path / source, "-p", ",".join(names)]
        subprocess.run([*command, "-o", tmp_path / target], check=True)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    assert rl.Circuit.from_compilation(rl.load(tmp_path / "whole")).to_bytes() == built

    runner = CliRunner()
    assert 'layout = "' in runner.invoke(app, ["opt", str(tmp_path / "half"), "-p", "pack"]).stdout
    assert re.search(r"holds samples +yes", runner.invoke(app, ["inspect", str(tmp_path / "half")]).stdout)


def test_a_resumed_compilation_keeps_to_its_interface():
    first = rl.build(nn.Linear(6, 2), torch.zeros(1, 6), ranges=(-1, 1), security=None)
    model, x = nn.Linear(6, 2), torch.rand(1, 6)
    captured = fc.capture_model(model, x, ranges=(-1, 1), interface=first.interface, security=None)
    second = rl.Circuit.from_compilation(fc.default_circuit_pipeline().run(rl.from_bytes(captured.to_bytes())))
    client = first.new_client()
    assert_within(client.decrypt(second.server(client.evaluation_keys)(client.encrypt(x))), model(x).detach(), 1e-2)


def test_a_pipeline_of_the_released_passes_alone_still_builds():
    pipeline = fc.Pipeline(tuple(step for step in PASSES if step.name != "pack"))
    x = torch.rand(5)
    assert_within(run(rl.build(torch.sigmoid, x, ranges=(0, 1), security=None, pipeline=pipeline), x), x.sigmoid())


def test_a_circuit_keeps_no_record_and_no_sample(stages):
    circuit = rl.Circuit.from_compilation(stages[-1])
    assert "ringloom.calibration" in stages[-1].program.to_text()
    assert "ringloom.calibration" not in circuit.program.to_text()
    assert SAMPLES[5].numpy().tobytes() in stages[-1].to_bytes()
    assert SAMPLES[5].numpy().tobytes() not in circuit.to_bytes()


def test_passes_out_of_order_say_what_is_missing():
    captured = fc.capture_model(torch.sigmoid, torch.zeros(3), ranges=(0, 1), security=None)
    with pytest.raises(fc.PassError, match="no levels yet"):
        rl.Circuit.from_compilation(captured)
    with pytest.raises(fc.PassError, match=r"no ringloom\.parameters"):
        fc.Pipeline((fc.AssignLevelsPass(),)).run(captured)


@pytest.mark.parametrize("seed", range(20))
def test_a_layout_parses_from_its_text(seed):
    import numpy as np

    layout = random_layout(np.random.default_rng(seed), (3, 1, 17, 6), 64)
    assert Layout.parse(str(layout), layout.shape, layout.gather) == layout
    with pytest.raises(rl.FormatError):
        Layout.parse(str(layout), (5, 7))


@pytest.mark.parametrize("example", [custom_placement, custom_bootstrap, custom_approximation, planned_operation])
def test_an_example_uses_public_names_only(example):
    public = set((Path(__file__).parents[1] / "public_names.txt").read_text().split())
    homes, tree = (
        {"rl": "ringloom", "fc": "ringloom.compile", "ir": "ringloom.ir"},
        ast.parse(Path(example.__file__).read_text()),
    )
    names = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") in homes]
    assert {f"{homes[node.value.id]}.{node.attr}" for node in names} <= public
    assert {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and "ringloom" in n.module} == {
        "ringloom"
    }
    assert all(map(pkgutil.resolve_name, public))


def test_a_placement_of_ones_own_is_kept(capsys):
    custom_placement.main()
    assert re.search(r"Late placement: 2 bootstraps, back to the depths \[1, 1\]", capsys.readouterr().out)


def test_the_search_prices_parameters_with_the_stages_that_it_is_given():
    seen = []

    class Note:
        name = "note"

        def run(self, compilation):
            seen.append(compilation.workspace[rl.CkksConfig])
            assert "layout" in ir.state_of(compilation.program.function().args[0])
            return fc.PassResult.unchanged(compilation.program)

    search = fc.SelectParametersPass((fc.PackPass(), Note()))
    pipeline = fc.default_circuit_pipeline().replace("select-parameters", search)
    assert rl.build(torch.sigmoid, torch.zeros(3), ranges=(0, 1), pipeline=pipeline).config in seen


def test_an_approximation_of_ones_own_is_held_to_the_function(capsys):
    custom_approximation.main()
    assert "too few squarings: The program departs from the function after the pass 'exp-by" in capsys.readouterr().out


def test_an_operation_of_ones_own_is_planned_around(capsys):
    planned_operation.main()
    assert "Depth 4," in capsys.readouterr().out

    def thrice(x):
        return planned_operation.smoothstep(planned_operation.smoothstep(planned_operation.smoothstep(x)))

    *samples, x = torch.rand(33, 40)
    config = rl.CkksConfig.for_bootstrapping(8, security=None, max_depth=4)
    circuit = rl.build(thrice, x, calibration=samples, config=config)
    assert (circuit.report().depth, circuit.report().bootstraps) == (6, 1)
    assert_within(run(rl.from_bytes(circuit.to_bytes()), x), thrice(x))


def test_a_wrong_lowering_of_ones_own_is_caught():
    @torch.library.custom_op("example::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(torch.empty_like)
    squares = {"lower": lambda op, recipe, xs: [recipe.multiply(x, x) for x in xs]}
    ir.define_operation("example.cube", "encrypted -> encrypted", "x³", evaluate=lambda op, x: x**3, **squares)
    with pytest.raises(rl.PlanningError, match=r"departs .* 'assign-levels'"):
        rl.build(lambda x: cube(x), torch.zeros(4), calibration=torch.rand(9, 4), security=None)
