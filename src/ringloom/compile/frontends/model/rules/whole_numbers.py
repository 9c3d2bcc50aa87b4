"""What integers change about a call: its scalars are truncated, its result may wrap, and it may take indices."""

import math

import torch
from torch import Tensor

from ringloom.compile.frontends.model.rules.table import RULES, Call, Unsupported
from ringloom.compile.tensor.emitter import Traced, is_secret

# The parameters that PyTorch converts to the result's dtype.
_STORED = ("value", "fill_value", "threshold", "min_val", "max_val", "alpha", "beta")
# Up to here float64 holds every whole number.
_EXACT = 2**53
# These only select among their operands' elements, so their results cannot outgrow a dtype.
_SELECTIONS = "where masked_fill maximum minimum fmax fmin max min amax amin clamp clip clamp_min clamp_max relu sign"


def with_whole_scalars(call: Call) -> Call:
    """The call with the numbers that an integer or Boolean result would store: `masked_fill(mask, 2.7)` stores 2."""
    if not isinstance(call.result, Tensor) or call.result.is_floating_point():
        return call
    dtype, named = call.result.dtype, call.named
    if call.on_integers and (limited := call.dtypes[0]) != torch.bool:
        limits = torch.iinfo(limited)
        for number in map(named.get, ("other", "min", "max")):
            if isinstance(number, int) and not limits.min <= number <= limits.max:
                raise Unsupported(f"{call.name} takes {number}, which {limited} cannot hold; convert to float first")
    constants = [x.double() for x in call.tensors if isinstance(x, Tensor)]
    if dtype == torch.int64 and any((x.abs() > _EXACT).any() for x in constants):
        raise Unsupported(f"{call.name} takes an integer beyond 2^53, next to which encrypted data is lost")
    changes: dict[str, object] = {}
    for name in _STORED:
        if isinstance(value := named.get(name), int | float) and math.isfinite(value):
            changes[name] = torch.tensor(bool(value) if dtype == torch.bool else int(value)).to(dtype).item()
        elif isinstance(value, Traced) and value.encrypted and any(each.is_floating_point for each in call.dtypes):
            raise Unsupported(f"{call.name} rounds its value to {dtype}, which encrypted data cannot; use floats")
        elif isinstance(value, Traced | Tensor):
            changes[name] = value.to(dtype)
    return call.changed(changes)


def may_wrap(call: Call) -> bool:
    """Whether the result is of an integer dtype that its values could outgrow."""
    if not isinstance(call.result, Tensor) or call.result.is_floating_point() or call.result.is_complex():
        return False
    dtype = call.result.dtype
    if dtype == torch.bool:
        return False
    keeps_elements = call.name in _SELECTIONS.split() or (call.name in RULES and RULES[call.name].public)
    same = all(
        each == dtype or each == torch.bool for x, each in zip(call.tensors, call.dtypes, strict=True) if is_secret(x)
    )
    return not (keeps_elements and same) or bool(call.named.get("accumulate"))


def note_indices(call: Call) -> None:
    """Records the indices and class labels among a call's operands, with the values that PyTorch accepts for them."""
    named = call.named
    if call.name == "embedding":
        call.indices.note(named["indices"], named["weight"].shape[0])
    elif call.name == "one_hot":
        call.indices.note(named["self"], call.shape[-1])
    elif {"self", "target", "ignore_index"} <= named.keys() and named["target"].ndim < named["self"].ndim:
        scores = named["self"]
        call.indices.note(named["target"], scores.shape[min(1, scores.ndim - 1)], named["ignore_index"])
