"""Installs into a fresh environment outside the checkout, with declared dependencies only, and uses what it got."""

import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch

import ringloom as rl
from benchmarks.service import size
from benchmarks.service_process import serving
from tests.test_docs import ROOT, blocks

CLIENT = "packages/client"


def run(*command, cwd, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True, **options)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


def wheel(folder, part=""):
    """By way of the source archive, so that both are complete."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT / part, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder, part=""):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}" + (part and f"#subdirectory={part}")


@pytest.mark.slow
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


def test_the_client_is_the_same_release_with_fewer_dependencies():
    whole, client = (tomllib.loads((ROOT / part / "pyproject.toml").read_text())["project"] for part in ("", CLIENT))
    assert whole["version"] == client["version"] == rl.__version__
    assert whole["requires-python"] == client["requires-python"]
    assert {each.partition(",<")[0] for each in client["dependencies"]} < set(whole["dependencies"])


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_client_alone_queries_a_service(tmp_path, source):
    folder, python = tmp_path / "environment", tmp_path / "environment" / "bin" / "python"
    run(sys.executable, "-m", "venv", folder, cwd=tmp_path)
    empty = size(folder)
    run(python, "-m", "pip", "install", "-q", source(tmp_path, CLIENT), cwd=tmp_path)
    assert not {"torch", "xdsl", "scipy"} & set(run(python, "-m", "pip", "list", cwd=tmp_path).split())
    assert size(folder) - empty <= 300e6

    torch.manual_seed(0)
    model, rows = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).requires_grad_(False), torch.rand(9, 4)
    rl.build(model, rows[:4], ranges=(0, 1)).save(tmp_path / "circuit")
    np.savetxt(tmp_path / "x.csv", rows, delimiter=",")
    ringloom = folder / "bin" / "ringloom"
    with serving(tmp_path / "circuit", tmp_path / "state") as service:
        printed = run(ringloom, "query", service.url, "x.csv", "--secret", "me.secret", cwd=tmp_path)
    np.testing.assert_allclose(np.loadtxt(printed.splitlines(), delimiter=","), model(rows), atol=2e-3)
    run(ringloom, "encrypt", "me.secret", "x.csv", "-o", "x.enc", cwd=tmp_path)
    assert "encrypted tensor" in run(ringloom, "inspect", "x.enc", cwd=tmp_path)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(ringloom, "serve", "circuit", "--state", "state", cwd=tmp_path, stderr=subprocess.STDOUT)
    assert "ringloom[serve]" in failure.value.output
