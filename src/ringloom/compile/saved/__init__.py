"""The saved form of a model's compilation, between any two passes.

The compiler is imported only when one is read or written, so that a client never loads it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringloom.client.interface import Interface
from ringloom.client.saved.interface import INTERFACE
from ringloom.storage import Fields, Format, Reader, Tensors
from ringloom.storage.records import Records

if TYPE_CHECKING:
    from ringloom.compile.model import ModelCompilation

_RECORDS = Records({})


def _write(compilation: ModelCompilation, tensors: Tensors) -> dict[str, object]:
    from ringloom.compile.planning.plan import Plan
    from ringloom.compile.saved import programs
    from ringloom.compile.tensor.approximation.reference import Reference
    from ringloom.compile.tensor.records import attached
    from ringloom.pipeline import PassReport

    interface, reference, plan = (attached(compilation, kind) for kind in (Interface, Reference, Plan))
    bound = compilation.material_bindings.items()
    materials = {symbol: data for symbol, data in bound if not isinstance(data, Interface | Reference | Plan)}
    return {
        "program": programs.write_text(compilation.program.to_text(locations=True), tensors),
        "materials": programs.write_materials(materials, tensors),
        "reports": [_RECORDS.write(PassReport, report, tensors) for report in compilation.reports],
        "interface": INTERFACE.write(interface, tensors) if isinstance(interface, Interface) else None,
        "reference": programs.write_reference(reference, tensors) if isinstance(reference, Reference) else None,
        "plan": programs.write_plan(plan, tensors) if isinstance(plan, Plan) else None,
    }


def _read(fields: Fields, reader: Reader) -> ModelCompilation:
    from ringloom.ckks import CkksConfig
    from ringloom.compile.model import ModelCompilation
    from ringloom.compile.saved import programs
    from ringloom.compile.tensor import records
    from ringloom.ir import Program
    from ringloom.pipeline import PassReport

    program = Program.parse(programs.read_text(fields["program"], reader), source_name="its program")
    reports = tuple(_RECORDS.read(PassReport, report, reader) for report in fields["reports"].entries())
    materials = programs.read_materials(fields["materials"], reader)
    compilation = ModelCompilation(program, reports=reports, material_bindings=materials)
    for name, read in (
        ("interface", INTERFACE.read),
        ("reference", programs.read_reference),
        ("plan", programs.read_plan),
    ):
        if fields[name]:
            records.attach(compilation, read(fields[name], reader))
    if (config := records.find(compilation, CkksConfig)) is not None:
        compilation.workspace[CkksConfig] = config
    return compilation


def formats() -> tuple[Format[ModelCompilation], ...]:
    return (Format("compilation", "ModelCompilation", _write, _read, since=2),)
