"""Classes gain fields, and the files and identities from before stay as they were."""

from dataclasses import dataclass, field, fields, make_dataclass, replace
from typing import NamedTuple

import pytest

import ringloom as rl
from ringloom.storage import Fields
from ringloom.storage.records import Records
from ringloom.support.errors import FormatError
from tests.storage.specimens import SAMPLES


@dataclass(frozen=True)
class Grown:
    first: int
    count: int = 7
    note: str | None = "none yet"
    parts: tuple[float, ...] = field(default_factory=tuple)


class GrownTuple(NamedTuple):
    first: int
    count: int = 7


def read(record, value):
    return Records({}).read(record, Fields(value, "fields"), None)


def test_an_absent_member_takes_its_default():
    assert read(Grown, {"first": 1}) == Grown(1)
    assert read(GrownTuple, {"first": 1}) == GrownTuple(1, 7)
    assert read(Grown, {"first": 1, "count": 2, "note": None, "parts": [0.5]}) == Grown(1, 2, None, (0.5,))


@pytest.mark.parametrize("value", [{"count": 2}, {"first": 1, "count": None}, {"first": 1, "count": "2"}, [], None])
def test_a_default_excuses_nothing_else(value):
    with pytest.raises(FormatError):
        read(Grown, value)


def grown(value, **given):
    """A copy of `value`, in a class of the same name that has gained fields."""
    added = [
        ("extra", int, 0),
        ("more", tuple, field(default_factory=tuple)),
        ("hint", int, field(default=0, compare=False)),
    ]
    kind = make_dataclass(type(value).__name__, added, bases=(type(value),), frozen=True, eq=False)
    return kind(**{one.name: getattr(value, one.name) for one in fields(value)}, **given)


GROWTHS = {
    "interface": grown,
    "input": lambda x, **given: replace(x, inputs=(grown(x.inputs[0], **given), *x.inputs[1:])),
    "output": lambda x, **given: replace(x, outputs=(grown(x.outputs[0], **given), *x.outputs[1:])),
    "layout": lambda x, **given: replace(
        x, inputs=(replace(x.inputs[0], layout=grown(x.inputs[0].layout, **given)), *x.inputs[1:])
    ),
    "structure": lambda x, **given: replace(x, structure=grown(x.structure, **given)),
}


@pytest.mark.parametrize("grow", GROWTHS.values(), ids=GROWTHS)
def test_a_new_field_moves_the_identity_only_where_it_is_used(grow):
    interface, identity = rl.load(SAMPLES / "interface"), rl.load(SAMPLES / "encrypted-tensor").interface
    assert interface.identity == grow(interface).identity == grow(interface, hint=1).identity == identity
    used = [grow(interface, **given).identity for given in ({"extra": 1}, {"extra": 2}, {"more": (1,)})]
    assert len({identity, *used}) == 4
