"""The engine: CKKS operations for people who think in ciphertexts. It checks operands, and an evaluator computes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ringloom.ckks.algorithms.diagonals import rotations_for
from ringloom.ckks.cache import Cache, shared_cache
from ringloom.ckks.capturing import current_capture
from ringloom.ckks.encoding import Values, as_numbers
from ringloom.ckks.evaluators.deferred_division import DeferringEvaluator
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.keys.concealment import unconcealed
from ringloom.ckks.keys.evaluation import EvaluationKeys
from ringloom.ckks.operands import as_shifts, check_clear_operand, common_batch
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ckks.values import Ciphertext, Content, Plaintext, Value, check_ciphertext, check_value
from ringloom.rns import Residues, Runner
from ringloom.support.arrays import Place, on_device
from ringloom.support.errors import InputError, KeyMismatchError
from ringloom.support.memory import reports_exhaustion


def _content_of(plaintext: Plaintext | Values) -> Content:
    if isinstance(plaintext, Plaintext):
        return plaintext.content
    values = as_numbers(plaintext)
    return Content(values.dtype.kind != "c", values.shape[-1] if values.ndim else None)


def _of_sum(a: Content, b: Content) -> Content:
    return Content(a.real and b.real, None if a.length is None or b.length is None else max(a.length, b.length))


def _of_product(a: Content, b: Content) -> Content:
    return Content(a.real and b.real, min((x.length for x in (a, b) if x.length is not None), default=None))


class CkksEngine:
    """Computes on ciphertexts with evaluation keys, and never holds the secret. No method changes its arguments.

    Operands at different depths are brought together at the right scale, and batch axes broadcast. `cache_bytes` bounds
    the memory for what can be made again on use: the uniform halves of the keys, and encoded diagonals.
    """

    # A linked program's own engine turns this off, and conceals only the program's results.
    conceals = True

    def __init__(
        self,
        config: CkksConfig,
        keys: EvaluationKeys | None = None,
        device: Place = "cpu",
        *,
        cache_bytes: int | None = None,
    ) -> None:
        if not isinstance(config, CkksConfig) or not isinstance(keys, EvaluationKeys | None):
            raise InputError("An engine takes a CkksConfig, and keys from secret.evaluation_keys().")
        if keys is not None and keys.config != config:
            raise KeyMismatchError(f"These keys are for {keys.config}, not for {config}.")
        self.config, self.keys, self.device_name = config, keys, str(device)
        cache = shared_cache if cache_bytes is None else Cache(cache_bytes)
        self.evaluator: KernelEvaluator = DeferringEvaluator(config, keys, Runner(config.ring, device), cache)
        if (capture := current_capture.get()) is not None:
            capture.adopt(self)

    @property
    def device(self) -> Place:
        """Where the engine computes."""
        return self.evaluator.runner.device

    def __repr__(self) -> str:
        return f"CkksEngine({self.config}, device='{self.device_name}')"

    def _here(self, x: Value) -> Value:
        if x.residues.device == self.device:
            return x
        return replace(x, residues=Residues(on_device(x.residues.data, self.device), x.residues.basis))

    def _operand(self, x: Ciphertext) -> Value:
        check_ciphertext(x, self.config, None if self.keys is None else self.keys.key_id, "this engine's keys")
        return self._here(unconcealed(x, self.keys is not None))

    def _operands(self, ciphertexts: Sequence[Ciphertext]) -> list[Value]:
        operands = [self._operand(x) for x in ciphertexts]
        if len({x.key_id for x in ciphertexts}) > 1:
            raise KeyMismatchError("The ciphertexts were encrypted under different secret keys.")
        common_batch(*[x.batch_shape for x in ciphertexts])
        return operands

    def _plaintext(self, x: Ciphertext, plaintext: Plaintext | Values, scale: float | None = None) -> Value | Values:
        check_clear_operand(plaintext, scale)
        if isinstance(plaintext, Plaintext):
            check_value(plaintext, self.config)
            common_batch(x.batch_shape, plaintext.batch_shape)
            return self._here(plaintext)
        values = as_numbers(plaintext)
        common_batch(x.batch_shape, values.shape[:-1])
        return values

    def _result(self, x: Value, content: Content) -> Ciphertext:
        assert isinstance(x, Ciphertext)
        result = Ciphertext(x.config, x.state, x.residues, x.key_id, x.seeds, content=content)
        return self.evaluator.conceal(result) if self.conceals else result

    def _unary(self, operation: Callable[[Value], Value], x: Ciphertext) -> Ciphertext:
        return self._result(operation(self._operand(x)), x.content)

    @reports_exhaustion
    def encode(self, values: Values, *, depth: int = 0, scale: float | None = None, repeat: bool = False) -> Plaintext:
        """A plaintext to use many times. Zeros follow the values, unless they `repeat`; a number fills every slot."""
        content = _content_of(values)
        encoded = self.evaluator.encode(values, depth=depth, scale=scale, repeat=repeat)
        content = content._replace(length=None) if repeat else content
        return Plaintext(self.config, encoded.state, encoded.residues, content=content)

    @reports_exhaustion
    def add(self, a: Ciphertext, b: Ciphertext) -> Ciphertext:
        """a + b. At equal depth, the scales must be equal or differ by an integer factor."""
        return self._result(self.evaluator.add(*self._operands((a, b))), _of_sum(a.content, b.content))

    @reports_exhaustion
    def subtract(self, a: Ciphertext, b: Ciphertext) -> Ciphertext:
        """a - b, by the rules of `add`."""
        return self._result(self.evaluator.subtract(*self._operands((a, b))), _of_sum(a.content, b.content))

    @reports_exhaustion
    def negate(self, x: Ciphertext) -> Ciphertext:
        """-x."""
        return self._unary(self.evaluator.negate, x)

    @reports_exhaustion
    def multiply(self, a: Ciphertext, b: Ciphertext) -> Ciphertext:
        """a · b, with three components and the product of the scales: `relinearize` and `rescale` come next."""
        return self._result(self.evaluator.multiply(*self._operands((a, b))), _of_product(a.content, b.content))

    @reports_exhaustion
    def add_plaintext(self, x: Ciphertext, plaintext: Plaintext | Values) -> Ciphertext:
        """x + plaintext, for a `Plaintext`, a tensor or a number."""
        result = self.evaluator.add_plaintext(self._operand(x), self._plaintext(x, plaintext))
        return self._result(result, _of_sum(x.content, _content_of(plaintext)))

    @reports_exhaustion
    def multiply_plaintext(
        self, x: Ciphertext, plaintext: Plaintext | Values, *, scale: float | None = None
    ) -> Ciphertext:
        """x · plaintext, to be rescaled. Values are encoded at `scale`; at 1, an integer factor needs no rescale."""
        result = self.evaluator.multiply_plaintext(self._operand(x), self._plaintext(x, plaintext, scale), scale=scale)
        return self._result(result, _of_product(x.content, _content_of(plaintext)))

    @reports_exhaustion
    def relinearize(self, x: Ciphertext) -> Ciphertext:
        """Brings a product of ciphertexts from three components back to two, with the relinearization key."""
        return self._unary(self.evaluator.relinearize, x)

    @reports_exhaustion
    def rescale(self, x: Ciphertext) -> Ciphertext:
        """x one level deeper, its scale divided by that level's primes."""
        return self._unary(self.evaluator.rescale, x)

    @reports_exhaustion
    def drop_to(self, x: Ciphertext, depth: int, scale: float | None = None) -> Ciphertext:
        """x at a greater depth, and at the scale that products have there unless `scale` names another."""
        return self._unary(lambda operand: self.evaluator.drop_to(operand, depth, scale), x)

    def rotate(self, x: Ciphertext, shift: int) -> Ciphertext:
        """As `torch.roll` over all slots: a positive shift moves values to higher slots."""
        return self.rotate_many(x, [shift])[0]

    @reports_exhaustion
    def rotate_many(self, x: Ciphertext, shifts: Iterable[int]) -> list[Ciphertext]:
        """The rotations of x by each of the shifts. They share work, so it is faster than `rotate` for each."""
        results = self.evaluator.rotate_many(self._operand(x), as_shifts(shifts))
        return [self._result(result, Content(x.content.real)) for result in results]

    @reports_exhaustion
    def conjugate(self, x: Ciphertext) -> Ciphertext:
        """The complex conjugate of each slot."""
        return self._unary(self.evaluator.conjugate, x)

    @reports_exhaustion
    def to_ntt(self, x: Ciphertext) -> Ciphertext:
        """x in the NTT domain, where every operation leaves its result."""
        return self._unary(self.evaluator.to_ntt, x)

    @reports_exhaustion
    def from_ntt(self, x: Ciphertext) -> Ciphertext:
        """x in the coefficient domain. Every operation accepts both."""
        return self._unary(self.evaluator.from_ntt, x)

    @reports_exhaustion
    def linear_transform(
        self, x: Ciphertext, diagonals: Mapping[int, Values], *, scale: float | None = None
    ) -> Ciphertext:
        """Σ diagonals[k] · rotate(x, k), rescaled. A key for each k will do; `rotations_for` names fewer."""
        result = self.evaluator.linear_transform(self._operand(x), diagonals, scale)
        real = x.content.real and all(_content_of(diagonal).real for diagonal in diagonals.values())
        return self._result(result, Content(real))

    @staticmethod
    def rotations_for(config: CkksConfig, shifts: Iterable[int]) -> list[int]:
        """The rotation keys with which `linear_transform` is fastest on diagonals at these shifts."""
        return rotations_for(config, as_shifts(shifts))

    @reports_exhaustion
    def polynomial(
        self,
        x: Ciphertext,
        coefficients: Values,
        *,
        basis: str = "chebyshev",
        interval: Sequence[float] = (-1, 1),
        scale: float | None = None,
    ) -> Ciphertext:
        """Σ coefficients[k] · T_k(x), with `interval` mapped onto [-1, 1]; in the "power" basis, with x^k for T_k.

        It takes ⌈log2(degree + 1)⌉ levels, and one more for the map unless 2 / (high - low) is an integer.
        """
        operand = self._operand(x)
        result = self.evaluator.polynomial(operand, coefficients, basis=basis, interval=interval, scale=scale)
        return self._result(result, Content(x.content.real and _content_of(coefficients).real))

    @reports_exhaustion
    def bootstrap(
        self,
        x: Ciphertext,
        bound: float = 1.0,
        *,
        depth: int = 0,
        scale: float | None = None,
        slots: int | None = None,
        real: bool | None = None,
        ratio: float | None = None,
        correction: str | None = None,
    ) -> Ciphertext:
        """x, whose real and imaginary parts lie within ±bound, back at `depth`. The error is a share of the bound.

        Real values and short vectors take less time, and the engine sees both from what was encrypted. `real=True`
        discards the imaginary parts of any other x, and `slots` promises that the values repeat with that period.
        For experts, `ratio` and `correction` choose another variant, whose error is not held to `precision_bits`.
        """
        operand = self._operand(x)
        real = x.content.real if real is None else real
        length = x.content.length
        result = self.evaluator.bootstrap(
            operand,
            bound,
            depth=depth,
            scale=scale,
            slots=slots,
            length=length,
            real=real,
            ratio=ratio,
            correction=correction,
        )
        return self._result(result, Content(real, length if slots is None else None))
