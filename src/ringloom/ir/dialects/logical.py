"""Arithmetic on vectors of slots, with no word of keys or scale.

A value is one ciphertext, or with a `layout` in its type all the ciphertexts of one packed tensor.
"""

from ringloom.ir.dialects.ckks import VARIANT
from ringloom.ir.operations import define_operation, specs_among

_VALUE = "encrypted|message|plaintext"
_BINARY = f"{_VALUE}, {_VALUE} -> encrypted"

Add = define_operation("ringloom.logical.add", _BINARY, "x + y", commutative=True)
Subtract = define_operation("ringloom.logical.subtract", _BINARY, "x − y")
Multiply = define_operation("ringloom.logical.multiply", _BINARY, "x · y, slot by slot", commutative=True)
Negate = define_operation("ringloom.logical.negate", "encrypted -> encrypted", "−x")
Rotate = define_operation(
    "ringloom.logical.rotate", "encrypted -> encrypted", "z[i] = x[(i − shift) mod slots]", attributes={"shift": int}
)
Conjugate = define_operation(
    "ringloom.logical.conjugate", "encrypted -> encrypted", "The complex conjugate of each slot."
)
BlockTransform = define_operation(
    "ringloom.logical.block_transform",
    "encrypted+, material -> encrypted+",
    "A matrix of diagonals, in blocks of one ciphertext each, applied to the operands",
)
Polynomial = define_operation(
    "ringloom.logical.polynomial",
    "encrypted -> encrypted",
    "Σ coefficients[k] · B_k(x), in the Chebyshev basis on `interval` unless `basis` says otherwise",
    attributes={"coefficients": tuple, "basis?": str, "interval?": tuple},
)
Linear = define_operation(
    "ringloom.logical.linear",
    "encrypted -> encrypted",
    "A · x from one layout to another, for the public `LinearMap` A bound to `material`. It broadcasts by rotating and "
    "adding if `spread`, and may then fill unused slots if `overflow`",
    attributes={"material": str, "spread?": bool, "overflow?": bool},
)
Contract = define_operation(
    "ringloom.logical.contract",
    "encrypted, encrypted -> encrypted",
    "einsum(equation, x, y) on layouts that suit it. With `diagonals`, y comes rearranged into those. Otherwise "
    "`products` is the layout of the terms before their sum, unless it is `sheared`",
    attributes={"equation": str, "diagonals?": tuple, "products?": str, "sheared?": str},
)
OneHot = define_operation(
    "ringloom.logical.one_hot",
    "encrypted -> encrypted",
    "The one-hot tensor of an input, from the digits that its layout has",
    attributes={"radix": int, "low?": int, "bits?": int, "units?": tuple},
)
Bootstrap = define_operation(
    "ringloom.logical.bootstrap",
    "encrypted -> encrypted",
    "x, with its levels restored. `assign-levels` chooses what the attributes leave open of its "
    "[variant](bootstrapping.md#variants), and sets `bound` and `slots`. Two with one `site` share the work",
    attributes={**VARIANT, "bound?": float, "slots?": int, "site?": int},
)
Zeros = define_operation(
    "ringloom.logical.zeros", "encrypted -> encrypted", "Zeros of its own type, under the key of x"
)

OPERATION_SPECS = specs_among(globals())
