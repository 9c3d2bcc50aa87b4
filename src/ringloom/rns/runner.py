"""Runs functions of polynomials as fused kernels, and moves integers in and out of residue form."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringloom.kernels import Device, LinkedPlan, Plan, aes, open_device, tables
from ringloom.kernels import language as lang
from ringloom.kernels.cpu import memory
from ringloom.kernels.device import SharedPlan
from ringloom.kernels.plan import STAGGER
from ringloom.rns import sampling
from ringloom.rns.expressions import ExpressionEvaluator, Limbs
from ringloom.rns.queueing import KernelQueue, current_queue
from ringloom.rns.ring import Automorphism, Ring
from ringloom.rns.tracing import Compact, Function, Inlined, Residues, Seeded, signature, trace
from ringloom.support import threads
from ringloom.support.arrays import Array, Place, contiguous, copy_into, is_cpu, on_device, on_host, strided, strides
from ringloom.support.bits import floor_log2
from ringloom.support.errors import InputError

_WORD_BITS = 52  # of each piece of a float64 too large for one int64
# Addresses that are a multiple of so many words apart compete for one set of a core's first cache.
_CACHE_WAY_WORDS = 512
# With shorter limbs, threads that draw them would only wait for the interpreter.
_WORTH_A_THREAD = 1 << 15


# A plan is needed while it is linked. Holding them all would cost memory, and time in each collection of cycles.
_traced = lru_cache(maxsize=2)(trace)


class _Compiled(NamedTuple):
    linked: LinkedPlan
    outputs: tuple[lang.Buffer, ...]
    automorphisms: tuple[Automorphism, ...]
    returns_list: bool


@lru_cache(maxsize=4096)
def _compiled(ring: Ring, device: Device, function: Function, arguments: Hashable) -> _Compiled:
    make = partial(_traced, ring, device.torch_device, function, arguments)
    traced = make()
    return _Compiled(device.link(lambda: make().plan), traced.plan.outputs, traced.automorphisms, traced.returns_list)


@lru_cache(maxsize=1 << 14)
def _constant(ring: Ring, device: Place, integer: int, basis: range) -> Residues:
    words = np.array([integer % q for q in ring.moduli[basis.start : basis.stop]], np.int64)
    return Residues(on_device(words.reshape(1, -1, 1), device), basis)


@lru_cache(maxsize=64)
def _smaller(ring: Ring, n: int) -> Ring:
    return Ring(floor_log2(n), ring.moduli)


@lru_cache(maxsize=16)
def _twist(ring: Ring, device: Place, basis: range) -> Residues:
    """ψ^−k for k < N, where ψ is the root of the ring of degree 2N."""
    limbs = [tables.inverse_powers(ring.moduli[row], ring.log_n + 1)[: ring.n] for row in basis]
    return Residues(on_device(np.stack(limbs)[None], device), basis)


class Runner:
    """One ring on one device. Runners of equal rings share their plans, and any thread may call one."""

    def __init__(self, ring: Ring, device: Place | Device = "cpu") -> None:
        self.ring = ring
        self.kernels: Device = device if hasattr(device, "link") else open_device(device)

    @property
    def device(self) -> Place:
        return self.kernels.torch_device

    def __reduce__(self) -> tuple[type, tuple[Ring, str]]:
        return Runner, (self.ring, str(self.device))

    def plan(self, function: Function, *arguments: object) -> Plan:
        """The plan that `run` would use. Nothing is compiled."""
        return _traced(self.ring, self.device, function, signature(arguments, [])).plan

    def run(self, function: Function, *arguments: object) -> Any:
        """The result of `function(evaluator, *arguments)`, which is called once for each signature of arguments.

        `Residues`, `Compact`, `Seeded` and `Inlined` reach it as a tuple of polynomials, an `Automorphism` as a
        stand-in, lists and tuples item by item, and anything else as it is, being part of the signature. It returns a
        tuple of polynomials, which comes back as one `Residues`, or a list of such tuples. Batch axes broadcast.
        """
        return self._run(function, arguments, self.kernels.empty, current_queue.get())

    def _run(
        self,
        function: Function,
        arguments: object,
        empty: Callable[[tuple[int, ...]], Array],
        queue: KernelQueue | None = None,
    ) -> Any:
        operands: list[Residues | Automorphism] = []
        kernels, log_n = self.kernels, self.ring.log_n
        compiled = _compiled(self.ring, kernels, function, signature(arguments, operands))
        operands += compiled.automorphisms
        inputs = [kernels.permutation(log_n, x.galois) if isinstance(x, Automorphism) else x for x in operands]
        batches = {x.batch_shape for x in operands if isinstance(x, Residues)} - {()}
        if queue is not None and not batches and isinstance(compiled.linked, SharedPlan):
            results = queue.submit(compiled.linked, inputs, compiled.outputs, self.device)
        else:
            arrays = [x.data if isinstance(x, Residues) else x for x in inputs]
            results = self._at_once(compiled, arrays, np.broadcast_shapes(*batches) if batches else (), empty)
        return results if compiled.returns_list else results[0]

    def _at_once(
        self, compiled: _Compiled, inputs: list[Array], batch: tuple[int, ...], empty: Callable[..., Array]
    ) -> list[Residues]:
        buffers = compiled.outputs
        if batch and is_cpu(self.device):
            words = sum(buffer.parts * len(buffer.rows) * buffer.width for buffer in buffers)
            memory.pool.require(8 * words * math.prod(batch), f"the results for a batch of shape {batch}")
        # An operand that broadcasts is copied here, so the check of memory comes first.
        inputs = [_flatten_batch(x, batch) if x.ndim > 3 else x for x in inputs]
        outputs = [empty((*batch, buffer.parts, len(buffer.rows), buffer.width)) for buffer in buffers]
        if entries := math.prod(batch):
            compiled.linked(inputs + ([x.reshape(-1, *x.shape[-3:]) for x in outputs] if batch else outputs), entries)
        return [Residues(data, buffer.rows) for data, buffer in zip(outputs, buffers, strict=True)]

    def empty(self, shape: tuple[int, ...]) -> Array:
        """An int64 tensor with undefined contents, from the device's pool."""
        return self.kernels.empty(shape)

    def _staggered(self, shape: tuple[int, ...]) -> Array:
        """As `empty`, for polynomials that a kernel reads side by side: they are kept off each other's cache sets."""
        step = math.prod(shape[1:])
        # Several batch axes have to merge into one without a copy.
        if not is_cpu(self.device) or step % _CACHE_WAY_WORDS or len(shape) > 4:
            return self.empty(shape)
        return self.empty((shape[0], step + STAGGER))[:, :step].reshape(shape)

    def constant(self, integer: int, basis: range) -> Residues:
        """An integer in every word: a factor in either domain, and a constant polynomial in the NTT domain."""
        return _constant(self.ring, self.device, integer, basis)

    def from_integers(
        self, coefficients: NDArray[Any], basis: range, ntt: bool = True, *, staggered: bool = False
    ) -> Residues:
        """Polynomials from [*batch, count, N] whole numbers: int64, or finite float64 of any size.

        N / 2^k coefficients stand for a polynomial in X^(2^k), whose transform has runs of 2^k equal words. With
        `staggered`, they lie as `compact` wants them.
        """
        run = self.ring.n // coefficients.shape[-1]
        if run > 1:
            if ntt and coefficients.shape[-1] >> lang.MIN_LOG_N:
                # ψ^run is the smaller ring's own root, so its transform is one word of each run.
                smaller = _smaller(self.ring, coefficients.shape[-1])
                return Runner(smaller, self.kernels).from_integers(coefficients, basis, staggered=staggered)
            spread = np.zeros((*coefficients.shape[:-1], self.ring.n), coefficients.dtype)
            spread[..., ::run] = coefficients
            full = self.from_integers(spread, basis, ntt)
            return Residues(contiguous(full.data[..., ::run]), basis) if ntt else full
        # With the count among the batch axes, one plan serves any number of polynomials.
        words = on_device(_biased_words(coefficients)[..., None, :], self.device)
        empty = self._staggered if staggered else self.empty
        result = self._run(_from_words, (Residues(words, range(1)), basis, ntt), empty)
        return Residues(result.data.squeeze(-3), basis)

    @property
    def inlines(self) -> bool:
        """Whether a transform is cheaper inside the kernel that reads it, as it is where limbs stay in a cache."""
        return is_cpu(self.device)

    def inlined(self, coefficients: NDArray[Any], basis: range) -> Inlined:
        """What `from_integers` gives for [count, N] numbers, in the memory of those: its limbs are never stored."""
        words = on_device(_biased_words(coefficients)[..., None, :], self.device)
        return Inlined(_each_from_words, ([Residues(each, range(1)) for each in words], basis))

    def first_halves(self, coefficients: NDArray[Any], basis: range) -> Residues:
        """The first half of each limb of `from_integers`, in half the time, for at least 32 coefficients.

        With 2p coefficients c, those words are the values at the roots of X^p − ψ^p. So they are the transform of
        length p of (c[k] + ψ^p·c[p + k])·ψ^−k.
        """
        *leading, length = coefficients.shape
        half = Runner(_smaller(self.ring, length // 2), self.kernels)
        words = _biased_words(coefficients.reshape(*leading, 2, length // 2)).reshape(*leading, -1, 1, length // 2)
        given = Residues(on_device(words, self.device), range(1)), _twist(half.ring, self.device, basis)
        return Residues(half._run(_from_halves, given, self._staggered).data.squeeze(-3), basis)

    def compact(self, x: Residues, mirrored: bool = False) -> Compact | Residues:
        """The same polynomials, or if `mirrored` the palindromes that begin with them, as an operand to keep.

        They have no batch. A limb that is mirrored or packed needs at least 16 words.
        """
        pieces = []
        for packed, group in groupby(x.basis, self.ring.packed_rows(x.basis).__contains__):
            rows = list(group)
            data = source = x.data[:, rows[0] - x.basis.start : rows[-1] + 1 - x.basis.start]
            is_staggered = len(source) == 1 or strides(source)[0] % _CACHE_WAY_WORDS or not is_cpu(self.device)
            if packed or len(rows) < len(x.basis) or not is_staggered:
                data = self._staggered((len(source), len(rows), source.shape[-1] >> packed))
                copy_into(data, source, "int32" if packed else "int64")
            pieces.append(Residues(data, range(rows[0], rows[-1] + 1)))
        return Compact(tuple(pieces), mirrored)

    def to_floats(self, x: Residues, ntt: bool = True) -> NDArray[np.float64]:
        """The centred coefficients, [*batch, count, N], to float64 precision. Magnitudes stop at 2^900."""
        digits = on_host(self.run(_to_digits, x, ntt).data)
        total = np.zeros(digits[..., 0, :].shape)
        for index, row in reversed(list(enumerate(x.basis))):
            q = self.ring.moduli[row]
            total *= q
            total += digits[..., index, :] - q // 2
            np.clip(total, -(2.0**900), 2.0**900, out=total)
        return total

    def uniform(self, seed: bytes, basis: range) -> Residues:
        """One uniform polynomial. Each limb depends only on the seed and on its prime."""
        return Residues(self.uniform_rows([seed], basis), basis)

    def uniform_rows(self, seeds: Sequence[bytes], basis: range) -> Array:
        """[seeds, limbs, N]: the uniform polynomial of each seed."""
        words = memory.empty((len(seeds), 1, len(basis), self.ring.n))
        limbs = on_host(words).view(np.uint64).reshape(-1, self.ring.n)
        draws = list(zip(limbs, product(seeds, self.ring.moduli[basis.start : basis.stop]), strict=True))
        count = threads.allowed() if self.ring.n >= _WORTH_A_THREAD else 1
        threads.share(lambda draw: sampling.fill_uniform(draw[0], *draw[1]), draws, count)
        return self.run(_reduce_limbs, Residues(on_device(words, self.device), basis)).data[:, 0]

    def seeded(self, seeds: Sequence[bytes], basis: range) -> Seeded:
        """The polynomials of `uniform_rows` in a kilobyte for each limb, for a device with `drawing_lanes`."""
        primes, n = self.ring.moduli[basis.start : basis.stop], self.ring.n
        count = threads.allowed() if n >= _WORTH_A_THREAD else 1
        patches = threads.share(lambda draw: sampling.replacements(*draw, n), list(product(seeds, primes)), count)
        return Seeded(Residues(on_device(aes.sources(seeds, primes, patches), self.device), basis))


def _flatten_batch(data: Array, batch: tuple[int, ...]) -> Array:
    """One batch axis, with the strides of the other three as they were: the plan was made for those."""
    if data.shape[:-3] == batch and len(batch) == 1:
        return data
    shape, steps = tuple(data.shape[-3:]), strides(data)[-3:]
    outer = (0,) * (len(batch) + 3 - data.ndim) + tuple(
        step * (size > 1) for size, step in zip(data.shape[:-3], strides(data), strict=False)
    )
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    entries = strided(data, (*batch, span), (*outer, 1)).reshape(math.prod(batch), span)
    return strided(entries, (len(entries), *shape), (strides(entries)[0], *steps))


def _biased_words(numbers: NDArray[Any]) -> NDArray[np.int64]:
    """[..., k, N] unsigned words w_j, viewed as int64, with each number Σ (w_j - 2^63)·2^(52·j)."""
    pieces = []
    if numbers.dtype.kind == "f":
        if not np.isfinite(largest := max(numbers.max(initial=0), -numbers.min(initial=0))):
            raise InputError("A value times its scale is not a finite float64. Scale the values down.")
        while largest >= 2.0**62:
            high = np.rint(numbers * 2.0**-_WORD_BITS)
            pieces.append(numbers - high * 2.0**_WORD_BITS)
            numbers, largest = high, largest * 2.0**-_WORD_BITS
    words = np.stack([*pieces, numbers], axis=-2, dtype=np.int64, casting="unsafe")
    return np.bitwise_xor(words, np.iinfo(np.int64).min, out=words)


def _raw_buffer(x: Limbs) -> lang.Buffer:
    load = x.pieces[0][1]
    assert isinstance(load, lang.Load)
    return load.buffer


def _unbiased(evaluator: ExpressionEvaluator, words: tuple[Limbs, ...], basis: range, factors: Sequence[int]) -> Limbs:
    """Σ factor·number, for as many numbers as factors, whose `_biased_words` follow one another."""
    weights = [factor << _WORD_BITS * piece for factor in factors for piece in range(len(words) // len(factors))]
    return evaluator.reduce_words(_raw_buffer(words[0]), weights, basis, -sum(weights) << 63)


def _from_words(evaluator: ExpressionEvaluator, words: tuple[Limbs, ...], basis: range, ntt: bool) -> tuple[Limbs]:
    x = _unbiased(evaluator, words, basis, [1])
    return (evaluator.ntt(x) if ntt else x,)


def _each_from_words(evaluator: ExpressionEvaluator, words: list[tuple[Limbs, ...]], basis: range) -> tuple[Limbs, ...]:
    return tuple(_from_words(evaluator, each, basis, ntt=True)[0] for each in words)


def _from_halves(evaluator: ExpressionEvaluator, words: tuple[Limbs, ...], twist: tuple[Limbs]) -> tuple[Limbs]:
    ring, basis = evaluator.ring, twist[0].basis
    # One integer that is ψ^p modulo each of the primes. That is a fourth root of unity, the same in every ring.
    modulus, primes = ring.product(basis), ring.moduli[basis.start : basis.stop]
    root = sum(tables.root(q, 1) * pow(modulus // q, -1, q) * (modulus // q) for q in primes)
    return (evaluator.ntt(evaluator.multiply(_unbiased(evaluator, words, basis, [1, root]), twist[0])),)


def _reduce_limbs(evaluator: ExpressionEvaluator, words: tuple[Limbs]) -> tuple[Limbs]:
    return (evaluator.reduce_words(_raw_buffer(words[0]), [1], words[0].basis),)


def _to_digits(evaluator: ExpressionEvaluator, polynomials: tuple[Limbs, ...], ntt: bool) -> tuple[Limbs, ...]:
    return tuple(evaluator.mixed_radix(evaluator.inverse_ntt(x) if ntt else x) for x in polynomials)
