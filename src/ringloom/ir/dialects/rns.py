"""Arithmetic on polynomials in residue form: the operations of `RnsEvaluator`, one for one."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition

from ringloom.ir.attributes import get_attribute
from ringloom.ir.ckks_state import NTT
from ringloom.ir.operations import define_operation, specs_among
from ringloom.ir.types import OpenType, State, state_of

_NO_BASIS = "a polynomial needs the fact basis = [start, stop]"


@irdl_attr_definition
class PolynomialType(OpenType):
    """One polynomial. `basis = [start, stop]` gives its limbs as positions among the ring's primes, special ones first.

    `domain` is "ntt" or "coefficient". A constant has none, being the same in both.
    """

    name = "ringloom.polynomial"


@lru_cache(maxsize=4096)
def polynomial_type(basis: range, domain: str | None) -> PolynomialType:
    return PolynomialType.of(basis=(basis.start, basis.stop), domain=domain)


def basis_of(value: SSAValue | Attribute) -> range:
    return range(*state_of(value)["basis"])


def contains(wide: range, narrow: range) -> bool:
    return wide.start <= narrow.start and narrow.stop <= wide.stop


def schema(
    bases: Callable[[range, range], bool] = range.__eq__, takes: str | None = None, gives: str | None = None
) -> Callable[[Operation], Iterator[str]]:
    """The check that each operand's basis stands to the result's as `bases` says, and that the domains fit."""

    # A lowered program has thousands of operations on a few types.
    @lru_cache(maxsize=4096)
    def problem(result: State, *operands: State) -> str | None:
        if not all(map(_has_basis, (result, *operands))):
            return _NO_BASIS
        if not all(bases(range(*operand["basis"]), range(*result["basis"])) for operand in operands):
            return "the bases of its operands and its result do not fit"
        given = {operand.get("domain") for operand in operands} - {None}
        if len(given) > 1 or (takes and given - {takes}):
            return f"its operands must be in {f'the {takes}' if takes else 'one'} domain"
        expected = gives or next(iter(given), None)
        return f"its result is in the {expected} domain" if expected not in (None, result.get("domain")) else None

    return lambda op: filter(None, [problem(*map(state_of, (*op.results, *op.operands)))])


def _has_basis(state: State) -> bool:
    match state.get("basis"):
        case (int(start), int(stop)):
            return 0 <= start < stop
    return False


def _check_bases(op: Operation) -> Iterator[str]:
    kinds = (*op.operand_types, *op.result_types)
    if not all(_has_basis(kind.state) for kind in kinds if isinstance(kind, PolynomialType)):
        yield _NO_BASIS


_transformed = schema(takes=NTT)


def _check_automorphism(op: Operation) -> Iterator[str]:
    yield from _transformed(op)
    if get_attribute(op, "galois") % 2 == 0:
        yield "galois must be odd"


def _widens(operand: range, result: range) -> bool:
    return contains(result, operand)


_UNARY = "polynomial -> polynomial"
_BINARY = "polynomial, polynomial -> polynomial"

Unpack = define_operation(
    "ringloom.rns.unpack",
    "encrypted|plaintext|material -> polynomial+",
    "The polynomials of a ciphertext, a plaintext or a key: the same bytes.",
    aliases=True,
    check=_check_bases,
)
Pack = define_operation(
    "ringloom.rns.pack",
    "polynomial+ -> encrypted",
    "The ciphertext with these components, and the depth and scale that its type states.",
    check=_check_bases,
)
Constant = define_operation(
    "ringloom.rns.constant", "-> polynomial", "The integer `value`.", attributes={"value": int}, check=_check_bases
)
Add = define_operation("ringloom.rns.add", _BINARY, "a + b", commutative=True, check=schema())
Subtract = define_operation("ringloom.rns.subtract", _BINARY, "a − b", check=schema())
Negate = define_operation("ringloom.rns.negate", _UNARY, "−x", check=schema())
Multiply = define_operation("ringloom.rns.multiply", _BINARY, "a · b, word by word", commutative=True, check=schema())
MultiplyInteger = define_operation(
    "ringloom.rns.multiply_integer", _UNARY, "`factor` · x", attributes={"factor": int}, check=schema()
)
Automorphism = define_operation(
    "ringloom.rns.automorphism", _UNARY, "x(X^`galois`)", attributes={"galois": int}, check=_check_automorphism
)
Restrict = define_operation(
    "ringloom.rns.restrict", _UNARY, "The limbs of x in a narrower basis.", aliases=True, check=schema(contains)
)
Extend = define_operation(
    "ringloom.rns.extend",
    _UNARY,
    "The centred value of x in a wider basis; unless `exact`, up to a small multiple of its modulus.",
    attributes={"exact?": bool},
    check=schema(_widens, NTT),
)
Lift = define_operation("ringloom.rns.lift", _UNARY, "x times the primes a wider basis adds", check=schema(_widens))
Divide = define_operation(
    "ringloom.rns.divide", _UNARY, "x over the primes that a narrower basis drops, rounded", check=schema(contains, NTT)
)
Keep = define_operation(
    "ringloom.rns.keep", _UNARY, "x, stored once rather than computed again for each user", aliases=True, check=schema()
)

ATTRIBUTES = (PolynomialType,)
OPERATION_SPECS = specs_among(globals())
