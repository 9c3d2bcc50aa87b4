"""Turns a tensor-level function into the nodes and edges of the layout search."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from scipy.cluster.hierarchy import DisjointSet
from xdsl.dialects import func, scf
from xdsl.ir import Operation, SSAValue

from ringloom.ckks.layout import Layout
from ringloom.compile.analysis.broadcasts import broadcast_axes
from ringloom.compile.packing import costs
from ringloom.compile.packing.products import Scheme, Schemes, identity_map
from ringloom.compile.packing.routes import Router
from ringloom.compile.packing.search import Edge, LayoutNode, choose_layouts
from ringloom.compile.packing.sheared import ShearedSchemes
from ringloom.compile.tensor.contraction import Contraction
from ringloom.compile.tensor.emitter import Materials, material_of
from ringloom.compile.tensor.values import carried_values, returned, shape_of
from ringloom.ir.dialects import semantic, tensor
from ringloom.ir.locations import describe
from ringloom.ir.rewriting import users
from ringloom.ir.types import is_encrypted
from ringloom.support.errors import PlanningError

# What runs in a loop counts as much as this many runs outside it.
_LOOP_WEIGHT = 8


@dataclass(frozen=True)
class PackingRequest:
    """What packing has to keep to, by position of argument and result.

    `inputs` and `results` are the layouts of an earlier interface. `feedback` maps a result to the input that accepts
    it, and so shares its layout.
    """

    inputs: Mapping[int, Layout] = field(default_factory=dict)
    results: Mapping[int, Layout] = field(default_factory=dict)
    feedback: Mapping[int, int] = field(default_factory=dict)


def assign_layouts(
    function: func.FuncOp, materials: Materials, request: PackingRequest, router: Router
) -> tuple[dict[SSAValue, Layout], list[Scheme]]:
    """A layout for each encrypted value, and a scheme for each contraction in turn.

    Where the request or a scheme fixes a layout that differs, the caller converts.
    """
    arguments = list(map(as_packed, function.args))
    results, values = returned(function), list(arguments)
    for op in (op for op in function.body.walk() if not isinstance(op, tensor.OneHotOp)):
        values += [
            *(argument for region in op.regions for block in region.blocks for argument in block.args),
            *op.results,
        ]
    values = list(filter(is_encrypted, values))
    classes = _join_values(function, values)
    for result, argument in request.feedback.items():
        classes.merge(results[result], arguments[argument])

    numbers: dict[SSAValue, int] = {}
    nodes: list[LayoutNode] = []
    products: dict[Operation, int] = {}
    for value in values:
        if isinstance(owner := value.owner, tensor.ContractOp):
            products[owner] = len(nodes)
            kind = ShearedSchemes if (contraction := Contraction.of(owner)).sheared else Schemes
            if not (schemes := kind(contraction, list(map(shape_of, owner.operands)), router.keys)).likely:
                raise PlanningError(f"{describe(owner)} has too many tokens for {router.keys.slots} slots.")
            nodes.append(LayoutNode(shape_of(value), _LOOP_WEIGHT ** _nesting(owner, function), schemes=schemes))
        if numbers.setdefault(classes[value], len(nodes)) == len(nodes):
            nodes.append(LayoutNode(shape_of(value)))
    node_of = {value: numbers[classes[value]] for value in values}
    for value in filter(is_encrypted, arguments):
        nodes[node_of[value]].work += costs.INPUT
    for value in results:
        nodes[node_of[value]].work += costs.RESULT
        nodes[node_of[value]].is_result = True

    edges, ratios = [], router.keys.ratios
    for op in function.body.walk():
        if op.regions or not op.results or not is_encrypted(op.results[0]) or isinstance(op, tensor.OneHotOp):
            continue
        target, rounds = node_of[op.results[0]], _LOOP_WEIGHT ** _nesting(op, function)
        if isinstance(op, tensor.LinearOp):
            edges.append(
                Edge(node_of[op.operands[0]], target, material_of(op, materials), rounds, may_overflow(op, materials))
            )
        elif op in products:
            for port, x in enumerate(op.operands):
                times = _LOOP_WEIGHT ** _nesting(outside_loops(op, x), function)
                edges.append(Edge(node_of[x], products[op], identity_map(shape_of(x)), times, port=port))
            edges.append(Edge(products[op], target, identity_map(nodes[target].shape), rounds, port=2))
        elif isinstance(op, tensor.PolynomialOp):
            work = rounds * ratios.polynomial(len(material_of(op, materials)) - 1)
            nodes[target].work += work
            nodes[target].polynomial_work += work
        elif isinstance(op, semantic.Multiply):
            nodes[target].work += rounds * (
                ratios.multiplication if all(map(is_encrypted, op.operands)) else ratios.division
            )
        else:
            nodes[target].work += rounds * ratios.addition

    for ends, layouts, is_input in ((arguments, request.inputs, True), (results, request.results, False)):
        for position, layout in layouts.items():
            _fix(nodes, edges, node_of[ends[position]], layout.entries, is_input, router.keys.slots)
    chosen = choose_layouts(nodes, edges, router)
    return {value: chosen[node] for value, node in node_of.items()}, [chosen[node] for node in products.values()]


def as_packed(argument: SSAValue) -> SSAValue:
    """The tensor that the client packs for an argument: its one-hot tensor, or itself."""
    return next((op.results[0] for op in users(argument) if isinstance(op, tensor.OneHotOp)), argument)


def outside_loops(op: Operation, value: SSAValue) -> Operation:
    """The outermost of `op` and the loops around it before which `value` exists."""
    while isinstance(loop := op.parent_op(), scf.ForOp | scf.WhileOp) and not loop.is_ancestor(value.owner):
        op = loop
    return op


def may_overflow(op: Operation, materials: Materials) -> bool:
    """Whether every user of a map's result multiplies it by something that is zero where its broadcast overflows."""
    result = op.results[0]
    axes = broadcast_axes(result, materials)
    return bool(axes) and all(
        isinstance(user, semantic.Multiply)
        and not axes & broadcast_axes(user.operands[user.operands[0] is result], materials)
        for user in users(result)
    )


def _join_values(function: func.FuncOp, values: list[SSAValue]) -> "DisjointSet[SSAValue]":
    classes = DisjointSet(values)
    for op in function.body.walk():
        moves = isinstance(op, tensor.LinearOp | tensor.ContractOp | tensor.OneHotOp)
        is_elementwise = op.results and not op.regions and not moves
        for group in [[*op.operands, *op.results]] if is_elementwise else carried_values(op):
            encrypted = list(filter(is_encrypted, group))
            for value in encrypted[1:]:
                classes.merge(encrypted[0], value)
    return classes


def _fix(nodes: list[LayoutNode], edges: list[Edge], node: int, layout: Layout, is_input: bool, slots: int) -> None:
    """Pins a node to an interface's layout, or else links it to a new node that is pinned."""
    shape = nodes[node].shape
    if layout.shape != shape or layout.period > slots:
        raise PlanningError(
            f"The interface has a tensor of shape {layout.shape} in {layout.period} slots where this function has one "
            f"of shape {shape} in {slots}. Build without `interface=`."
        )
    is_only_read = not nodes[node].is_result and all(edge.target != node for edge in edges)
    if nodes[node].fixed in (None, layout) and (is_only_read or not layout.gather):
        nodes[node].fixed = layout
        return
    ends = (len(nodes), node) if is_input else (node, len(nodes))
    edges.append(Edge(*ends, identity_map(shape)))
    nodes.append(LayoutNode(shape, fixed=layout))


def _nesting(op: Operation, function: func.FuncOp) -> int:
    parent = op.parent_op()
    return 0 if parent is None or parent is function else 1 + _nesting(parent, function)
