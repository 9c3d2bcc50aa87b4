"""Checks the options of `build` that name positions, accuracies and parties."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from numbers import Integral, Real

import torch
from torch import Tensor

from ringloom.ckks import CkksConfig
from ringloom.ckks.parameters.config import MAX_PARTIES, with_chain
from ringloom.client.names import Names, position_of
from ringloom.compile.tensor.signature import Signature
from ringloom.support.errors import InputError, PlanningError
from ringloom.support.trees import nest, walk


def checked_position(position: object, count: int, option: str, noun: str) -> int:
    if isinstance(position, bool) or not isinstance(position, Integral) or not 0 <= int(position) < count:
        raise InputError(f"{option} names the {noun} {position!r}, but the positions run from 0 to {count - 1}")
    return int(position)


def _position(key: object, names: Names, option: str, noun: str) -> int:
    if isinstance(key, str):
        return position_of(names, key, option, noun)
    return checked_position(key, len(names), option, noun)


def by_position(given: object, names: Names, option: str, noun: str = "input") -> object:
    """A mapping with positions in place of its names. Anything else stays as it is."""
    if not isinstance(given, Mapping):
        return given
    entries = {_position(key, names, option, noun): value for key, value in given.items()}
    if len(entries) < len(given):
        raise InputError(f"{option} has one {noun} both by its name and by its position; give it once")
    return entries


def _result_names(signature: Signature) -> Names:
    """A tensor at the top of a mapping goes by its key."""
    paths = [path for path, _ in walk(nest(signature.structure, iter(signature.results)))]
    return [path[0] if len(path) == 1 and isinstance(path[0], str) else None for path in paths]


def broadcast_bound(bound: object, shape: tuple[int, ...], name: str) -> Tensor:
    """A finite float64 tensor that broadcasts to `shape`."""
    try:
        tensor = torch.as_tensor(bound, dtype=torch.float64).detach().cpu().clone()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a number or a tensor, not {bound!r}") from None
    if tensor.dim() > len(shape) or any(a not in (1, b) for a, b in zip(tensor.shape[::-1], shape[::-1], strict=False)):
        raise InputError(f"{name} has the shape {tuple(tensor.shape)}, which does not broadcast to {shape}")
    if not tensor.isfinite().all():
        raise InputError(f"{name} must be finite")
    return tensor


def public_positions(public: Iterable[int | str] | int, names: Names) -> set[int]:
    given = public if isinstance(public, Iterable) and not isinstance(public, str) else [public]
    positions = {_position(key, names, "public", "input") for key in given}
    if len(positions) == len(names):
        raise InputError("every input is public, so there is nothing to encrypt; leave one out of public=")
    return positions


def checked_tolerance(tolerance: object) -> float:
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 < float(tolerance) < math.inf:
        raise InputError(f"tolerance must be a positive number, such as 1e-3, not {tolerance!r}")
    return float(tolerance)


def checked_parties(parties: object, fixed: CkksConfig | None, is_interface: bool) -> int | None:
    """The number of parties, or None for one key holder. `fixed` are the parameters of `config=` or `interface=`."""
    if parties is None:
        return None if fixed is None else fixed.parties
    if (
        isinstance(parties, bool)
        or not isinstance(parties, Integral)
        or not 1 <= (count := int(parties)) <= MAX_PARTIES
    ):
        raise InputError(f"parties must be a whole number from 2 to {MAX_PARTIES}, or 1 for a client, not {parties!r}")
    if fixed is not None and (is_interface or fixed.parties) and fixed.holders != count:
        given = "interface" if is_interface else "config"
        raise PlanningError(f"The {given} has parties={fixed.holders}, not {count}. Leave parties= or {given}= out.")
    return count if count > 1 else None


def for_parties(config: CkksConfig | None, parties: int | None) -> CkksConfig | None:
    """The same primes, with the noise of so many parties."""
    if config is None or parties is None:
        return config
    if config.precision_bits is not None:
        raise PlanningError(
            f"{config} is for bootstrapping, and several parties cannot make the keys of a bootstrap. "
            "Give parameters with enough levels, or leave config= out."
        )
    return with_chain(config.chain, **asdict(config) | {"parties": parties})


def absolute_bounds(atol: object, signature: Signature) -> tuple[Tensor | None, ...]:
    """The bound that `atol` sets on each result; `None` where `tolerance` applies."""
    results = signature.results
    atol = by_position(atol, _result_names(signature), "atol", "result")
    given = atol if isinstance(atol, Mapping) else {} if atol is None else dict.fromkeys(range(len(results)), atol)
    bounds: list[Tensor | None] = [None] * len(results)
    for position, bound in given.items():
        tensor = broadcast_bound(bound, results[position].shape, f"atol of result {position}")
        if not (tensor > 0).all():
            raise InputError(f"atol of result {position} must be positive: CKKS is never exact")
        bounds[position] = tensor
    return tuple(bounds)


def checked_feedback(feedback: object, steps: object, signature: Signature) -> tuple[dict[int, int], int]:
    """The inputs that results return to, by result, and how often they do."""
    if not feedback and steps is None:
        return {}, 0
    if not isinstance(feedback, Mapping) or not feedback:
        raise InputError("feedback must be {output position: input position}, and steps has a meaning only with it")
    if isinstance(steps, bool) or not isinstance(steps, Integral) or int(steps) < 1:
        raise InputError(f"with feedback, steps must say how many calls may follow each other, not {steps!r}")
    outputs = _result_names(signature)
    inputs = [argument.name for argument in signature.arguments]
    pairs = {
        _position(output, outputs, "feedback", "result"): _position(position, inputs, "feedback", "input")
        for output, position in feedback.items()
    }
    if len(set(pairs.values())) < len(pairs):
        raise InputError("feedback sends two results to one input")
    for output, position in pairs.items():
        result, argument = signature.results[output], signature.arguments[position]
        if argument.public:
            raise InputError(
                f"feedback sends result {output} to input {position}, which is public; results are encrypted"
            )
        if result.shape != argument.shape:
            raise InputError(
                f"feedback sends result {output} of shape {result.shape} to input {position} of shape {argument.shape}"
            )
    return pairs, int(steps)
