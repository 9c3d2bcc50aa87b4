"""Draws a function as SVG: a layered graph of its operations, with each value's depth and scale on its edges."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from html import escape
from itertools import islice, pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from xdsl.ir import Operation, SSAValue

from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ir.analysis.control import blocks_of
from ringloom.ir.analysis.state import CkksStates
from ringloom.ir.attributes import get_attribute
from ringloom.ir.dialects import core, torch
from ringloom.ir.locations import describe
from ringloom.ir.operations import operation_name
from ringloom.ir.types import OPEN, State, value_role
from ringloom.support.errors import InputError

if TYPE_CHECKING:
    from ringloom.ir.program import Program

MAX_OPERATIONS = 400
# In pixels.
_CHARACTER_WIDTH = 7.3
_BOX_HEIGHT = 24
_ROW_HEIGHT = 74
_GAP = 16
_COLOURS = {"encrypted": "#cfe3fb", "plaintext": "#fde9c4", "message": "#dff3d8", None: "#ececec"}
_DETAILS = ("shift", "shifts", "symbol", "callee", "value", core.LITERAL, torch.TARGET)


@dataclass(eq=False)
class _Node:
    """A box, or with no label a bend of an edge that passes a row."""

    label: str = ""
    title: str = ""
    colour: str = ""
    row: int = 0
    x: float = 0.0
    above: list[_Node] = field(default_factory=list)

    @property
    def width(self) -> float:
        return max(len(self.label) * _CHARACTER_WIDTH + 16, 130) if self.label else 0

    @property
    def y(self) -> float:
        return _GAP + self.row * _ROW_HEIGHT


def _label(op: Operation) -> str:
    details = [str(detail) for name in _DETAILS if (detail := get_attribute(op, name)) is not None]
    text = " ".join((operation_name(op).removeprefix("ringloom."), *details))
    return text if len(text) <= 40 else text[:39] + "…"


def _caption(state: State) -> str:
    depth = [f"depth {state['depth']}"] if "depth" in state else []
    return ", ".join(depth + ([f"scale 2^{math.log2(state['scale']):.4g}"] if "scale" in state else []))


class _Graph:
    """Nodes in program order. A loop or a branch is a node at its start, and another that gathers its results."""

    def __init__(self) -> None:
        self.nodes: list[_Node] = []
        self.edges: list[tuple[_Node, _Node, SSAValue]] = []
        self._givers: dict[SSAValue, _Node] = {}

    def add(
        self, label: str, title: str, inputs: list[SSAValue], outputs: list[SSAValue], after: _Node | None = None
    ) -> _Node:
        node = _Node(label, title, _COLOURS[value_role(outputs[0]) if outputs else None])
        used = [(self._givers[value], node, value) for value in dict.fromkeys(inputs) if value in self._givers]
        node.row = max([source.row + 1 for source, _, _ in used] + [after.row + 1 if after else 0])
        self._givers.update(dict.fromkeys(outputs, node))
        self.nodes.append(node)
        self.edges += used
        return node

    def add_operations(self, operations: list[Operation], shown: set[Operation], inside: _Node | None = None) -> None:
        for op in (op for op in operations if op in shown):
            if not op.regions:
                if inside is None or op.next_op is not None:
                    self.add(_label(op), describe(op), list(op.operands), list(op.results), inside)
                continue
            blocks = list(blocks_of(op))
            start = self.add(_label(op), describe(op), list(op.operands), [a for b in blocks for a in b.args], inside)
            for block in blocks:
                self.add_operations(list(block.ops), shown, start)
            ends = [value for block in blocks if block.last_op for value in block.last_op.operands]
            self.add(f"end {_label(op)}", describe(op), ends, list(op.results), start)

    def route(self) -> list[tuple[list[_Node], SSAValue]]:
        """Lowers each source to just above its first user, and gives each edge a bend in every row that it passes."""
        first_use: dict[_Node, int] = {}
        for source, target, _ in self.edges:
            first_use[source] = min(target.row, first_use.get(source, target.row))
        for source in first_use.keys() - {target for _, target, _ in self.edges}:
            source.row = first_use[source] - 1
        bends: dict[tuple[SSAValue, int], _Node] = {}
        paths = []
        for source, target, value in self.edges:
            passed = [bends.setdefault((value, row), _Node(row=row)) for row in range(source.row + 1, target.row)]
            paths.append(([source, *passed, target], value))
            for upper, lower in pairwise(paths[-1][0]):
                lower.above.append(upper)
        self.nodes += bends.values()
        return paths

    def place(self) -> None:
        """Puts each node under the middle of those that feed it, or as near as its row allows."""
        rows: dict[int, list[_Node]] = defaultdict(list)
        for node in self.nodes:
            rows[node.row].append(node)
        for _, row in sorted(rows.items()):
            wanted = {node: fmean(upper.x for upper in node.above) if node.above else math.inf for node in row}
            edge = 0.0
            for node in sorted(row, key=wanted.__getitem__):
                node.x = max(edge + _GAP + node.width / 2, wanted[node] if node.above else 0)
                edge = node.x + node.width / 2


def _path(nodes: list[_Node]) -> str:
    steps = [f"M{nodes[0].x:.0f} {nodes[0].y + _BOX_HEIGHT}"]
    for upper, lower in pairwise(nodes):
        middle = (upper.y + _BOX_HEIGHT + lower.y) / 2
        steps.append(f"C{upper.x:.0f} {middle} {lower.x:.0f} {middle} {lower.x:.0f} {lower.y}")
        steps.append("" if lower.label else f"v{_BOX_HEIGHT}")
    return "".join(steps)


def _text(content: str) -> str:
    return escape("".join(character if character.isprintable() else "?" for character in content))


def draw_function(program: Program, entry: str, config: CkksConfig | None) -> str:
    """The SVG text. A function of more than `MAX_OPERATIONS` shows its first ones, and says so."""
    if not isinstance(config, CkksConfig | None):
        raise InputError(f"config must be a CkksConfig, not a {type(config).__name__}.")
    function, graph = program.function(entry), _Graph()
    states = CkksStates(config).solve(program)
    total = sum(1 for _ in function.body.walk())
    shown = set(islice(function.body.walk(), MAX_OPERATIONS))
    for block in function.body.blocks:
        for argument in block.args:
            graph.add(f"%{argument.name_hint or argument.index}", str(argument.type), [], [argument])
        graph.add_operations(list(block.ops), shown)
    if total > len(shown):
        graph.add(f"and {total - len(shown)} more operations", "", [], [], max(graph.nodes, key=lambda node: node.row))
    paths = graph.route()
    graph.place()

    width = max((node.x + node.width / 2 for node in graph.nodes), default=0) + 5 * _GAP
    height = max((node.y for node in graph.nodes), default=0) + _BOX_HEIGHT + _GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="monospace" font-size="12" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(f'<path d="{_path(nodes)}" fill="none" stroke="#8a8a8a"/>' for nodes, _ in paths),
    ]
    lines: Counter[_Node] = Counter()
    for source, caption in dict.fromkeys((nodes[0], _caption(states.get(value, OPEN))) for nodes, value in paths):
        if caption:
            lines[source] += 1
            line = source.y + _BOX_HEIGHT + 12 * lines[source]
            parts.append(f'<text x="{source.x:.0f}" y="{line}" font-size="10" fill="#1c4f8f">{caption}</text>')
    for node in (node for node in graph.nodes if node.label):
        parts.append(
            f'<g><title>{_text(node.title)}</title><rect x="{node.x - node.width / 2:.0f}" y="{node.y}" rx="5" '
            f'width="{node.width:.0f}" height="{_BOX_HEIGHT}" fill="{node.colour}" stroke="#555"/>'
            f'<text x="{node.x:.0f}" y="{node.y + 16}">{_text(node.label)}</text></g>'
        )
    return "\n".join([*parts, "</svg>\n"])
