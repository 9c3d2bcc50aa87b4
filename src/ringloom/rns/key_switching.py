"""The two halves of hybrid key switching (Han and Ki 2020), for any RNS evaluator.

Digit j of a key from s' to s is a pair (b_j, a_j) modulo Q·P, where b_j + a_j·s is an error, plus P·s' on the limbs of
that digit. The key products of x's digits, divided by P, then decrypt under s to x·s'.
"""

from collections.abc import Sequence
from functools import reduce

from ringloom.rns.evaluator import P, RnsEvaluator


def decompose(evaluator: RnsEvaluator[P], x: P, digits: Sequence[range], basis: range) -> tuple[P, ...]:
    """x modulo each digit, extended to `basis`. Digits are cut off where x's own basis ends."""
    present = (range(digit.start, min(digit.stop, x.basis.stop)) for digit in digits)
    return tuple(evaluator.extend(evaluator.restrict(x, digit), basis) for digit in present if digit)


def key_product(evaluator: RnsEvaluator[P], digits: Sequence[P], half: Sequence[P]) -> P:
    """Σ digits[j]·half[j], for one half of a key that may have more digits and more limbs than are needed."""
    pairs = zip(digits, half[: len(digits)], strict=True)
    return reduce(evaluator.add, (evaluator.multiply(x, evaluator.restrict(key, x.basis)) for x, key in pairs))
