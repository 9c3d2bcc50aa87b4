"""The examples of extensions run, and use public names only."""

import ast
import runpy
from pathlib import Path

import pytest

import ringloom as rl
from ringloom import ir, jit

EXAMPLES = Path(__file__).parents[2] / "examples"
PACKAGES = {"rl": rl, "ir": ir, "jit": jit}


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("custom_pass", "(1, 2, 3, 4, 5, 6, 7) without the pass, (1, 2, 4) with it"),
        ("custom_operation", "Bind a handler"),
    ],
)
def test_example(name, printed, capsys):
    path = EXAMPLES / f"{name}.py"
    runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    assert printed in output
    assert "unused" not in output
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in PACKAGES:
            assert node.attr in PACKAGES[node.value.id].__all__
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("ringloom."))
