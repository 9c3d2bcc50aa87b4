"""The boundary of an entry function: binds and checks its arguments, and gives its results their structure."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ringloom.backend.running.context import ExecutionContext
from ringloom.backend.running.registry import as_result
from ringloom.ckks.encoding import as_numbers
from ringloom.ckks.keys.evaluation import PublicKey
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.state import State
from ringloom.ckks.values import Ciphertext, Plaintext, Value
from ringloom.ir import Program, get_attribute, state_of, value_role
from ringloom.ir.analysis.state import config_in, declared_state
from ringloom.ir.ckks_state import NTT, STORAGE_FACTS, storage_facts
from ringloom.ir.descriptors import decode_structure, load_json
from ringloom.ir.dialects import arith
from ringloom.ir.specs import input_spec_of
from ringloom.support.errors import InputError, KeyMismatchError, StateError

INPUT_NAMES = "ringloom.input_names"
OUTPUT_STRUCTURE = "ringloom.output_structure"
ONE_SLOT = "An input with slots=1 does not broadcast: repeat its value before you encrypt it, and declare that length"


def _metadata(program: Program, function: FuncOp, name: str) -> Any:
    """A module attribute, which describes the function `main` or the only one."""
    described = function.sym_name.data == "main" or len(program.functions) == 1
    return get_attribute(program.module, name) if described else None


def hint_for(name: str) -> str:
    """The name hint by which an argument is known when a pass moves it. xDSL would drop a last `_1`."""
    hint = re.sub(r"^(?=\d|$)|[^\w.]", "_", name, flags=re.ASCII)
    return re.sub(r"_\d+$", r"\g<0>_", hint)


def argument_names(program: Program, function: FuncOp) -> tuple[str, ...]:
    """The recorded names while they fit the function's arguments, and otherwise those that the text gives them."""
    hints = tuple(argument.name_hint or f"arg{argument.index}" for argument in function.args)
    distinct = len(set(hints)) == len(hints)
    recorded = _metadata(program, function, INPUT_NAMES)
    if isinstance(recorded, tuple) and all(isinstance(name, str) for name in recorded):
        known = {hint_for(name): name for name in recorded}
        names = tuple(known.get(hint, hint) for hint in hints)
        moved = distinct and any(new != old and new in recorded for new, old in zip(names, recorded, strict=False))
        if len(set(recorded)) == len(recorded) == len(hints) and not moved:
            return recorded
        hints = names
    return hints if distinct else tuple(f"arg{index}" for index in range(len(hints)))


def bind_arguments(names: Sequence[str], arguments: Sequence[object], keywords: Mapping[str, object]) -> list[object]:
    """One value for each name, from positional and keyword arguments."""
    rest = names[len(arguments) :]
    if len(arguments) > len(names) or set(keywords) != set(rest):
        given = ", ".join((f"{len(arguments)} by position", *keywords))
        raise InputError(f"The program takes ({', '.join(names)}), but was given: {given}.")
    return [*arguments, *(keywords[name] for name in rest)]


def as_tensor(values: torch.Tensor | NDArray[Any]) -> torch.Tensor:
    """A tensor as it is. An array is copied only if PyTorch cannot share its memory."""
    if isinstance(values, torch.Tensor):
        return values
    if values.dtype.kind not in "biufc" or type(values) is not np.ndarray or not values.dtype.isnative:
        values = as_numbers(values, "An array among the arguments")
    return torch.from_numpy(values if values.flags.writeable and min(values.strides, default=0) >= 0 else values.copy())


def needs_encryption(argument: SSAValue, value: object) -> bool:
    """Whether clear values stand where the program takes a ciphertext."""
    return value_role(argument) == "encrypted" and isinstance(value, torch.Tensor | np.ndarray | list | tuple)


def _encrypted(name: str, argument: SSAValue, values: Any, key: PublicKey) -> Ciphertext:
    """Encrypts clear values in the state that an argument declares, once their shape has been checked."""
    spec, state = input_spec_of(argument), declared_state(argument, key.config)
    if spec is not None:
        shape = tuple(np.shape(values))
        slots = key.config.slots if spec.slots == "full" else spec.slots
        if shape[-1:] != (slots,) or (spec.batch_mode == "none" and len(shape) > 1):
            wanted = f"({slots},)" if spec.batch_mode == "none" else f"(..., {slots})"
            raise InputError(f"{name} must have the shape {wanted}, not {shape}. Declare its `slots` and `batch_mode`.")
    return key.encrypt(values, depth=state.get("depth", 0), scale=state.get("scale"))


def _fitting_message(name: str, facts: Mapping[str, Any], value: Any) -> Any:
    """A public argument, held to what the capture assumed of its shape."""
    value = as_tensor(value) if isinstance(value, np.ndarray) else value
    if facts.get("vector") and np.ndim(value) > 1:
        raise InputError(f"{name} has leading axes, but reaches a roll that assumes none. Give that roll dims=-1.")
    if facts.get("single") and np.shape(value)[-1:] not in ((), (1,)):
        raise InputError(f"{name} has several values in its last axis. {ONE_SLOT}.")
    # Only an example gives a type a dtype, and Python may have read that example's shape.
    if "dtype" in facts and (shape := tuple(np.shape(value))) != facts.get("shape", shape):
        raise InputError(f"{name} has the shape {shape}, but was captured with {facts['shape']}. Capture it again.")
    return value


def argument_check(name: str, argument: SSAValue, config: CkksConfig | None) -> Callable[[Any], Any]:
    """A function that returns a value fit for an argument, and refuses one of another role or state."""
    role = value_role(argument)
    state = declared_state(argument, config)
    kind = argument.type
    spec = input_spec_of(argument)
    if arith.is_scalar_type(kind):
        return lambda value: arith.to_scalar(value, kind)
    expected = {"encrypted": Ciphertext, "plaintext": Plaintext}.get(role or "")
    exact = [(fact, state[fact]) for fact in ("depth", "components") if fact in state]
    scale = state.get("scale")
    single = spec is not None and role == "encrypted" and spec.batch_mode == "none"

    stored = {fact: state_of(argument)[fact] for fact in STORAGE_FACTS if fact in state_of(argument)}
    facts = state_of(argument) if role == "message" else None

    def check(value: Any) -> Any:
        if facts is not None and not isinstance(value, Value):
            value = _fitting_message(name, facts, value)
        # An evaluator other than the engine has values of its own, which have a state or are one.
        actual = getattr(value, "state", value)
        if expected is None or not isinstance(actual, State):
            if expected is not None or (role == "message" and isinstance(value, Value)):
                raise InputError(f"{name} has the role {role}, but was given a {type(value).__name__}.")
            return value
        if isinstance(value, Value):
            if not isinstance(value, expected):
                raise InputError(f"{name} must be a {expected.__name__}, not a {type(value).__name__}.")
            if config is not None and value.config is not config and value.config != config:
                raise KeyMismatchError(f"{name} was made for {value.config}, but the program runs with {config}.")
            if single and value.batch_shape:
                raise InputError(f'{name} is a batch of {value.batch_shape}. Declare it with batch_mode="any".')
            for fact, wanted in stored.items():
                if (found := storage_facts(value.config, value.depth, value.residues.device)[fact]) != wanted:
                    raise StateError(f"{name} has {fact} {found}, but the program declares {wanted}.")
        for fact, wanted in exact:
            if getattr(actual, fact) != wanted:
                raise StateError(f"{name} has {fact} {getattr(actual, fact)}, but the program declares {wanted}.")
        if scale is not None and not math.isclose(actual.scale, scale, rel_tol=1e-14):
            raise StateError(f"{name} has scale {actual.scale}, but the program declares {scale}.")
        return value

    return check


def argument_reader(name: str, argument: SSAValue, context: ExecutionContext) -> Callable[[Any], Any]:
    """`argument_check`, after any encryption with the workspace's public key, and before any change of domain."""
    config, key = config_in(context.workspace), context.workspace.get("public_key")
    check = argument_check(name, argument, config)
    wants_ntt = config is not None and declared_state(argument).get("domain") == NTT

    def read(value: Any) -> Any:
        if isinstance(key, PublicKey) and needs_encryption(argument, value):
            value = _encrypted(name, argument, value, key)
        value = check(value)
        moves = wants_ntt and isinstance(value, Ciphertext) and not value.state.ntt
        return context.engine.to_ntt(value) if moves else value

    return read


class _Uses(Sequence[None]):
    """Stands for any number of results, and notes which are read."""

    def __init__(self) -> None:
        self.read: set[int] = set()

    def __len__(self) -> int:
        return 2**31

    def __getitem__(self, index: Any) -> Any:
        self.read.add(index)


def result_builder(program: Program, function: FuncOp) -> Callable[[Sequence[object]], Any]:
    """Gives the flat results their recorded structure while that fits them: otherwise `None`, the one, or a tuple.

    Raises `FormatError` for a malformed record.
    """
    if (text := _metadata(program, function, OUTPUT_STRUCTURE)) is not None:
        descriptor, uses = load_json(text), _Uses()
        decode_structure(descriptor, uses, "result")
        if uses.read == set(range(len(function.function_type.outputs))):
            return lambda values: decode_structure(descriptor, values, "result")
    return as_result
