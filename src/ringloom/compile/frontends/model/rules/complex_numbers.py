"""Rules for the calls on complex numbers that are not linear. The linear ones are found by probing."""

from collections.abc import Callable
from typing import Any

import torch

from ringloom.compile.frontends.model.pieces import numbered
from ringloom.compile.frontends.model.rules.table import Call, Complex, Value
from ringloom.compile.tensor.emitter import Traced

_REAL, _IMAGINARY = torch.eye(2, dtype=torch.float64)


def _split(z: Value) -> tuple[Value, Value]:
    """The real and the imaginary part, each with a last axis of length 1."""
    if isinstance(z, Complex):
        numbers = numbered(z.parts)
        return z.parts.gather(numbers[..., :1]), z.parts.gather(numbers[..., 1:])
    if isinstance(z, Traced):
        return z.double().reshape((*z.shape, 1)), None
    z = torch.as_tensor(z, dtype=torch.complex128).resolve_conj()[..., None]
    return z.real, z.imag


def _multiply(x: Value, y: Value) -> Complex:
    (a, b), (c, d) = sorted(map(_split, (x, y)), key=lambda parts: parts[1] is None)
    real, imaginary = (a * c, b * c) if d is None else (a * c - b * d, a * d + b * c)
    return Complex(real * _REAL + imaginary * _IMAGINARY)


def _power(z: Value, exponent: Value) -> Value:
    if not isinstance(exponent, int | float) or exponent < 1 or exponent % 1:
        return NotImplemented
    if exponent == 1:
        return z
    half = _power(z, exponent // 2)
    return _multiply(half, _multiply(half, z) if exponent % 2 else half)


_RULES: dict[str, Callable[..., Value]] = {
    "abs": lambda z: (z.parts * z.parts).sum([-1]) ** 0.5,
    "mul": _multiply,
    "pow": _power,
    "square": lambda z: _multiply(z, z),
}


def lower_complex(call: Call) -> Any:
    if call.name in ("copy", "fill") and call.result.is_complex():
        if not isinstance(new := call.args[1], Traced | Complex):
            return torch.as_tensor(new, dtype=torch.complex128).expand(call.shape)
        if isinstance(new, Traced) and not new.encrypted:
            return NotImplemented
        return Complex((new if isinstance(new, Complex) else _multiply(new, 1)).parts.expand((*call.shape, 2)))
    return _RULES[call.name](*call.args) if call.name in _RULES else NotImplemented
