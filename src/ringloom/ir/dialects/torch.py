"""`torch.call`: a preserved Torch call. Its target is a request by name, and never a licence to import."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from inspect import isfunction
from typing import Any

import torch
from xdsl.ir import Operation, SSAValue

from ringloom.ir.attributes import get_attribute
from ringloom.ir.descriptors import decode_structure, dump_json, encode_structure, load_json
from ringloom.ir.operations import Effect, define_operation, specs_among
from ringloom.ir.types import value_role
from ringloom.support.errors import FormatError
from ringloom.support.torch_private import OpOverload, schema

KIND, TARGET, ARGUMENTS = "ringloom.call.kind", "ringloom.call.target", "ringloom.call.arguments"

# Deterministic functions that change no argument and touch nothing else. Each is allowed as `torch.NAME`, as
# `torch.nn.functional.NAME`, as the method NAME and as `aten.NAME.OVERLOAD`, wherever torch has that spelling.
_FRESH_TEXT = """
    _log_softmax _softmax _to_copy abs acos adaptive_avg_pool1d adaptive_avg_pool2d add addcdiv addcmul addmm all
    amax amin any arange argmax argmin argsort asin asinh atan atan2 avg_pool1d avg_pool2d baddbmm bitwise_and
    bitwise_not bitwise_or bmm cat ceil celu clamp clamp_max clamp_min clip clone constant_pad_nd conv1d conv2d
    conv_transpose1d conv_transpose2d convolution cos cosh cosine_similarity cumprod cumsum diag dim div dot elu
    embedding eq erf erfc exp exp2 expm1 eye flip floor floor_divide fmod full full_like gather ge gelu glu
    group_norm gt hardsigmoid hardswish hardtanh im2col index index_select item layer_norm le leaky_relu lerp
    linalg_inv linalg_pinv linalg_solve pinverse
    linalg_vector_norm linear linspace log log10 log1p log2 log_sigmoid log_softmax logaddexp logical_and
    logical_not logical_or logical_xor logsumexp lt masked_fill matmul max max_pool1d max_pool2d maximum mean median
    min minimum mish mm mul mv nan_to_num native_layer_norm ne neg new_full new_ones new_zeros norm numel one_hot
    ones ones_like outer pad pow prelu prod reciprocal relu relu6 remainder repeat repeat_interleave rms_norm roll
    round rsqrt rsub scalar_tensor scaled_dot_product_attention selu sgn sigmoid sign silu sin sinh size softmax
    softplus sort sqrt square stack std std_mean sub sum tan tanh tile topk tril triu true_divide trunc
    upsample_bilinear2d upsample_nearest2d var var_mean where zeros zeros_like
"""
# These may return a view of an argument.
_VIEWS_TEXT = """
    _unsafe_view alias as_strided chunk conj contiguous detach diagonal double einsum expand expand_as flatten float
    narrow permute reshape select slice split split_with_sizes squeeze t to transpose type_as unbind unflatten
    unfold unsqueeze view view_as
"""
_VIEWS = frozenset((*_VIEWS_TEXT.split(), "getitem", "pos"))
_AUDITED = frozenset((_FRESH_TEXT + _VIEWS_TEXT).split())
_OPERATORS = {
    f"_operator.{name}": getattr(operator, name)
    for name in "add sub mul truediv floordiv mod pow neg pos abs matmul getitem lt le gt ge eq ne".split()  # noqa: SIM905
}
# With any other value of these, an audited function writes to an argument or draws random numbers.
_HARMLESS_OPTIONS = {"out": (None,), "inplace": (None, False), "max_norm": (None,), "dropout_p": (None, 0)}
_NAMESPACES = {"torch": torch, "torch.nn.functional": torch.nn.functional}


def call_attributes(
    kind: str, target: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[SSAValue], dict[str, str]]:
    """The operands and attributes of a call whose arguments are SSA values and literals, nested in any way."""
    operands: dict[SSAValue, int] = {}

    def index_of(item: object) -> int | None:
        return operands.setdefault(item, len(operands)) if isinstance(item, SSAValue) else None

    parts = {"args": tuple(args), "kwargs": dict(kwargs)}
    descriptor = {name: encode_structure(part, index_of, "operand") for name, part in parts.items()}
    return list(operands), {KIND: kind, TARGET: target, ARGUMENTS: dump_json(descriptor)}


def call_arguments(op: Operation, values: Sequence[object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments of a call, with `values` in the places of its operands."""
    match _read_descriptor(get_attribute(op, ARGUMENTS)):
        case {"args": {"kind": "tuple"} as args, "kwargs": {"kind": "mapping"} as kwargs}:
            keywords = decode_structure(kwargs, values, "operand")
            if all(isinstance(name, str) for name in keywords):
                return decode_structure(args, values, "operand"), keywords
    raise FormatError("it must hold a tuple `args` and a mapping `kwargs` of names")


_read_descriptor = lru_cache(maxsize=1024)(load_json)


@lru_cache(maxsize=1024)
def audited_target(kind: str, target: str) -> Callable[..., Any] | None:
    """The callable for a target of the audited set, or `None`."""
    namespace, _, name = target.rpartition(".")
    if kind == "method" and namespace in ("", "torch.Tensor") and name in _AUDITED:
        return getattr(torch.Tensor, name, None)
    if kind != "function":
        return None
    if namespace in _NAMESPACES and name in _AUDITED:
        found = getattr(_NAMESPACES[namespace], name, None)
        return found if callable(found) else None
    library, _, packet = namespace.partition(".")
    if (
        library == "aten"
        and packet in _AUDITED
        and name in getattr(getattr(torch.ops.aten, packet, None), "overloads", list)()
    ):
        overload = getattr(getattr(torch.ops.aten, packet), name)
        return None if schema(overload).is_mutable else overload
    return _OPERATORS.get(target)


def is_public(op: Operation) -> bool:
    """Whether all the operands and results of a call are messages."""
    return all(value_role(value) == "message" for value in (*op.operands, *op.results))


def audited_callable(op: Operation) -> Callable[..., Any] | None:
    """What a well-formed public call of an audited target runs; `None` if only a handler may run the call."""
    if not is_public(op) or Call.spec.problems(op):
        return None
    function = audited_target(get_attribute(op, KIND), get_attribute(op, TARGET))
    args, kwargs = call_arguments(op, op.operands)
    given = {**dict(zip(_parameter_names(function), args, strict=False)), **kwargs}
    harmless = all(given.get(name) in allowed for name, allowed in _HARMLESS_OPTIONS.items())
    return function if harmless else None


def _parameter_names(function: object) -> Sequence[str]:
    if function is torch.nn.functional.scaled_dot_product_attention:
        function = torch.ops.aten.scaled_dot_product_attention.default
    if isinstance(function, OpOverload):
        return [argument.name for argument in schema(function).arguments]
    return function.__code__.co_varnames if isfunction(function) else ()


def may_alias(op: Operation) -> bool:
    """Whether the result of a call may share the storage of an operand."""
    return audited_callable(op) is None or not _VIEWS.isdisjoint(get_attribute(op, TARGET).split("."))


def _check_call(op: Operation) -> Iterator[str]:
    if not get_attribute(op, TARGET):
        yield f"{TARGET} must not be empty"
    try:
        call_arguments(op, op.operands)
    except FormatError as error:
        yield f"{ARGUMENTS}: {error}"


Call = define_operation(
    "torch.call",
    "any* -> any",
    "The target, called with the described arguments. A public call of an audited target has no effect.",
    attributes={KIND: ("function", "method", "module"), TARGET: str, ARGUMENTS: str},
    effects=Effect.UNKNOWN,
    aliases=True,
    check=_check_call,
)

OPERATION_SPECS = specs_among(globals())
