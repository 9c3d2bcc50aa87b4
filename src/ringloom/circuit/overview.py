"""What a reader needs of a report with hundreds of layers: the dearest kinds, and what would make them cheaper."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringloom.circuit.report import Layer

MOST_ROWS = 24
"""More layers than this do not fit one screen."""
_GROUPS_SHOWN = 14
_INDEX = re.compile(r"\d+(?=\.)")
# Below this many rotations for each product, a layer is mostly a polynomial.
_ROTATIONS_PER_PRODUCT = 2


def grouped(layers: Sequence[Layer]) -> list[Layer]:
    """Layers whose names differ only in an index, such as block.0.mlp and block.1.mlp, as one; the dearest first."""
    kinds: dict[tuple[str, str], list[Layer]] = defaultdict(list)
    for layer in layers:
        kinds[_INDEX.sub("*", layer.name), layer.source].append(layer)
    groups = [_total(f"{name} ×{len(own)}" if own[1:] else own[0].name, own) for (name, _), own in kinds.items()]
    groups.sort(key=lambda group: -group.seconds)
    shown, rest = groups[:_GROUPS_SHOWN], groups[_GROUPS_SHOWN:]
    return [*shown, replace(_total(f"{len(rest)} other kinds", rest), source="")] if rest else shown


def _total(name: str, layers: Sequence[Layer]) -> Layer:
    counts = ("rotations", "multiplications", "bootstraps", "seconds")
    deepest = max(layers, key=lambda layer: layer.depth)
    sums: dict[str, Any] = {each: sum(getattr(layer, each) for layer in layers) for each in counts}
    return replace(deepest, name=name, **sums)


def advice(dearest: Layer) -> str:
    """A sentence that names the dearest kind of layer, and what would make it cheaper."""
    if dearest.name == "guard":
        way = "guard=False leaves it out, and with it the warning for unusual inputs"
    elif dearest.bootstraps:
        way = "It would need fewer bootstraps with a larger tolerance=, smoother functions or a smaller example"
    elif dearest.rotations < _ROTATIONS_PER_PRODUCT * dearest.multiplications:
        way = "A larger tolerance= or a smoother function takes a polynomial of lower degree"
    else:
        way = "Its rotations grow with its width, and are shared by the rows of a larger example"
    return f"Dearest: {dearest.name or dearest.source}. {way}."
