"""Installs into a fresh environment outside the checkout, with declared dependencies only, and runs the README."""

import os
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


def wheel(folder):
    """By way of the source archive, so that both are complete."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_runs_from_an_installed_copy(environment, tmp_path, source):
    python = environment / "bin" / "python"
    run(python, "-m", "pip", "uninstall", "-q", "-y", "ringloom", cwd=tmp_path)
    run(python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", source(tmp_path), cwd=tmp_path)
    assert run(python, "-c", "import ringloom; print(ringloom.__file__)", cwd=tmp_path).startswith(str(environment))
    assert "code path" in run(environment / "bin" / "ringloom", "info", cwd=tmp_path)

    example = "\n".join(blocks(ROOT / "README.md"))
    assert "decrypt" in example
    (tmp_path / "example.py").write_text(example)
    run(python, "example.py", cwd=tmp_path)
