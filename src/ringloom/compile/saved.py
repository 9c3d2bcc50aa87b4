"""The saved form of a model's compilation, between any two passes, and of the parts that a circuit has too.

Those are program text, materials, the plan, and the source that `check` compares with.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ringloom.ckks import CkksConfig
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.client.interface import Interface
from ringloom.client.saved.interface import INTERFACE
from ringloom.compile.packing.formula import MapFormula
from ringloom.compile.planning.plan import Plan
from ringloom.compile.tensor import records
from ringloom.compile.tensor.approximation.fits import Fit
from ringloom.compile.tensor.approximation.reference import Reference
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.ir import Program
from ringloom.pipeline import PassReport
from ringloom.storage import Fields, Format, Reader, Stream, Tensors
from ringloom.storage.records import Records
from ringloom.support.errors import FormatError

if TYPE_CHECKING:
    from ringloom.compile.model import ModelCompilation

Parts = Mapping[str, torch.Tensor]

_RECORDS = Records({})
_KINDS = ("tensor", "diagonals", "linear map", "diagonals by formula")
# The tensors of maps that a file's materials share, by name, and its formulas, by the names of their tensors.
_SHARED: WeakKeyDictionary[Reader, dict[object, Any]] = WeakKeyDictionary()


def write_text(text: str, tensors: Tensors) -> str:
    name = f"text{len(tensors)}"
    tensors[name] = Stream.of_bytes(text.encode(errors="replace"))
    return name


def read_text(fields: Fields, reader: Reader) -> str:
    try:
        return reader.array(fields.text(), "U8").tobytes().decode()
    except UnicodeDecodeError:
        raise FormatError("its program is not UTF-8") from None


def _read_matrix(parts: Parts, formula: MapFormula | None) -> BlockMatrix:
    matrix = BlockMatrix.from_tensors(parts, formula)
    terms, values, codes = matrix.terms, matrix.values, matrix.codes
    sound = (
        (terms.dtype, terms.shape[1:]) == (np.int64, (5,))
        and (values.ndim == 2 or (formula and values.shape[1:-1] == (2,)))
        and (
            codes is None and formula.takes(values.reshape(-1, values.shape[-1]))
            if formula
            else values.dtype == np.float64
        )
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


def _write_own(parts: Parts, tensors: Tensors) -> dict[str, str]:
    return {name: _RECORDS.write(torch.Tensor, part, tensors) for name, part in parts.items()}


def _write_shared(parts: Parts, tensors: Tensors) -> dict[str, str]:
    """Names each tensor by its content, so that a program, its plan and its reference hold their weights once."""
    names = {}
    for name, part in parts.items():
        array = part.detach().contiguous().numpy()
        digest = hashlib.sha256(array.dtype.str.encode())
        digest.update(array.data)
        names[name] = f"w{digest.hexdigest()[:32]}"
        if tensors.setdefault(names[name], Stream.of_array(array)).shape != array.shape:
            names[name] += " as " + " ".join(map(str, array.shape))
    return names


def write_materials(materials: Mapping[str, object], tensors: Tensors) -> dict[str, object]:
    written: dict[str, object] = {}
    write_formula = cache(lambda formula: _write_shared(formula.to_tensors(), tensors))
    for symbol, material in materials.items():
        if isinstance(material, torch.Tensor):
            written[symbol] = ["tensor", _write_own({"values": material}, tensors)]
        elif isinstance(material, LinearMap):
            written[symbol] = ["linear map", _write_shared(material.to_tensors(), tensors)]
        elif not isinstance(material, BlockMatrix):
            raise FormatError(f"The material {symbol!r} is a {type(material).__name__}. Bind a tensor, to save it.")
        elif material.formula is None:
            written[symbol] = ["diagonals", _write_own(material.to_tensors(), tensors)]
        else:
            own = _write_own(material.to_tensors(), tensors)
            written[symbol] = ["diagonals by formula", own, write_formula(material.formula)]
    return written


def _read_material(fields: Fields, reader: Reader) -> object:
    known = _SHARED.setdefault(reader, {})

    def view(text: str) -> torch.Tensor:
        name, reshaped, shape = text.partition(" as ")
        if name not in known:
            known[name] = torch.from_numpy(reader.array(name))
        tensor: torch.Tensor = known[name]
        return tensor.reshape(list(map(int, shape.split()))) if reshaped else tensor

    def shared(names: Fields) -> Parts:
        return {name: view(part.text()) for name, part in names.members().items()}

    kind = fields.entries(2, 3)[0].choice(_KINDS)
    count = 3 if kind == "diagonals by formula" else 2
    _, names, *rest = fields.entries(count, count)
    if kind == "linear map":
        linear = LinearMap.from_tensors(shared(names))
        _check_parts(names, linear.to_tensors())
        return linear
    parts = {name: _RECORDS.read(torch.Tensor, part, reader) for name, part in names.members().items()}
    if kind == "tensor":
        _check_parts(names, ["values"])
        return parts["values"]
    formula = None
    if rest:
        if (key := tuple((name, part.text()) for name, part in rest[0].members().items())) not in known:
            known[key] = MapFormula.from_tensors(shared(rest[0]))
            _check_parts(rest[0], known[key].to_tensors())
        formula = known[key]
    matrix = _read_matrix(parts, formula)
    _check_parts(names, matrix.to_tensors())
    return matrix


def _check_parts(names: Fields, used: Collection[str]) -> None:
    """All parts are read before a material takes its own, so the reader would not notice one too many."""
    if unknown := [name for name in names.members() if name not in used]:
        raise ValueError(f"its kind has no part {unknown[0][:40]!r}")


def read_materials(fields: Fields, reader: Reader) -> dict[str, Any]:
    materials = {}
    for symbol, material in fields.members().items():
        try:
            materials[symbol] = _read_material(material, reader)
        except FormatError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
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


def _write(compilation: ModelCompilation, tensors: Tensors) -> dict[str, object]:
    interface, reference, plan = (records.attached(compilation, kind) for kind in (Interface, Reference, Plan))
    bound = compilation.material_bindings.items()
    materials = {symbol: data for symbol, data in bound if not isinstance(data, Interface | Reference | Plan)}
    return {
        "program": write_text(compilation.program.to_text(locations=True), tensors),
        "materials": write_materials(materials, tensors),
        "reports": [_RECORDS.write(PassReport, report, tensors) for report in compilation.reports],
        "interface": INTERFACE.write(interface, tensors) if isinstance(interface, Interface) else None,
        "reference": write_reference(reference, tensors) if isinstance(reference, Reference) else None,
        "plan": write_plan(plan, tensors) if isinstance(plan, Plan) else None,
    }


def _read(fields: Fields, reader: Reader) -> ModelCompilation:
    # Loading a circuit needs this module, and must not import the capture code.
    from ringloom.compile.model import ModelCompilation

    program = Program.parse(read_text(fields["program"], reader), source_name="its program")
    reports = tuple(_RECORDS.read(PassReport, report, reader) for report in fields["reports"].entries())
    materials = read_materials(fields["materials"], reader)
    compilation = ModelCompilation(program, reports=reports, material_bindings=materials)
    for name, read in (("interface", INTERFACE.read), ("reference", read_reference), ("plan", read_plan)):
        if fields[name]:
            records.attach(compilation, read(fields[name], reader))
    if (config := records.find(compilation, CkksConfig)) is not None:
        compilation.workspace[CkksConfig] = config
    return compilation


def formats() -> tuple[Format[ModelCompilation], ...]:
    return (Format("compilation", "ModelCompilation", _write, _read, since=2),)
