"""The pass that lays out each encrypted tensor in the slots of its ciphertexts."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from xdsl.ir import Operation, SSAValue

from ringloom.ckks import CkksConfig
from ringloom.ckks.layout import Layout
from ringloom.compile.analysis.measuring import measure_new_values
from ringloom.compile.analysis.rows import independent_rows
from ringloom.compile.ops.table import PACKED_FORMS
from ringloom.compile.packing.digits import in_digits
from ringloom.compile.packing.graph import PackingRequest, as_packed, assign_layouts, may_overflow, outside_loops
from ringloom.compile.packing.lowerings import MASK, Recipes, has_recipe
from ringloom.compile.packing.products import Scheme, identity_map
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.steps import Keys
from ringloom.compile.tensor import records
from ringloom.compile.tensor.emitter import Materials, material_of, tensor_type
from ringloom.compile.tensor.maps.linear_map import LinearMap
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import copy_facts, encrypted_values, layout_of, returned, set_layout
from ringloom.ir import Builder, Program, set_attribute, state_of
from ringloom.ir.dialects import tensor
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import users
from ringloom.ir.types import is_encrypted
from ringloom.pipeline import Compilation, DecisionRecord, RewritePass, Rewriter
from ringloom.support.bits import is_power_of_two
from ringloom.support.errors import PlanningError
from ringloom.support.trees import Structure

LEVELS = "ringloom.levels"
_DEFAULT_SLOTS = 4096


class Packing(NamedTuple):
    """The layouts and the schemes for the program of this `text`. The search leaves its own in the workspace."""

    text: str
    layouts: list[Layout]
    schemes: list[Scheme]
    router: Router


def is_packed(program: Program) -> bool:
    return any("layout" in state_of(value) for value in program.function().args)


@dataclass(frozen=True)
class PackPass(RewritePass):
    """Gives every encrypted tensor a layout in ciphertexts of `slots` slots, by default those of the parameters.

    Each tensor stays one value, with its layout in its type, and each operation says in `ringloom.levels` how many
    levels it takes. Unused slots hold zero, so they stay inside the interval of every polynomial, add nothing to a sum,
    and show nothing in a result.
    """

    name: ClassVar[str] = "pack"
    slots: int | None = None

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        config = records.find(compilation, CkksConfig)
        slots = self.slots or (config.slots if config else _DEFAULT_SLOTS)
        if not is_power_of_two(slots):
            raise PlanningError(f"The number of slots is a power of two, not {slots}.")
        if is_packed(compilation.program):
            return
        if any("shape" not in state_of(x) for x in encrypted_values(compilation.program.function().body.block)):
            raise PlanningError(
                f"The pass {self.name!r} needs whole tensors with shapes, as capture_model gives, and not slots."
            )
        request = records.find(compilation, Request) or Request()
        if (signature := records.find(compilation, Signature)) is not None:
            measure_new_values(compilation)
            if signature.rows and signature.results[0].shape[0] > 1:
                # A pass may have scaled the rows apart.
                proved = independent_rows(compilation.program.function(), compilation.material_bindings)
                signature = records.read(compilation, Signature)
                records.write(compilation, replace(signature, rows=proved if proved == signature.rows else ()))
        earlier = request.earlier or Signature((), (), Structure())
        inputs = {at: x.layout for at, x in enumerate(earlier.arguments) if x.layout}
        results = {at: y.layout for at, y in enumerate(earlier.results) if y.layout}
        keys = Keys.of(slots, request.rotations, request.cost_model(compilation.workspace), request.conjugates)
        pack(compilation, PackingRequest(inputs, results, request.feedback), keys, rewriter)


def pack(compilation: Compilation, request: PackingRequest, keys: Keys, rewriter: Rewriter) -> None:
    program, materials = compilation.program, compilation.material_bindings
    function = program.function()
    encoded = {x: hot for x in function.args if (hot := as_packed(x)) is not x}
    values = [value for value in encrypted_values(function.body.block) if value not in encoded]
    text, packing = records.without_records(program).to_text(), compilation.workspace.get(Packing)
    if packing is None or (packing.text, packing.router.keys) != (text, keys):
        chosen, schemes = assign_layouts(function, materials, request, router := Router(keys))
        packing = compilation.workspace[Packing] = Packing(text, [chosen[value] for value in values], schemes, router)
    _, layouts, schemes, router = packing
    for value, layout in zip(values, layouts, strict=True):
        set_layout(value, layout)
    for each, scheme in zip([op for op in function.walk() if isinstance(op, tensor.ContractOp)], schemes, strict=True):
        rewriter.decisions.append(DecisionRecord(describe(each), str(scheme)))
        _adopt(each, scheme, compilation)

    for place, layout in request.inputs.items():
        if layout_of(x := as_packed(function.args[place])) != layout.entries:
            _lay_out_anew(x, layout.entries, compilation)
    for place, x in enumerate(function.args):
        if x in encoded:
            set_layout(x, request.inputs.get(place) or in_digits(encoded[x], keys))
    end = function.body.block.last_op
    assert end is not None
    for place, layout in request.results.items():
        if layout_of(y := returned(function)[place]) != layout:
            end.operands[place] = _converted(Builder.before(end), y, layout, compilation)

    op: Operation
    for op in [op for op in function.walk() if type(op) is tensor.LinearOp]:
        linear = material_of(op, materials)
        for stop in router.detour(linear, layout_of(op.operands[0]), layout_of(op.results[0])):
            op.operands[0] = _converted(Builder.before(op), op.operands[0], stop, compilation, linear)
            linear = identity_map(stop.shape)
            set_attribute(op, "material", compilation.bind("map", linear))
    ops = list(filter(has_recipe, function.walk()))
    for op in [op for op in ops if type(op) is tensor.LinearOp]:
        _choose_route(op, router, materials)
        ends = (layout_of(op.operands[0]), layout_of(op.results[0]))
        rewriter.decisions.append(DecisionRecord(describe(op), f"{ends[0]} to {ends[1]}"))
    for op in ops:
        if isinstance(op, tensor.FunctionOp | tensor.SoftmaxOp | tensor.NormalizeOp):
            raise PlanningError(f"{describe(op)} cannot be packed. Run the tensor passes before {PackPass.name!r}.")
        if isinstance(op, tensor.PolynomialOp):
            set_attribute(op, "coefficients", material_of(op, materials))
            set_attribute(op, "material", None)
        if type(op) in PACKED_FORMS:
            packed = Builder.before(op).create(PACKED_FORMS[type(op)], op.operands, op.result_types, op.attributes)
            rewriter.replace(op, packed.result)
    for op, recipe in Recipes(program, materials, keys).items():
        set_attribute(op, LEVELS, recipe.levels)


def _adopt(op: Operation, scheme: Scheme, compilation: Compilation) -> None:
    """Brings a contraction's operands to the layouts of its scheme, and its result from there."""
    operands = list(op.operands)
    for port, (x, linear, layout) in enumerate(zip(op.operands, scheme.maps, scheme.layouts, strict=False)):
        if layout_of(x) != layout or (scheme.contraction.skew and port != scheme.swapped):
            builder = replace(Builder.before(outside_loops(op, x)), location=op.location)
            operands[port] = _converted(builder, x, layout, compilation, linear)
    op.operands = operands[::-1] if scheme.swapped else operands
    set_attribute(op, "equation", scheme.contraction.equation)
    set_attribute(op, "diagonals", scheme.contraction.skew and tuple(scheme.contraction.skew))
    if not (scheme.contraction.skew or scheme.contraction.sheared):
        set_attribute(op, "products", str(scheme.layouts[2]))
    elif layout_of(op.results[0]) != scheme.result:
        _lay_out_anew(op.results[0], scheme.result, compilation)


def _lay_out_anew(x: SSAValue, layout: Layout, compilation: Compilation) -> None:
    """Gives x another layout, and converts it back for its users."""
    uses = list(x.uses)
    converted = _converted(Builder.after(x), x, layout_of(x), compilation)
    set_layout(x, layout)
    for use in uses:
        use.operation.operands[use.index] = converted


def _converted(
    builder: Builder, x: SSAValue, layout: Layout, compilation: Compilation, linear: LinearMap | None = None
) -> SSAValue:
    symbol = compilation.bind("map", linear or identity_map(layout.shape))
    result = builder.emit(tensor.LinearOp, x, type=tensor_type(layout.shape, True), material=symbol)
    set_layout(result, layout)
    copy_facts(x, result)
    return result


def _choose_route(op: Operation, router: Router, materials: Materials) -> None:
    """A broadcast that fills unused slots leaves them to the products that follow, if those can all clear them."""
    ends = (material_of(op, materials), layout_of(op.operands[0]), layout_of(op.results[0]))
    allowed = may_overflow(op, materials)
    spread = router.spreads(*ends, allowed)
    set_attribute(op, "spread", None if spread else False)
    if allowed and router.route(*ends, spread).reduction.overflows:
        set_attribute(op, "overflow", True)
        for user in users(op.results[0]):
            set_attribute(user, MASK, None if all(map(is_encrypted, user.operands)) else True)
