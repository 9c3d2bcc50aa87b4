"""Runs functions of polynomials as fused kernels, and moves integers in and out of residue form."""

import math
from collections.abc import Hashable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringloom.bits import floor_log2
from ringloom.errors import InputError
from ringloom.kernels import Device, LinkedPlan, Plan, open_device
from ringloom.kernels import language as lang
from ringloom.kernels.cpu import memory
from ringloom.rns import sampling
from ringloom.rns.expressions import ExpressionEvaluator, Limbs
from ringloom.rns.ring import Automorphism, Ring
from ringloom.rns.tracing import Function, Residues, TracedPlan, signature, trace

_WORD_BITS = 52  # of each piece of a float64 too large for one int64


class _Compiled:
    def __init__(self, traced: TracedPlan, device: Device) -> None:
        self.trace, self._device = traced, device

    @cached_property
    def linked(self) -> LinkedPlan:
        return self._device.link(self.trace.plan)


@lru_cache(maxsize=4096)
def _compiled(ring: Ring, device: Device, function: Function, arguments: Hashable) -> _Compiled:
    return _Compiled(trace(ring, device.torch_device, function, arguments), device)


@lru_cache(maxsize=1 << 14)
def _constant(ring: Ring, device: torch.device, integer: int, basis: range) -> Residues:
    words = np.array([integer % q for q in ring.moduli[basis.start : basis.stop]], np.int64)
    return Residues(torch.from_numpy(words.reshape(1, -1, 1)).to(device), basis)


class Runner:
    """One ring on one device. Runners of equal rings share their plans, and any thread may call one."""

    def __init__(self, ring: Ring, device: str | torch.device | Device = "cpu") -> None:
        self.ring = ring
        self.kernels = open_device(device) if isinstance(device, str | torch.device) else device
        self.device = self.kernels.torch_device

    def __reduce__(self) -> tuple[type, tuple[Ring, str]]:
        return Runner, (self.ring, str(self.device))

    def plan(self, function: Function, *arguments: object) -> Plan:
        """The plan that `run` would use. Nothing is compiled."""
        return _compiled(self.ring, self.kernels, function, signature(arguments, [])).trace.plan

    def run(self, function: Function, *arguments: object) -> Any:
        """The result of `function(evaluator, *arguments)`, which is called once for each signature of arguments.

        A `Residues` reaches it as a tuple of polynomials, an `Automorphism` as a stand-in, lists and tuples item by
        item, and anything else as it is, being part of the signature. It returns a tuple of polynomials, which comes
        back as one `Residues`, or a list of such tuples. Batch axes broadcast.
        """
        operands: list[torch.Tensor | Automorphism] = []
        kernels, log_n = self.kernels, self.ring.log_n
        compiled = _compiled(self.ring, kernels, function, signature(arguments, operands))
        operands += compiled.trace.automorphisms
        inputs = [kernels.permutation(log_n, x.galois) if isinstance(x, Automorphism) else x for x in operands]
        batch: tuple[int, ...] = ()
        if batches := [x.shape[:-3] for x in inputs if x.ndim > 3]:
            batch = np.broadcast_shapes(*batches)
            inputs = [_flatten_batch(x, batch) if x.ndim > 3 else x for x in inputs]
        buffers = compiled.trace.plan.outputs
        if batch and self.device.type == "cpu":
            words = sum(buffer.parts * len(buffer.rows) * buffer.width for buffer in buffers)
            memory.pool.require(8 * words * math.prod(batch), f"the results for a batch of shape {batch}")
        outputs = [kernels.empty((*batch, buffer.parts, len(buffer.rows), buffer.width)) for buffer in buffers]
        if entries := math.prod(batch):
            compiled.linked(inputs + ([x.flatten(0, -4) for x in outputs] if batch else outputs), entries)
        results = [Residues(data, buffer.rows) for data, buffer in zip(outputs, buffers, strict=True)]
        return results if compiled.trace.returns_list else results[0]

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        """An int64 tensor with undefined contents, from the device's pool."""
        return self.kernels.empty(shape)

    def constant(self, integer: int, basis: range) -> Residues:
        """An integer in every word: a factor in either domain, and a constant polynomial in the NTT domain."""
        return _constant(self.ring, self.device, integer, basis)

    def from_integers(self, coefficients: NDArray[Any], basis: range, ntt: bool = True) -> Residues:
        """Polynomials from [*batch, count, N] whole numbers: int64, or finite float64 of any size.

        N / 2^k coefficients stand for a polynomial in X^(2^k), whose transform has runs of 2^k equal words.
        """
        run = self.ring.n // coefficients.shape[-1]
        if run > 1:
            if ntt and coefficients.shape[-1] >> lang.MIN_LOG_N:
                # ψ^run is the smaller ring's own root, so its transform is one word of each run.
                smaller = Ring(floor_log2(coefficients.shape[-1]), self.ring.moduli)
                return Runner(smaller, self.kernels).from_integers(coefficients, basis)
            spread = np.zeros((*coefficients.shape[:-1], self.ring.n), coefficients.dtype)
            spread[..., ::run] = coefficients
            full = self.from_integers(spread, basis, ntt)
            return Residues(full.data[..., ::run].contiguous(), basis) if ntt else full
        # With the count among the batch axes, one plan serves any number of polynomials.
        words = torch.from_numpy(_biased_words(coefficients)[..., None, :]).to(self.device)
        result = self.run(_from_words, Residues(words, range(1)), basis, ntt)
        return Residues(result.data.squeeze(-3), basis)

    def to_floats(self, x: Residues, ntt: bool = True) -> NDArray[np.float64]:
        """The centred coefficients, [*batch, count, N], to float64 precision. Magnitudes stop at 2^900."""
        digits = self.run(_to_digits, x, ntt).data.cpu().numpy()
        total = np.zeros(digits[..., 0, :].shape)
        for index, row in reversed(list(enumerate(x.basis))):
            q = self.ring.moduli[row]
            total *= q
            total += digits[..., index, :] - q // 2
            np.clip(total, -(2.0**900), 2.0**900, out=total)
        return total

    def uniform(self, seed: bytes, basis: range) -> Residues:
        """One uniform polynomial. Each limb depends only on the seed and on its prime."""
        words = memory.empty((1, len(basis), self.ring.n))
        for limb, row in zip(words.numpy()[0].view(np.uint64), basis, strict=True):
            sampling.fill_uniform(limb, seed, self.ring.moduli[row])
        result: Residues = self.run(_reduce_limbs, Residues(words.to(self.device), basis))
        return result


def _flatten_batch(data: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
    """One batch axis, with the strides of the other three as they were: the plan was made for those."""
    if data.shape[:-3] == batch and len(batch) == 1:
        return data
    expanded = data.expand(*batch, *data.shape[-3:])
    span = 1 + sum((size - 1) * stride for size, stride in zip(data.shape[-3:], data.stride()[-3:], strict=True))
    entries = expanded.as_strided((*batch, span), (*expanded.stride()[:-3], 1)).reshape(-1, span)
    return entries.as_strided((len(entries), *data.shape[-3:]), (entries.stride(0), *data.stride()[-3:]))


def _biased_words(numbers: NDArray[Any]) -> NDArray[np.int64]:
    """[..., k, N] unsigned words w_j, viewed as int64, with each number Σ (w_j - 2^63)·2^(52·j)."""
    pieces = []
    if numbers.dtype.kind == "f":
        if not np.isfinite(largest := np.abs(numbers).max(initial=0)):
            raise InputError("A value times its scale is not a finite float64. Scale the values down.")
        while largest >= 2.0**62:
            high = np.rint(numbers * 2.0**-_WORD_BITS)
            pieces.append(numbers - high * 2.0**_WORD_BITS)
            numbers, largest = high, largest * 2.0**-_WORD_BITS
    words = np.stack([*pieces, numbers], axis=-2).astype(np.int64, copy=False)
    return np.bitwise_xor(words, np.iinfo(np.int64).min, out=words)


def _raw_buffer(x: Limbs) -> lang.Buffer:
    load = x.pieces[0][1]
    assert isinstance(load, lang.Load)
    return load.buffer


def _from_words(evaluator: ExpressionEvaluator, words: tuple[Limbs, ...], basis: range, ntt: bool) -> tuple[Limbs]:
    places = [(_raw_buffer(x), part, _WORD_BITS * part) for part, x in enumerate(words)]
    x = evaluator.reduce_words(places, basis, -sum(1 << (63 + shift) for _, _, shift in places))
    return (evaluator.ntt(x) if ntt else x,)


def _reduce_limbs(evaluator: ExpressionEvaluator, words: tuple[Limbs]) -> tuple[Limbs]:
    return (evaluator.reduce_words([(_raw_buffer(words[0]), 0, 0)], words[0].basis),)


def _to_digits(evaluator: ExpressionEvaluator, polynomials: tuple[Limbs, ...], ntt: bool) -> tuple[Limbs, ...]:
    return tuple(evaluator.mixed_radix(evaluator.inverse_ntt(x) if ntt else x) for x in polynomials)
