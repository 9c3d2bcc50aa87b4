"""The CKKS state equations over open states: exact where everything is known, and otherwise only what still follows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from xdsl.ir import Operation

from ringloom.ckks import state as exact
from ringloom.ckks.algorithms import polynomials
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ir.attributes import PlainData, get_attribute
from ringloom.ir.operations import StateEquation
from ringloom.ir.types import State

FACTS = ("depth", "scale", "components", "domain")
STORAGE_FACTS = ("primes", "residues", "device")
NTT, COEFFICIENT = "ntt", "coefficient"

Facts = Mapping[str, PlainData]


def known_state(facts: Facts) -> exact.State | None:
    """The engine's state for a value whose depth, scale and components are all known."""
    depth, scale, components = facts.get("depth"), facts.get("scale"), facts.get("components")
    if depth is None or scale is None or components is None:
        return None
    return exact.State(depth, float(scale), components, facts.get("domain") != COEFFICIENT)


def state_facts(state: exact.State) -> Facts:
    """The facts for an engine's state."""
    domain = NTT if state.ntt else COEFFICIENT
    return {"depth": state.depth, "scale": state.scale, "components": state.components, "domain": domain}


def storage_facts(config: CkksConfig | None, depth: int | None, device: object = None) -> Facts:
    """How a value is held. Montgomery's form never leaves a kernel, so its residues are the standard ones."""
    primes = None if config is None or depth is None else tuple(config.ring.moduli[at] for at in config.basis(depth))
    return {"primes": primes, "residues": "standard", "device": device and str(device).partition(":")[0]}


def _equation(
    partial: Callable[..., Facts], complete: Callable[..., exact.State], arity: int | None = 1
) -> StateEquation:
    """`complete(op, config, *states)` where it applies, else `partial(op, *facts)`, on the first `arity` operands."""

    def equation(op: Operation, operands: Sequence[State], config: CkksConfig | None) -> Sequence[Facts]:
        operands = operands[: -1 if arity is None else arity]
        states = [known_state(operand) for operand in operands]
        if config is None or None in states:
            return [partial(op, *operands)] * len(op.results)
        return [state_facts(complete(op, config, *states))] * len(op.results)

    return equation


def _apply(function: Callable[..., PlainData], name: str, *operands: Facts) -> PlainData:
    values = [operand.get(name) for operand in operands]
    return None if None in values else function(*values)


def _kept(op: Operation, x: Facts) -> Facts:
    return {**{name: x.get(name) for name in FACTS}, "domain": NTT}


def _sum(op: Operation, a: Facts, b: Facts) -> Facts:
    alike = a.get("depth") is not None and all(a.get(name) == b.get(name) for name in ("depth", "scale"))
    return {
        "depth": _apply(max, "depth", a, b),
        "scale": a.get("scale") if alike else None,
        "components": 3 if 3 in (a.get("components"), b.get("components")) else _apply(max, "components", a, b),
        "domain": NTT,
    }


def _product(op: Operation, a: Facts, b: Facts) -> Facts:
    level = a.get("depth") is not None and a.get("depth") == b.get("depth")
    return {
        "depth": _apply(max, "depth", a, b),
        "scale": _apply(lambda x, y: float(x) * y, "scale", a, b) if level else None,
        "components": a.get("components") if b.get("components") == 1 else 3 if op.name.endswith("multiply") else None,
        "domain": NTT,
    }


def _deeper(op: Operation, *operands: Facts, levels: int = 1) -> Facts:
    depth = _apply(lambda *depths: max(depths) + levels, "depth", *operands)
    return {"depth": depth, "scale": get_attribute(op, "scale"), "components": 2, "domain": NTT}


def _stated(op: Operation, components: int | None) -> Facts:
    depth, scale = get_attribute(op, "depth", 0), get_attribute(op, "scale")
    return {"depth": depth, "scale": scale, "components": components, "domain": NTT}


def _switched(op: Operation, x: Facts) -> Facts:
    return {**_kept(op, x), "components": 2}


def polynomial_levels(op: Operation) -> int:
    """The levels that a polynomial spends, with one for mapping another Chebyshev interval to [-1, 1]."""
    basis, interval = get_attribute(op, "basis", "chebyshev"), get_attribute(op, "interval", (-1, 1))
    return polynomials.levels(get_attribute(op, "coefficients"), basis, interval)


add = _equation(_sum, lambda op, config, a, b: exact.add(config, a, b), 2)
multiply = _equation(_product, lambda op, config, a, b: exact.multiply(config, a, b), 2)
negate = to_ntt = _equation(_kept, lambda op, config, x: replace(x, ntt=True))
relinearize = _equation(_switched, lambda op, config, x: exact.relinearize(x))
rotate = _equation(_switched, lambda op, config, x: exact.rotate(x))
from_ntt = _equation(lambda op, x: {**_kept(op, x), "domain": COEFFICIENT}, lambda op, config, x: replace(x, ntt=False))
drop_to = _equation(
    lambda op, x: _stated(op, x.get("components")),
    lambda op, config, x: exact.drop_to(config, x, get_attribute(op, "depth"), get_attribute(op, "scale")),
)
_rescaled_transform = _equation(
    _deeper,
    lambda op, config, *states: exact.linear_transform(
        config, max(states, key=lambda x: x.depth), get_attribute(op, "scale")
    ),
    None,
)
polynomial = _equation(
    lambda op, x: _deeper(op, x, levels=polynomial_levels(op)),
    lambda op, config, x: exact.polynomial(config, x, 2 ** polynomial_levels(op) - 1, get_attribute(op, "scale")),
)
bootstrap = _equation(
    lambda op: _stated(op, 2),
    lambda op, config: exact.fresh(config, get_attribute(op, "depth", 0), get_attribute(op, "scale")),
    0,
)
encode = _equation(
    lambda op: _stated(op, 1),
    lambda op, config: exact.fresh(config, get_attribute(op, "depth", 0), get_attribute(op, "scale"), 1),
    0,
)
_always_rescale = _equation(
    lambda op, x: {**_kept(op, x), "depth": _apply(lambda depth: depth + 1, "depth", x), "scale": None},
    lambda op, config, x: exact.rescale(config, x),
)


def block_transform(op: Operation, operands: Sequence[State], config: CkksConfig | None) -> Sequence[Facts]:
    """With `rescale = false`, the state that one rescale takes to the usual result."""
    results = _rescaled_transform(op, operands, config)
    if get_attribute(op, "rescale", True):
        return results
    depth = _apply(lambda depth: depth - 1, "depth", results[0])
    scale = results[0].get("scale")
    scale = None if config is None or depth is None or scale is None else scale * config.group(depth)
    return [{**results[0], "depth": depth, "scale": scale}] * len(results)


def rescale(op: Operation, operands: Sequence[State], config: CkksConfig | None) -> Sequence[Facts]:
    """With a plaintext whose scale is open, only what holds with and without the rescale."""
    if len(operands) == 1 or operands[1].get("scale") not in (None, 1):
        return _always_rescale(op, operands, config)
    if operands[1].get("scale") == 1:
        return operands[:1]
    return [{"components": operands[0].get("components"), "domain": NTT if operands[0].get("domain") == NTT else None}]


def prepare(op: Operation, operands: Sequence[State], config: CkksConfig | None) -> Sequence[Facts]:
    source, x = operands
    if get_attribute(op, "source_role") == "plaintext":
        return [{**_kept(op, source), "components": 1}]
    depth, scale = x.get("depth"), get_attribute(op, "scale")
    if scale is None and get_attribute(op, "scale_mode") == "ciphertext_scale":
        scale = x.get("scale")
    elif scale is None and config is not None and depth in config.depths:
        scale = config.plaintext_scale(depth)
    return [{"depth": depth, "scale": scale, "components": 1, "domain": NTT}]
