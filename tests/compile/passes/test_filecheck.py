"""Runs each file of `filecheck/` as its RUN line says, within this process."""

import shlex
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from typer.testing import CliRunner

from ringloom.cli import app

FILES = sorted((Path(__file__).parent / "filecheck").glob("*.mlir"))


def matches(path, text, folder):
    (folder / "output").write_text(text)
    return (
        Matcher.from_opts(parse_argv_options(["filecheck", str(path), "--input-file", str(folder / "output")])).run()
        == 0
    )


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_pass(path, tmp_path):
    command = path.read_text().partition("\n")[0].removeprefix("// RUN: ringloom ").removesuffix(" | filecheck %s")
    arguments = [str(path) if word == "%s" else word for word in shlex.split(command)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert matches(path, result.stdout, tmp_path), result.stdout


def test_the_checks_can_fail(tmp_path):
    path = next(path for path in FILES if path.stem == "merge_rotations")
    assert not matches(path, CliRunner().invoke(app, ["opt", str(path)]).stdout, tmp_path)
