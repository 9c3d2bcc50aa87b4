"""What a function sees while it is captured: ciphertexts and plaintexts with states and no data, and refusals."""

from typing import NoReturn

from xdsl.ir import SSAValue

from ringloom.ckks import Ciphertext, CkksConfig, Plaintext, State
from ringloom.support.errors import CaptureError


class Symbolic:
    """`value` is the program's value that it stands for."""

    value: SSAValue
    state: State

    def __init__(self, value: SSAValue, config: CkksConfig, state: State, batch: tuple[int, ...]) -> None:
        self.__dict__.update(value=value, config=config, state=state, batch=batch, key_id=b"")

    @property
    def batch_shape(self) -> tuple[int, ...]:
        batch: tuple[int, ...] = self.__dict__["batch"]
        return batch

    @property
    def residues(self) -> NoReturn:
        raise CaptureError(
            "The data of an encrypted value is known only when the program runs, so Python cannot read it or branch on "
            "it. Give it only to an engine that the function reaches through its arguments, globals or closure."
        )

    def _branch(self, *others: object) -> NoReturn:
        raise CaptureError("Python cannot branch on encrypted data. Compute both sides, and combine them with a mask.")

    def _arithmetic(self, *others: object) -> NoReturn:
        raise CaptureError("A ciphertext has no operators. Call the engine, or declare `inputs` for tensor arithmetic.")

    __bool__ = __float__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = _branch
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _arithmetic

    def __eq__(self, other: object) -> bool:
        return self._branch() if isinstance(other, int | float | complex) else self is other

    def __hash__(self) -> int:
        return id(self)


class SymbolicCiphertext(Symbolic, Ciphertext):
    pass


class SymbolicPlaintext(Symbolic, Plaintext):
    pass


class Refused:
    """Stands for an object that a program cannot use. The function may refer to it, as long as it leaves it alone."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise CaptureError(self._reason)

    __getattr__ = __call__ = __iter__ = __next__ = _refuse
