"""The saved form of a circuit: interface, report, program text and materials."""

from ringloom.circuit.circuit import Circuit
from ringloom.circuit.report import Report
from ringloom.ckks import CkksConfig
from ringloom.ckks.layout import Layout
from ringloom.client.saved.interface import CODECS, INTERFACE
from ringloom.compile import saved
from ringloom.ir.attributes import get_attribute
from ringloom.ir.program import VERSIONS, Program
from ringloom.pipeline import Compilation, CompileWorkspace
from ringloom.storage import Fields, Format, Reader, Tensors, Unsuitable
from ringloom.storage.records import Records
from ringloom.support.collector import collector_paused
from ringloom.support.errors import FormatError

_RECORDS = Records(CODECS)


def _write_circuit(circuit: Circuit, tensors: Tensors) -> dict[str, object]:
    return {
        "interface": INTERFACE.write(circuit.interface, tensors),
        "report": _RECORDS.write(Report, circuit.summary, tensors),
        "program": saved.write_text(circuit.program.to_text(locations=True), tensors),
        "materials": saved.write_materials(circuit.compilation.material_bindings, tensors),
        "reference": None if circuit.reference is None else saved.write_reference(circuit.reference, tensors),
        "plan": None if circuit.plan is None else saved.write_plan(circuit.plan, tensors),
        "guard": circuit.guard and circuit.guard.to_json(),
    }


@collector_paused()
def _read_circuit(fields: Fields, reader: Reader) -> Circuit:
    interface, report = INTERFACE.read(fields["interface"], reader), _RECORDS.read(Report, fields["report"], reader)
    if report.config != interface.config or not len(report.errors) == len(report.allowed) == len(interface.outputs):
        raise FormatError("its report does not fit its interface")
    program = Program.parse(saved.read_text(fields["program"], reader), source_name="its program")
    if any(get_attribute(program.module, name) not in (None, current) for name, current in VERSIONS.items()):
        raise Unsuitable("has a program of a later version than this ringloom runs. Upgrade ringloom")
    materials = saved.read_materials(fields["materials"], reader)
    arguments = sum(spec.layout.count if spec.layout else 1 for spec in interface.inputs)
    guard = Layout.from_json(fields["guard"]) if reader.version >= 2 and fields["guard"] else None
    results = sum(spec.layout.count for spec in interface.outputs) + (guard.count if guard else 0)
    signatures = [main.function_type for main in program.functions if main.sym_name.data == "main"]
    if [(len(kind.inputs), len(kind.outputs)) for kind in signatures] != [(arguments, results)]:
        raise FormatError("its program does not fit its interface")
    compilation = Compilation(program, CompileWorkspace({CkksConfig: interface.config}), (), materials)
    reference = saved.read_reference(fields["reference"], reader) if fields["reference"] else None
    plan = saved.read_plan(fields["plan"], reader) if reader.version >= 2 and fields["plan"] else None
    return Circuit(interface, compilation, report, reference, plan, guard=guard)


def formats() -> tuple[Format[Circuit], ...]:
    return (Format("circuit", "Circuit", _write_circuit, _read_circuit),)
