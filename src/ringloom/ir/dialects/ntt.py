"""The number-theoretic transform. It changes bytes, so a change of domain is always one of these operations."""

from ringloom.ir.ckks_state import COEFFICIENT, NTT
from ringloom.ir.dialects.rns import schema
from ringloom.ir.operations import define_operation, specs_among

Forward = define_operation(
    "ringloom.ntt.forward",
    "polynomial -> polynomial",
    "The evaluations of x at the odd powers of a primitive 2N-th root of unity.",
    check=schema(takes=COEFFICIENT, gives=NTT),
)
Inverse = define_operation(
    "ringloom.ntt.inverse",
    "polynomial -> polynomial",
    "The coefficients of the polynomial with these evaluations.",
    check=schema(takes=NTT, gives=COEFFICIENT),
)

OPERATION_SPECS = specs_among(globals())
