"""A packed program as a problem of placement under given parameters, and the steps from a solution to a `Plan`."""

from ringloom.ckks import CkksConfig
from ringloom.compile.packing.lowerings import Recipes
from ringloom.compile.packing.steps import Keys
from ringloom.compile.planning import noise
from ringloom.compile.planning.assignment import write_levels, write_noise
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.depths import path_depths
from ringloom.compile.planning.graph import LevelGraph
from ringloom.compile.planning.levels import Levels, assign_levels, depth_without_bootstrapping
from ringloom.compile.planning.plan import Plan
from ringloom.compile.planning.unrolling import has_loops, unroll_to_fill
from ringloom.compile.tensor import records
from ringloom.compile.tensor.cleanup import used_materials
from ringloom.compile.tensor.ranges.measuring import measure_new_values
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.pipeline import Compilation, CompileWorkspace


def fork(compilation: Compilation) -> Compilation:
    """A copy to try things on."""
    workspace, materials = CompileWorkspace(compilation.workspace), dict(compilation.material_bindings)
    return Compilation(compilation.program.clone(), workspace, (), materials)


class Problem:
    """It edits the compilation that it is given, whose layouts are for a ring of `slots` slots."""

    def __init__(self, compilation: Compilation, slots: int) -> None:
        measure_new_values(compilation)
        self.compilation, self.slots, self.request = compilation, slots, records.read(compilation, Request)
        self._model = self.request.cost_model(compilation.workspace)
        self._bounds = noise.result_bounds(records.read(compilation, Signature), self.request)
        self._read()

    def _read(self) -> None:
        program, keys = self.compilation.program, Keys.of(self.slots, self.request.rotations, self._model)
        self.recipes = Recipes(program, self.compilation.material_bindings, keys)
        self.graph = LevelGraph(program.function(), self.recipes, self._bounds, self.request.feedback)
        self.depth = max(path_depths(program.function().body.block, self.recipes.levels).values(), default=0)

    def unrolls_for(self, config: CkksConfig) -> bool:
        return has_loops(self.compilation.program) and (
            config.precision_bits is not None or self.depth <= config.max_depth
        )

    def unroll(self, levels: int | None) -> None:
        """Unrolls the loops that use up levels, until a round fills `levels`, or wholly for None."""
        unroll_to_fill(self.compilation.program, self.recipes.levels, levels)
        self._read()

    def unroll_for(self, config: CkksConfig) -> None:
        if self.unrolls_for(config):
            self.unroll(None if config.precision_bits is None else config.max_depth)

    def copy(self) -> "Problem":
        return Problem(fork(self.compilation), self.slots)

    def costs(self, config: CkksConfig) -> Costs:
        return Costs(config, self.compilation.material_bindings, self._model)

    def solve(self, config: CkksConfig) -> Levels | None:
        arguments = enumerate(self.request.earlier.arguments if self.request.earlier else ())
        return assign_levels(self.graph, self.costs(config), {at: x.depth for at, x in arguments if not x.public})

    def settle(self, levels: Levels, config: CkksConfig) -> Plan:
        """Writes the solution into the program, after which there is nothing left to solve."""
        program = self.compilation.program
        write_levels(self.graph, levels, config)
        write_noise(program.function(), self.recipes, config)
        return Plan.of(records.without_records(program), used_materials(program, self.compilation.material_bindings))

    def too_shallow(self, config: CkksConfig) -> str:
        if self.request.earlier is not None:
            return (
                f"The model needs a depth of {self.depth}, and the inputs of this interface do not have the levels for "
                "it. Build without interface= and make new keys, or allow more error with tolerance=."
            )
        if config.precision_bits is not None:
            return (
                f"{config} cannot run this model: a polynomial needs more levels than lie between two bootstraps, or a "
                "bootstrap's error would pass the tolerance. Raise max_depth or precision_bits, or leave config= out."
            )
        if self.graph.has_bootstraps:
            return f"The program has bootstraps, and {config} cannot run them. Use CkksConfig.for_bootstrapping()."
        loops = " in each step, without end" if depth_without_bootstrapping(self.graph) is None else ""
        return (
            f"The model needs a depth of {self.depth}{loops}, and {noise.SPARE_BITS} spare bits above its results; "
            f"{config} does not have that. Raise max_depth or first_bits, use CkksConfig.for_bootstrapping(), or leave "
            "config= out."
        )
