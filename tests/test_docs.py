"""Runs the manual's Python blocks, a page's in order in one namespace, and checks its links and its reference."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from docs.hooks import reference
from ringloom.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, slow=False):
    """A block that downloads a model comes after the comment <!-- slow -->."""
    found = re.findall(r"(<!-- slow -->\n)?^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [code for mark, code in found if bool(mark) == slow]


CASES = [
    pytest.param(page, slow, marks=[pytest.mark.slow] * slow, id=page.name + "-slow" * slow)
    for page in PAGES
    for slow in (False, True)
    if blocks(page, slow)
]


@pytest.mark.parametrize(("page", "slow"), CASES)
def test_code_runs(page, slow, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # From a file, so that capture finds source lines.
    (tmp_path / "page.py").write_text("\n".join(blocks(page, slow)))
    runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    """`make docs` fails for an entry that it cannot find in the source."""
    entries = re.findall(r"^::: (\S+)", "\n".join(reference.pages().values()), re.MULTILINE)
    assert set((ROOT / "tests" / "public_names.txt").read_text().split()) - set(entries) == set()


def test_the_reference_has_every_command():
    page = reference.pages()["commands"]
    assert [name for name in (*COMMANDS, "party share") if f"Usage: ringloom {name} " not in page] == []
    assert "--keys-per-token" in page
