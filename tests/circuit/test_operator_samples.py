"""Each operator in PyTorch's own test database is right or refused by name, and the manual says which."""

import re
from collections import Counter
from pathlib import Path

import pytest

from tests.circuit.operator_samples import operators, verdict

VERDICTS = dict(line.split() for line in Path(__file__).with_name("operators.txt").read_text().splitlines())
MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", VERDICTS)
def test_operator(name):
    assert verdict(name) == VERDICTS[name]


@pytest.mark.slow
def test_every_operator_is_listed():
    assert VERDICTS.keys() == operators().keys()


def test_the_manual_gives_the_counts():
    counts = Counter(VERDICTS.values())
    sentence = re.search(r"Of the \d+ operators.*?\.\n", MANUAL, re.DOTALL).group()
    expected = [counts.total() - counts["untried"], counts["works"], counts["partly"], counts["refused"]]
    assert list(map(int, re.findall(r"\d+", sentence))) == expected


def verdicts_under(heading):
    """The verdicts on each operator that the first table under a heading names, in any of its variants."""
    section = MANUAL.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    column = 1 if heading == "What cannot be built" else 2
    cells = [re.split(r"(?<!\\)\|", row)[column] for row in section.splitlines() if row.startswith("|")]
    found = {}
    for name in re.findall(r"`([\w.]+)`", " ".join(cells)):
        pattern = rf"(nn\.functional\.)?{re.escape(name.lower())}(\..*)?"
        if verdicts := {verdict for key, verdict in VERDICTS.items() if re.fullmatch(pattern, key)} - {"untried"}:
            found[name] = verdicts
    return found


def test_the_manual_lists_what_works_and_what_does_not():
    supported, refused = verdicts_under("Operations"), verdicts_under("What cannot be built")
    assert len(supported) > 60 and len(refused) > 3
    assert [name for name, verdicts in supported.items() if verdicts == {"refused"}] == []
    assert [name for name, verdicts in refused.items() if "works" in verdicts] == []
