"""What each value of a packed program would need of a bootstrap."""

import math

from xdsl.ir import Operation, SSAValue

from ringloom.compile.checks.guard import is_evidence
from ringloom.compile.checks.watches import Exposure
from ringloom.compile.ops.polynomial import coefficients_of
from ringloom.compile.planning.graph import Vertex
from ringloom.compile.planning.sites import Need
from ringloom.compile.tensor.emitter import Materials
from ringloom.compile.tensor.values import WATCHED_SENSITIVITY, facts_of, layout_of
from ringloom.ir import get_attribute
from ringloom.ir.dialects import ckks, logical
from ringloom.ir.rewriting import users


def is_restorable(vertex: Vertex) -> bool:
    return bool(vertex.values) and not is_evidence(vertex.values[0]) and not layout_of(vertex.values[0]).digits


def is_guard(op: Operation) -> bool:
    return not op.regions and any(map(is_evidence, op.results))


def need_of(
    vertex: Vertex, exposures: dict[SSAValue, Exposure], idle: dict[SSAValue, float], materials: Materials
) -> Need:
    others = [op for value in vertex.values for op in users(value) if not is_guard(op)]
    are_series = bool(others) and all(isinstance(op, logical.Polynomial) for op in others)
    # The guard watches the bootstrapped copy, so noise that takes it out of a polynomial's interval is flagged.
    watched = get_attribute(others[0], WATCHED_SENSITIVITY) if are_series and len(vertex.values) == 1 else None
    series = None
    if are_series and all(map(_may_change, others)):
        series = tuple(
            (tuple(coefficients_of(op, materials).tolist()), facts_of(op.results[0]).sensitivity) for op in others
        )
    return Need(
        vertex.count,
        vertex.times,
        max(vertex.period, 2),
        vertex.magnitude or 1.0,
        math.hypot(vertex.sensitivity if watched is None else watched, *(idle.get(x, 0.0) for x in vertex.values)),
        tuple(exposures[value] for value in vertex.values),
        series,
        ckks.stated_variant(vertex.op) if isinstance(vertex.op, logical.Bootstrap) else {},
    )


def _may_change(polynomial: Operation) -> bool:
    """A watch on its result, or on whether it is decided, counts on its coefficients as they are."""
    return not get_attribute(polynomial, "decided") and not any(map(is_guard, users(polynomial.results[0])))
