"""A file holds only what its own format version has."""

import json
from dataclasses import dataclass, field

import pytest

import ringloom as rl
from ringloom.storage import VERSION, Contents, Format, kind_of, open_bytes, read_as
from ringloom.storage.records import Records
from tests.parties.specimens import SAMPLES as PARTY_SAMPLES
from tests.storage.mutation import join, split, with_fields
from tests.storage.specimens import SAMPLES

FILES = sorted(
    path for path in SAMPLES.parents[1].glob("*/samples*/*") if kind_of(path) and "boot" not in path.parent.name
)
every_file = pytest.mark.parametrize("path", FILES, ids=lambda path: "-".join(path.parts[-3:]))


def with_metadata(data, **entries):
    header, body = split(data)
    header["__metadata__"].update(entries)
    return join(header, body)


def objects(tree, path=""):
    """Each JSON object by its path, where the entries of a list and the materials count as one."""
    if isinstance(tree, dict):
        yield path, tree
        for name, value in tree.items():
            yield from objects(value, f"{path}.{value[0] if path.endswith('materials') else name}")
    elif isinstance(tree, list):
        for value in tree:
            yield from objects(value, path)


@every_file
def test_an_unknown_field_is_refused_at_any_depth(path):
    data = path.read_bytes()
    for place in dict(objects(json.loads(split(data)[0]["__metadata__"]["fields"]))):
        changed = with_fields(data, lambda fields, place=place: dict(objects(fields))[place].update(novel=None))
        with pytest.raises(rl.FormatError, match=r"novel|the same for all tensors"):
            rl.from_bytes(changed)


@every_file
def test_an_unknown_tensor_is_refused(path):
    header, body = split(path.read_bytes())
    header["novel"] = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    with pytest.raises(rl.FormatError, match="the tensor 'novel', which is no part of format version"):
        rl.from_bytes(join(header, body))


@pytest.mark.parametrize("folder", ["samples", "samples_2"])
def test_an_unknown_part_of_a_material_is_refused(folder):
    data = (SAMPLES.with_name(folder) / "circuit").read_bytes()
    places = dict(objects(json.loads(split(data)[0]["__metadata__"]["fields"])))
    materials = [place for place in places if ".materials." in place]
    assert materials
    for place in materials:
        header, body = split(with_fields(data, lambda fields, at=place: dict(objects(fields))[at].update(novel="new")))
        header["new"] = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
        with pytest.raises(rl.FormatError, match="no part 'novel'"):
            rl.from_bytes(join(header, body))


def test_unknown_metadata_is_refused():
    with pytest.raises(rl.FormatError, match="the metadata 'note'"):
        rl.from_bytes(with_metadata((SAMPLES / "interface").read_bytes(), note="hello"))


def test_a_field_of_version_2_is_refused_in_version_1():
    data = with_fields((SAMPLES / "interface").read_bytes(), lambda fields: fields["inputs"][0].update(name="x"))
    with pytest.raises(rl.FormatError, match=r"'inputs\[0\]\.name', which is no part of format version 1"):
        rl.from_bytes(data)


def test_a_kind_of_version_2_is_refused_in_version_1():
    with pytest.raises(rl.FormatError, match="version 1 has no file of the kind 'group'"):
        rl.from_bytes(with_metadata((PARTY_SAMPLES / "group").read_bytes(), version="1"))


@dataclass(frozen=True)
class Grown:
    first: int
    second: int = field(default=0, metadata={"since": VERSION})


def read_grown(fields, version):
    form = Format("grown", "Grown", None, lambda fields, reader: Records({}).read(Grown, fields, reader))
    data = with_metadata(b"".join(Contents("grown", fields, {}).pieces()), version=str(version))
    with open_bytes(data) as reader:
        return read_as(reader, form)


def test_a_member_is_read_from_its_own_version_on():
    assert read_grown({"first": 1, "second": 2}, VERSION) == Grown(1, 2)
    assert read_grown({"first": 1}, VERSION - 1) == Grown(1, 0)
    with pytest.raises(rl.FormatError, match=f"'second', which is no part of format version {VERSION - 1}"):
        read_grown({"first": 1, "second": 0}, VERSION - 1)
