"""The state equations: the depth, scale and components that each operation leaves, as pure functions.

Every evaluator and every pass takes them from here. What cannot be done right raises `StateError`.

Each value carries its actual scale, and nothing is rounded to a power of two. Every depth has a *usual* scale,
`config.scale_at(depth)`: the one that a product of two usual values has after its rescale. Values that you encrypt,
multiply and rescale in the ordinary way are always at it, so any two can be added.

- Of two operands at different depths, the shallower is dropped. If its scale has to change, it is multiplied by an
  integer and rescaled on the way, which costs the other operand nothing.
- In a sum at equal depth, the operand of smaller scale is multiplied by the ratio of the scales, if that is an integer
  to within the noise. So `x * x + x` works before the rescale.
- Anything else raises `StateError`: a ratio that is no integer, a product too large for the modulus, a rescale of a
  value that was not multiplied, a `scale=` so small that only noise would be left, a rotation of three components.
"""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import NamedTuple

from ringloom.ckks.parameters.config import CkksConfig
from ringloom.support.errors import StateError

# Scales that differ by no more than this differ only by the rounding of floats.
_FLOAT_SLACK = 2.0**-49


@dataclass(frozen=True, slots=True)
class State:
    """The state of a ciphertext, or with one component of a plaintext. `ntt` is false in the coefficient domain."""

    depth: int
    scale: float
    components: int = 2
    ntt: bool = True


class Adjustment(NamedTuple):
    """Keep the limbs of `depth`, multiply by `factor`, and divide down to `result.depth` if that is deeper."""

    depth: int
    factor: int
    result: State

    def changes(self, x: State) -> bool:
        return self.factor != 1 or self.result.depth != x.depth


def _describe(x: State) -> str:
    return f"scale 2^{math.log2(x.scale):.9g} at depth {x.depth}"


def _unchanged(x: State) -> Adjustment:
    return Adjustment(x.depth, 1, State(x.depth, x.scale, x.components))


def _whole(config: CkksConfig, ratio: float, scale: float) -> int | None:
    """The integer that `ratio` is, if the difference stays below the noise of a value at `scale`."""
    factor = round(ratio)
    noise = 4 * math.sqrt(config.n) / min(scale, config.scale)
    return factor if factor and abs(ratio - factor) <= ratio * max(noise, _FLOAT_SLACK) else None


def _reach(config: CkksConfig, x: State, depth: int, scale: float) -> Adjustment | None:
    """Through as few of the levels in between as will do."""
    ratio = scale / x.scale
    for start in range(depth, x.depth - 1, -1):
        ratio *= config.group(start) if start < depth else 1
        if factor := _whole(config, ratio, min(scale, x.scale)):
            return Adjustment(start, factor, State(depth, scale, x.components))
        if ratio > 2.0**60:
            break
    return None


def _fitted(config: CkksConfig, x: State, action: str) -> State:
    if math.log2(x.scale) + 1 > math.log2(config.modulus(x.depth)):
        raise StateError(
            f"{action} would have {_describe(x)}, where the modulus has only {config.modulus(x.depth).bit_length()} "
            "bits. Rescale after each product, or use a larger max_depth, or bootstrap."
        )
    return x


def _is_depth(depth: object) -> bool:
    return isinstance(depth, int | Integral) and not isinstance(depth, bool)


def _check_depth(config: CkksConfig, depth: int, action: str) -> None:
    if depth > config.max_depth:
        raise StateError(
            f"{action} would reach depth {depth}, and max_depth is {config.max_depth}. "
            "Use a larger max_depth, or bootstrap first."
        )


def _check_linear(x: State, action: str) -> None:
    if x.components > 2:
        raise StateError(f"{action} needs two components, and this ciphertext has {x.components}. Relinearize it.")


def fresh(config: CkksConfig, depth: int = 0, scale: float | None = None, components: int = 2) -> State:
    """The state of an encryption, or with one component of an encoding."""
    if not _is_depth(depth) or not 0 <= depth <= config.max_depth:
        raise StateError(f"A depth is an integer from 0 to max_depth = {config.max_depth}, not {depth!r}.")
    return _fitted(config, State(int(depth), _target(config, depth, scale), components), "The value")


def _target(config: CkksConfig, depth: int, scale: float | None) -> float:
    if scale is None:
        return config.scale_at(depth)
    if not isinstance(scale, float | Real) or not 1 <= scale < 2.0**1000:
        raise StateError(f"A scale is a finite number of at least 1, not {scale!r}.")
    return float(scale)


def _is_all_noise(config: CkksConfig, depth: int, scale: float) -> bool:
    """Whether a division down to this scale leaves a rounding error, about N / 6, as large as a value near 1."""
    return scale < min(config.n, config.scale_at(depth) / 4)


def _result_scale(config: CkksConfig, x: State, depth: int, scale: float | None) -> float:
    """The scale that an operation on x was asked to end at."""
    wanted = _target(config, depth, scale)
    if wanted < x.scale and _is_all_noise(config, depth, wanted):
        raise StateError(
            f"At scale {wanted:g}, only noise would be left of a value of {_describe(x)}. "
            f"Leave scale= out for the usual one, 2^{math.log2(config.scale_at(depth)):.0f}."
        )
    return wanted


def _usual_scale(config: CkksConfig, x: State, depth: int) -> float:
    """A usual scale, or that of an unrescaled product, becomes the same at `depth`. Any other stays."""
    if math.isclose(x.scale, config.scale_at(x.depth), rel_tol=_FLOAT_SLACK):
        return config.scale_at(depth)
    if math.isclose(x.scale, config.scale_at(x.depth) * config.plaintext_scale(x.depth), rel_tol=_FLOAT_SLACK):
        return config.scale_at(depth) * config.plaintext_scale(depth)
    return x.scale


def adjust(config: CkksConfig, x: State, depth: int, scale: float | None = None) -> Adjustment:
    """The way to `depth`. A value at its usual scale arrives at the usual scale, unless `scale` names another."""
    if not _is_depth(depth) or depth < x.depth:
        raise StateError(
            f"A value at depth {x.depth} cannot drop to depth {depth!r}: a depth is whole, and only grows."
        )
    depth = int(depth)
    _check_depth(config, depth, "Dropping")
    wanted = _usual_scale(config, x, depth) if scale is None else _result_scale(config, x, depth, scale)
    adjustment = _reach(config, x, depth, wanted) or (_reach(config, x, depth, x.scale) if scale is None else None)
    if adjustment is None:
        raise StateError(
            f"No integer factor leads from {_describe(x)} to {_describe(State(depth, wanted))}. Drop one level more."
        )
    _fitted(config, adjustment.result, "The dropped value")
    return adjustment


def drop_to(config: CkksConfig, x: State, depth: int, scale: float | None = None) -> State:
    return adjust(config, x, depth, scale).result


def align_sum(config: CkksConfig, a: State, b: State) -> tuple[Adjustment, Adjustment]:
    """Brings both to the deeper one's depth and to one scale: the deeper one's if possible, else the larger."""
    if a.depth == b.depth and a.scale == b.scale:
        return _unchanged(a), _unchanged(b)
    depth = max(a.depth, b.depth)
    preferred, other = sorted((a, b), key=lambda x: (x.depth, x.scale), reverse=True)
    for scale in (preferred.scale, other.scale):
        first, second = _reach(config, a, depth, scale), _reach(config, b, depth, scale)
        if first and second:
            _fitted(config, first.result, "The sum")
            return first, second
    raise StateError(
        f"Cannot add a value of {_describe(a)} to one of {_describe(b)}: the ratio of the scales is no integer. "
        "Bring both to one scale with drop_to(x, depth + 1, scale)."
    )


def add(config: CkksConfig, a: State, b: State) -> State:
    """The state of a sum or a difference. Either operand may be a plaintext."""
    first, _ = align_sum(config, a, b)
    return State(first.result.depth, first.result.scale, max(a.components, b.components))


def align_product(config: CkksConfig, a: State, b: State) -> tuple[Adjustment, Adjustment]:
    """Drops the shallower one to the other's depth."""
    if a.depth == b.depth:
        return _unchanged(a), _unchanged(b)
    depth = max(a.depth, b.depth)
    return adjust(config, a, depth), adjust(config, b, depth)


def multiply(config: CkksConfig, a: State, b: State) -> State:
    """The state of a product, neither relinearized nor rescaled. Either operand may be a plaintext."""
    if min(a.components, b.components) > 1:
        _check_linear(a, "A product")
        _check_linear(b, "A product")
    first, second = (adjustment.result for adjustment in align_product(config, a, b))
    product = State(first.depth, first.scale * second.scale, a.components + b.components - 1)
    return _fitted(config, product, "The product")


def plaintext_for_sum(x: State) -> State:
    """How values are encoded to be added to x."""
    return State(x.depth, x.scale, 1)


def plaintext_for_product(config: CkksConfig, x: State, scale: float | None = None) -> State:
    """How values are encoded to multiply x."""
    return State(x.depth, config.plaintext_scale(x.depth) if scale is None else _target(config, x.depth, scale), 1)


def relinearize(x: State) -> State:
    return State(x.depth, x.scale, min(x.components, 2))


def rescale(config: CkksConfig, x: State) -> State:
    _check_depth(config, x.depth + 1, "The rescale")
    scale, usual = x.scale / config.group(x.depth), config.scale_at(x.depth + 1)
    if _is_all_noise(config, x.depth + 1, scale):
        raise StateError(
            f"Rescaling a value of {_describe(x)} would leave only noise. Rescale once after each product, not more."
        )
    return State(x.depth + 1, usual if math.isclose(scale, usual, rel_tol=_FLOAT_SLACK) else scale, x.components)


def rotate(x: State) -> State:
    """The state of a rotation or a conjugation."""
    _check_linear(x, "A rotation")
    return replace(x, ntt=True)


def linear_transform(config: CkksConfig, x: State, scale: float | None = None) -> State:
    """One level, to the usual scale or any other: the diagonals' own scale makes up the difference."""
    _check_linear(x, "A linear transform")
    _check_depth(config, x.depth + 1, "The linear transform")
    result = _fitted(config, State(x.depth + 1, _result_scale(config, x, x.depth + 1, scale)), "The linear transform")
    if result.scale * config.group(x.depth) / x.scale < min(config.n, config.plaintext_scale(x.depth) / 4):
        raise StateError(f"A linear transform of a value of {_describe(x)} has no room for its diagonals. Rescale it.")
    return result


def polynomial_levels(degree: int) -> int:
    """⌈log2(degree + 1)⌉, and one for a constant."""
    return max(degree.bit_length(), 1)


def polynomial(config: CkksConfig, x: State, degree: int, scale: float | None = None) -> State:
    """The state of a polynomial in x itself: the Chebyshev basis on [-1, 1], or the power basis."""
    _check_linear(x, "A polynomial")
    depth = x.depth + polynomial_levels(degree)
    _check_depth(config, depth, f"A polynomial of degree {degree}")
    return _fitted(config, State(depth, _result_scale(config, x, depth, scale)), "The polynomial")


def bootstrap(config: CkksConfig, x: State, depth: int = 0, scale: float | None = None) -> State:
    """The state after a bootstrap that returns at `depth`."""
    if config.bootstrap_levels is None:
        raise StateError(f"{config} has no levels for a bootstrap. Use CkksConfig.for_bootstrapping().")
    _check_linear(x, "A bootstrap")
    result = fresh(config, depth, scale)
    return replace(result, scale=_result_scale(config, x, result.depth, scale))
