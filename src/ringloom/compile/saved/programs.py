"""The saved forms of a circuit's compiled parts: program text, materials, and the source that `check` compares with."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.compile.planning.plan import Plan
from ringloom.compile.tensor.approximation.fits import Fit
from ringloom.compile.tensor.approximation.reference import Reference
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.errors import FormatError
from ringloom.storage import Fields, Reader, Stream, Tensors
from ringloom.storage.records import Records

Parts = Mapping[str, torch.Tensor]

_RECORDS = Records({})


def write_text(text: str, tensors: Tensors) -> str:
    name = f"text{len(tensors)}"
    tensors[name] = Stream.of_bytes(text.encode(errors="replace"))
    return name


def read_text(fields: Fields, reader: Reader) -> str:
    try:
        return reader.array(fields.text(), "U8").tobytes().decode()
    except UnicodeDecodeError:
        raise FormatError("its program is not UTF-8") from None


def _read_matrix(parts: Parts) -> BlockMatrix:
    matrix = BlockMatrix.from_tensors(parts)
    terms, values, codes = matrix.terms, matrix.values, matrix.codes
    sound = (
        (terms.dtype, terms.shape[1:], values.dtype, values.ndim) == (np.int64, (5,), np.float64, 2)
        and (codes is None or (codes.dtype, codes.shape[:-1]) == (np.uint8, values.shape[:1]))
        and (codes is None or codes.max() < values.shape[1])
        and matrix.period.bit_count() == 1
        and np.isfinite(values).all()
        and (terms[:, ::2] >= 0).all()
        and (terms[:, ::2] < (matrix.outputs, matrix.inputs, len(values))).all()
        and len(np.unique(terms[:, 0])) == matrix.outputs
    )
    if not sound:
        raise ValueError("its parts do not fit together")
    return matrix


_MATERIALS: dict[str, tuple[type, Callable[[Any], Parts], Callable[[Parts], object]]] = {
    "tensor": (torch.Tensor, lambda tensor: {"values": tensor}, lambda parts: parts["values"]),
    "diagonals": (BlockMatrix, BlockMatrix.to_tensors, _read_matrix),
    "linear map": (LinearMap, LinearMap.to_tensors, LinearMap.from_tensors),
}


def write_materials(materials: Mapping[str, object], tensors: Tensors) -> dict[str, object]:
    written: dict[str, object] = {}
    for symbol, material in materials.items():
        kind = next((kind for kind, (known, _, _) in _MATERIALS.items() if isinstance(material, known)), None)
        if kind is None:
            raise FormatError(f"The material {symbol!r} is a {type(material).__name__}. Bind a tensor, to save it.")
        parts = _MATERIALS[kind][1](material).items()
        written[symbol] = [kind, {name: _RECORDS.write(torch.Tensor, part, tensors) for name, part in parts}]
    return written


def read_materials(fields: Fields, reader: Reader) -> dict[str, Any]:
    materials = {}
    for symbol, material in fields.members().items():
        kind, names = material.entries(2, 2)
        parts = {name: _RECORDS.read(torch.Tensor, part, reader) for name, part in names.members().items()}
        try:
            materials[symbol] = _MATERIALS[kind.choice(_MATERIALS)][2](parts)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FormatError(f"its material {symbol[:80]!r} is invalid: {error}") from None
    return materials


def write_reference(reference: Reference, tensors: Tensors) -> dict[str, object]:
    return {
        "program": write_text(reference.text, tensors),
        "materials": write_materials(reference.materials, tensors),
        "fits": [_RECORDS.write(Fit, fit, tensors) for fit in reference.fits],
    }


def read_reference(fields: Fields, reader: Reader) -> Reference:
    fits = tuple(_RECORDS.read(Fit, fit, reader) for fit in fields["fits"].entries())
    return Reference(read_text(fields["program"], reader), read_materials(fields["materials"], reader), fits)


def write_plan(plan: Plan, tensors: Tensors) -> dict[str, object]:
    materials = write_materials(plan.materials, tensors)
    return {"program": write_text(plan.text, tensors), "materials": materials, "expanded": plan.expanded}


def read_plan(fields: Fields, reader: Reader) -> Plan:
    materials = read_materials(fields["materials"], reader)
    return Plan(read_text(fields["program"], reader), materials, fields["expanded"].text())
