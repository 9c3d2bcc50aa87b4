"""The saved form of an encrypted tensor, and of the tuples, lists and dicts of them that the commands exchange."""

import os
from collections.abc import Iterator
from typing import Any

from ringloom.ckks import saved as ckks
from ringloom.ckks.layout import Layout
from ringloom.client.encrypted import Chunks, EncryptedTensor, Evidence
from ringloom.client.saved.interface import count_leaves
from ringloom.storage import Fields, Format, Reader, Tensors, open_file, read_as, write_file
from ringloom.storage.records import Records
from ringloom.support import trees
from ringloom.support.errors import KeyMismatchError
from ringloom.support.trees import Structure, nest

_IDENTITY_BYTES = 16
_RECORDS = Records({})


def _write_chunks(chunks: Chunks, tensors: Tensors, prefix: str) -> list[list[Any]]:
    return [
        [ckks.write_values(part, tensors, f"{prefix}{row}.{column}") for column, part in enumerate(chunk)]
        for row, chunk in enumerate(chunks)
    ]


def _write_tensor(x: EncryptedTensor, tensors: Tensors, prefix: str = "") -> dict[str, object]:
    first = x.chunks[0][0]
    if any((part.config, part.key_id) != (first.config, first.key_id) for part in x.ciphertexts):
        raise KeyMismatchError(f"{x!r} mixes ciphertexts of different keys, and cannot be saved.")
    place = {"interface": x.interface.hex(), "role": x.role, "position": x.position, "steps": x.steps}
    fields = {**ckks.write_owner(first), **place, "shape": x.shape, "chunks": _write_chunks(x.chunks, tensors, prefix)}
    if x.evidence is not None:
        chunks = _write_chunks(x.evidence.chunks, tensors, f"{prefix}evidence.")
        fields["evidence"] = {"layout": x.evidence.layout.to_json(), "chunks": chunks}
    if x.row_flags:
        fields["row_flags"] = {"chunks": _write_chunks((x.row_flags,), tensors, f"{prefix}row_flags.")}
    return fields


def _read_tensor(fields: Fields, reader: Reader, prefix: str = "") -> EncryptedTensor:
    """Whether shape, counts and states suit the circuit is for the server or the client to say."""
    owner = ckks.read_owner(fields)

    def chunks(listed: Fields, stem: str) -> Chunks:
        return tuple(
            tuple(
                ckks.read_values(part, reader, f"{stem}{row}.{at}", *owner) for at, part in enumerate(chunk.entries(1))
            )
            for row, chunk in enumerate(listed["chunks"].entries(1))
        )

    role: Any = fields["role"].choice(("input", "result"))
    interface = fields["interface"].hexadecimal(_IDENTITY_BYTES)
    shape = fields["shape"].shape(least_size=1)
    position = fields["position"].integer()
    steps = fields["steps"].integer()
    evidence = None
    if reader.version >= 2 and (listed := fields["evidence"]):
        evidence = Evidence(Layout.from_json(listed["layout"]), chunks(listed, f"{prefix}evidence."))
    flags: Chunks = ()
    if reader.version >= 4 and (listed := fields["row_flags"]):
        flags = chunks(listed, f"{prefix}row_flags.")
    return EncryptedTensor(shape, chunks(fields, prefix), interface, role, position, steps, evidence, sum(flags, ()))


def named_leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """The tensors in nested tuples, lists and dicts, with names such as `result.mean.0`."""
    for path, leaf in trees.walk(tree, ("result",)):
        yield ".".join(step if isinstance(step, str) and step.isidentifier() else repr(step) for step in path), leaf


def _write_nested(tree: Any, tensors: Tensors) -> dict[str, object]:
    leaves = [_write_tensor(leaf, tensors, f"{index}.") for index, leaf in enumerate(trees.leaves(tree))]
    return {"structure": _RECORDS.write(Structure, trees.structure_of(tree), tensors), "tensors": leaves}


def _read_nested(fields: Fields, reader: Reader) -> Any:
    structure = _RECORDS.read(Structure, fields["structure"], reader)
    count = count_leaves(structure)
    leaves = fields["tensors"].entries(max(count, 1), count)
    for leaf in leaves:
        if leaf["config"].value != leaves[0]["config"].value:
            leaf["config"].refuse("the same for all tensors")
    return nest(structure, (_read_tensor(leaf, reader, f"{index}.") for index, leaf in enumerate(leaves)))


_SINGLE = Format("encrypted tensor", "EncryptedTensor", _write_tensor, _read_tensor)
_NESTED = Format("encrypted tensors", "", _write_nested, _read_nested)
FORMATS: tuple[Format[Any], ...] = (_SINGLE, _NESTED)


def save_nested(tree: Any, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Saves whatever `encrypt` or a server returned, in one file."""
    write_file(_SINGLE.contents(tree) if isinstance(tree, EncryptedTensor) else _NESTED.contents(tree), path, force)


def load_nested(path: str | os.PathLike[str]) -> Any:
    with open_file(path) as reader:
        return read_as(reader, *FORMATS)


def load_flat(path: str | os.PathLike[str]) -> list[EncryptedTensor]:
    return trees.leaves(load_nested(path))
