"""Takes a packed program to CKKS operations under given parameters, or says why they do not suffice."""

from functools import partial

from ringloom.ckks import CkksConfig
from ringloom.compile.planning import noise
from ringloom.compile.planning.costs import Costs
from ringloom.compile.planning.levels import assign_levels, depth_without_bootstrapping
from ringloom.compile.planning.lowering import lower
from ringloom.compile.planning.operations import levels_used, path_depths
from ringloom.compile.planning.problem import Profile, level_graph, plan_request, profile_of
from ringloom.errors import PlanningError
from ringloom.ir.rewriting import reconcile_types
from ringloom.pipeline import Compilation


def lower_to_ckks(compilation: Compilation, config: CkksConfig) -> int:
    """Lowers a packed program in place, leaves its `Profile`, and returns the number of operations that it replaced."""
    graph, costs = level_graph(compilation), Costs.of(config, compilation)
    levels = assign_levels(graph, costs, plan_request(compilation).input_depths)
    if levels is None:
        raise PlanningError(too_shallow(compilation, config))
    compilation.workspace[Profile] = profile_of(graph, levels, config)
    replaced = lower(graph, levels, costs)
    reconcile_types(compilation.program)
    return len(replaced)


def logical_depth(compilation: Compilation) -> int:
    levels = partial(levels_used, materials=compilation.material_bindings)
    return max(path_depths(compilation.program.function().body.block, levels).values(), default=0)


def too_shallow(packed: Compilation, config: CkksConfig) -> str:
    request, depth = plan_request(packed), logical_depth(packed)
    if request.bounds is not None:
        return (
            f"The model needs a depth of {depth}, and the inputs of this interface do not have the levels for it. "
            "Build without interface= and make new keys, or allow more error with tolerance=."
        )
    if config.precision_bits is not None:
        return (
            f"{config} cannot run this model: a polynomial needs more levels than lie between two bootstraps, or a "
            "bootstrap's error would pass the tolerance. Raise max_depth or precision_bits, or leave config= out."
        )
    loops = " in each step, without end" if depth_without_bootstrapping(level_graph(packed)) is None else ""
    return (
        f"The model needs a depth of {depth}{loops}, and {noise.SPARE_BITS} spare bits above its results; {config} "
        "does not have that. Raise max_depth or first_bits, use CkksConfig.for_bootstrapping(), or leave config= out."
    )
