"""Modular arithmetic on vectors, in 52-bit integers or in doubles."""

from ringloom.kernels.cpu.arithmetic.base import Arithmetic, Multiplicand, Register, envelope
from ringloom.kernels.cpu.arithmetic.doubles import FloatArithmetic, bits_of, to_double, to_word
from ringloom.kernels.cpu.arithmetic.integers import IntegerArithmetic
from ringloom.kernels.cpu.targets import Target


def arithmetic_of(target: Target) -> type[IntegerArithmetic] | type[FloatArithmetic]:
    return FloatArithmetic if target.floating else IntegerArithmetic
