"""Reads a packed program's planning problem from its compilation, and sums up a solution."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from ringloom.ckks import CkksConfig
from ringloom.compile.passes.packing import Packing
from ringloom.compile.planning import noise
from ringloom.compile.planning.graph import Boundary, LevelGraph
from ringloom.compile.planning.levels import Levels
from ringloom.compile.planning.operations import levels_used, path_depths
from ringloom.compile.planning.request import PlanRequest
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.locations import Source, source_of
from ringloom.pipeline import Compilation, PassError


@dataclass(frozen=True)
class Stage:
    """The depth of a layer's result, the levels that it has left, and the layer's own share of the tolerance."""

    depth: int
    levels_left: int
    share: float


@dataclass(frozen=True)
class Profile:
    """A workspace entry: what the logical program knew of a plan, and the CKKS program no longer shows."""

    depth: int
    stages: dict[Source, Stage]
    rounding_share: float
    bootstrap_share: float

    @property
    def share(self) -> float:
        return math.hypot(self.rounding_share, self.bootstrap_share)


def require_workspace(compilation: Compilation, name: str, *products: type) -> None:
    """Raises `PassError` unless the earlier passes of a circuit's pipeline have run."""
    if missing := [key.__name__ for key in (Signature, Request, *products) if key not in compilation.workspace]:
        raise PassError(f"{name} needs {', '.join(missing)} in the workspace: run it in default_circuit_pipeline().")


def plan_request(compilation: Compilation) -> PlanRequest:
    request: PlanRequest = compilation.workspace.get(PlanRequest, PlanRequest())
    return request


def result_bounds(compilation: Compilation) -> tuple[float, ...]:
    return plan_request(compilation).bounds or tuple(map(noise.result_bound, compilation.workspace[Signature].results))


def level_graph(compilation: Compilation) -> LevelGraph:
    packing: Packing = compilation.workspace[Packing]
    arguments = [
        position if layout else None
        for position, layout in enumerate(packing.inputs)
        for _ in range(layout.count if layout else 1)
    ]
    results = [position for position, layout in enumerate(packing.results) for _ in range(layout.count)]
    boundary = Boundary(arguments, results, result_bounds(compilation), compilation.workspace[Request].feedback)
    return LevelGraph(compilation.program.function(), compilation.material_bindings, boundary)


def profile_of(graph: LevelGraph, levels: Levels, config: CkksConfig) -> Profile:
    depths = path_depths(graph.function.body.block, partial(levels_used, materials=graph.materials))
    squares: dict[Source, float] = defaultdict(float)
    ends: dict[Source, tuple[int, int]] = {}
    rounding = bootstraps = 0.0
    for number, group in enumerate(graph.groups):
        if not group.values:
            continue
        op = group.operations[0] if group.operations else None
        depth = config.max_depth - levels.placement.levels[number]
        own = (noise.TAIL * noise.deviation(config, op, depth) * group.sensitivity) ** 2
        rounding += own
        if number in levels.placement.restored:
            restored = noise.bootstrap_share(config, group.magnitude, group.sensitivity) ** 2
            bootstraps, own = bootstraps + restored, own + restored
        source = Source() if op is None else source_of(op)
        squares[source] += own
        level = levels.placement.restored.get(number, levels.placement.levels[number])
        ends[source] = max(depths.get(value, 0) for value in group.values), level
    stages = {source: Stage(*ends[source], math.sqrt(square)) for source, square in squares.items()}
    return Profile(max(depths.values(), default=0), stages, math.sqrt(rounding), math.sqrt(bootstraps))
