import re
from functools import cache
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from ringloom import jit
from ringloom.cli import app, execute
from ringloom.compile.frontends.model.capture import capture_circuit
from ringloom.compile.pass_text import built_in_passes
from ringloom.support.errors import RingloomError

SAMPLE = Path(__file__).parents[1] / "ir" / "samples" / "fhelium_captured.mlir"
LOWERED = jit.default_pipeline().run(jit.load(SAMPLE)).program.to_text()


def opt(*arguments, **options):
    return CliRunner().invoke(app, ["opt", *map(str, arguments)], catch_exceptions=False, **options)


def test_a_file_and_standard_input_give_the_same():
    assert opt(SAMPLE, "-p", "default").stdout == LOWERED
    first, *rest = jit.default_pipeline().names
    assert opt("-p", first, "-p", ", ".join(rest), input=SAMPLE.read_text()).stdout == LOWERED
    assert opt("-", input=LOWERED).stdout == LOWERED


def test_options_reach_the_pass():
    passes = "lower-semantic-to-logical,insert-plaintext-preparation,lower-logical-to-ckks"
    assert "obligations" in opt(SAMPLE, "-p", passes).stdout
    assert "obligations" not in opt(SAMPLE, "-p", passes + "{obligations=false}").stdout


def test_the_list_has_every_pass_with_its_options():
    listing = opt("--list").stdout
    assert all(re.search(rf"^{name}(\{{.*\}})?\n    \S", listing, re.MULTILINE) for name in built_in_passes())
    assert "unroll-loops{budget=32}" in listing


def test_steps_and_times_go_to_standard_error():
    result = opt(SAMPLE, "-p", "default", "--print-after-all", "--timing")
    assert result.stdout == LOWERED
    assert tuple(re.findall(r"// after (\S+)", result.stderr)) == jit.default_pipeline().names
    assert re.search(r"\d\.\d+ s  insert-rescale  matched=2 transformed=2 inserted=2", result.stderr)


def test_the_output_is_text_or_a_picture(tmp_path):
    opt(SAMPLE, "-p", "default", "-o", tmp_path / "f.mlir")
    assert (tmp_path / "f.mlir").read_text() == LOWERED
    opt(tmp_path / "f.mlir", "--config", "log_n=13, max_depth=2", "-o", tmp_path / "f.svg")
    assert "depth 2, scale 2^40" in (tmp_path / "f.svg").read_text()


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("late-rescal", "Did you mean late-rescale?"),
        ("unroll-loops{size=3}", "has no option 'size'"),
        ("unroll-loops{budget=many}", "must be of type int"),
        ("resolve-tensor-facts{keys=3}", "must be of type"),
        ("unroll-loops{budget=3", "Expected the name of a pass"),
    ],
)
def test_a_wrong_call_has_status_2(passes, message):
    result = opt(SAMPLE, "-p", passes)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(("name", "message"), [("bad.mlir", "bad.mlir:2:3: "), ("absent.mlir", "absent.mlir")])
def test_a_bad_file_has_status_1_and_one_message(name, message, tmp_path, capsys):
    (tmp_path / "bad.mlir").write_text("func.func @f() {\n  ?")
    with pytest.raises(SystemExit, match="1"):
        execute(["opt", str(tmp_path / name)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", built_in_passes())
def test_any_pass_runs_on_a_slot_program_or_says_what_it_needs(name):
    try:
        text = opt(SAMPLE, "-p", name).stdout
    except RingloomError as error:
        assert len(str(error).split()) > 8
    else:
        assert jit.parse(text).functions


@pytest.mark.parametrize("name", built_in_passes())
def test_a_pass_that_lacks_materials_gives_one_message(name):
    try:
        opt("-p", name, input=tensor_program())
    except RingloomError as error:
        assert "\n" not in str(error) or name.startswith("validate")
        assert name != "merge-linear-maps" or "merge-linear-maps needs the data of the material" in str(error)
    else:
        assert name != "merge-linear-maps"


@cache
def tensor_program():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Tanh())
    return capture_circuit(model, torch.zeros(4), ranges=(-1, 1)).program.to_text()
