"""Saved program text outlives a change of its operations."""

import re
from pathlib import Path

import pytest

import ringloom as rl
from ringloom.ir import Program, migration
from ringloom.ir.attributes import get_attribute, set_attribute
from ringloom.ir.catalog import operation_catalog
from ringloom.ir.dialects import ckks
from ringloom.ir.program import VERSIONS
from tests.storage.mutation import join, split
from tests.storage.specimens import SAMPLES
from tests.storage.test_samples import assert_computes, load_all

CURRENT = VERSIONS[migration.VERSION_ATTRIBUTE]
OPERATIONS = Path(__file__).with_name("operations.txt")


def rotations(module):
    return [op for op in module.walk() if isinstance(op, ckks.Rotate)]


def rename(module):
    for op in rotations(module):
        op.attributes["shift"] = op.attributes.pop("steps")


def reverse(module):
    for op in rotations(module):
        set_attribute(op, "shift", -op.get("shift"))


@pytest.fixture
def two_steps(monkeypatch):
    """As if a rotation had once been by `steps`, and in the other direction."""
    monkeypatch.setitem(migration.STEPS, "0.a", migration.Migration("0.b", rename))
    monkeypatch.setitem(migration.STEPS, "0.b", migration.Migration("0.1", reverse))


def circuit_of(version, shift=b"shift = -"):
    """The sample, in the words of another version. The text keeps its length."""
    header, body = split((SAMPLES / "circuit").read_bytes())
    assert b"shift = -" in body and not re.search(rb"shift = \d", body)
    body = body.replace(b'dialect_version = "0.1"', f'dialect_version = "{version}"'.encode())
    return join(header, body.replace(b"shift = -", shift))


@pytest.mark.parametrize(("version", "shift"), [("0.a", b"steps =  "), ("0.b", b"shift =  "), ("0.1", b"shift = -")])
def test_a_circuit_takes_the_steps_from_its_version_on(two_steps, version, shift):
    circuit, samples = rl.from_bytes(circuit_of(version, shift)), load_all(SAMPLES)
    assert str(circuit.program) == str(samples["circuit"].program)
    assert_computes(samples | {"circuit": circuit})


def test_a_file_of_program_text_takes_them_too(two_steps, tmp_path):
    text = str(rl.load(SAMPLES / "circuit").program)
    (tmp_path / "old.mlir").write_text(text.replace(f'"{CURRENT}"', '"0.a"').replace("shift = -", "steps = "))
    program = Program.load(tmp_path / "old.mlir")
    assert str(program) == text and get_attribute(program.module, migration.VERSION_ATTRIBUTE) == CURRENT


def test_text_that_a_step_cannot_take_is_refused(two_steps):
    with pytest.raises(rl.FormatError, match=r"not a valid program of dialect version 0\.a"):
        rl.from_bytes(circuit_of("0.a"))


def test_a_circuit_of_a_later_version_is_refused_when_it_is_loaded():
    with pytest.raises(rl.FormatError, match=r"later version.*Upgrade"):
        rl.from_bytes(circuit_of("9.9"))


def test_the_steps_lead_from_the_first_version_to_the_current_one():
    version, steps = "0.1", dict(migration.STEPS)
    while version in steps:
        version = steps.pop(version).to_version
    assert version == CURRENT and not steps


def schemas():
    """A line for each operation, without its optional attributes: adding one of those breaks no text."""
    for name, spec in operation_catalog().items():
        if name.startswith(("ringloom.", "torch.")):
            required = sorted(key for key in spec.attributes if not key.endswith("?"))
            yield f"{name}: {spec.signature} {{{', '.join(required)}}}"


def test_an_operation_changes_only_with_the_dialect_version():
    """If this fails, add a step to `ringloom.ir.migration`, and then run this module to write the list again."""
    version, *known = OPERATIONS.read_text().splitlines()
    assert version == CURRENT and set(known) - set(schemas()) == set()


if __name__ == "__main__":
    OPERATIONS.write_text("\n".join((CURRENT, *schemas())) + "\n")
