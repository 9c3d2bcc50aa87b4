"""The side of a circuit that computes. It holds evaluation keys and weights, and no secret."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import cycle
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch

from ringloom.circuit.execution import cache_within, link_circuit, queue_bytes
from ringloom.circuit.masking import masked
from ringloom.ckks import Ciphertext, CkksEngine, EvaluationKeys, State
from ringloom.ckks.cache import Cache, shared_cache
from ringloom.ckks.keys.evaluation import signed_shift
from ringloom.ckks.keys.flooding import mask_name
from ringloom.ckks.layout import Floats, Layout
from ringloom.client import row_flags, tensors, validity
from ringloom.client.encrypted import Chunks, EncryptedTensor, Evidence, check_evidence, check_origin, split
from ringloom.client.interface import Interface
from ringloom.client.names import label, merged, take_named
from ringloom.rns import Residues, sampling
from ringloom.support.arrays import on_device
from ringloom.support.errors import InputError, KeyMismatchError, MissingKeyError, StateError
from ringloom.support.memory import available, reports_exhaustion
from ringloom.support.progress import track
from ringloom.support.trees import nest

if TYPE_CHECKING:
    from ringloom.circuit.circuit import Circuit


def check_keys(interface: Interface, keys: EvaluationKeys) -> None:
    """Raises unless these keys serve the circuits behind that interface."""
    config, way_out = interface.config, "made from this circuit's interface"
    if not isinstance(keys, EvaluationKeys):
        raise InputError(f"A server takes client.evaluation_keys, not a {type(keys).__name__}.")
    if keys.config != config:
        raise KeyMismatchError(
            f"These keys belong to another interface: they are for {keys.config}, and the circuit has {config}. "
            f"Use the keys of a client {way_out}."
        )
    if keys.public.depth:
        raise MissingKeyError(f"The public key among these keys starts too deep. Use the keys of a client {way_out}.")
    if lacking := keys.request.lacks(interface.keys).depths:
        names = [f"rotation by {signed_shift(config, n)}" if isinstance(n, int) else n for n, _ in lacking]
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        raise MissingKeyError(
            f"The circuit needs keys that are missing or start too deep: {listed}. "
            f"These may belong to another interface: use the keys of a client {way_out}."
        )


def _zero_evidence(interface: Interface, result: Chunks) -> Evidence:
    """For a circuit that needs no guard, behind an interface that states one."""
    rows, x = tensors.rows_of_chunk(interface), result[0][0]
    layout = Layout.row_major((rows,), x.config.slots) if rows > 1 else Layout((), (), ())
    basis = x.residues.basis
    zeros = on_device(np.zeros((2, len(basis), x.config.n), np.int64), x.residues.device)
    zero = Ciphertext(x.config, State(x.depth, x.config.scale_at(x.depth)), Residues(zeros, basis), x.key_id)
    return Evidence(layout, ((zero,) * layout.count,) * len(result))


class Server:
    """Runs a circuit for the one client whose evaluation keys it has. `Circuit.server` makes one.

    Call it as the function itself, on what `Client.encrypt` gave. Many threads may call it at once.
    """

    def __init__(
        self,
        circuit: Circuit,
        evaluation_keys: EvaluationKeys,
        device: str | torch.device = "cpu",
        *,
        memory: float | None = None,
        shared: tuple[Cache, int] | None = None,
    ) -> None:
        """Servers may be given a `shared` cache, with its budget and its encoded weights, and their `queue_bytes`."""
        self.circuit, self.evaluation_keys, self.device = circuit, evaluation_keys, device
        self._interface, self._memory = circuit.interface, memory
        check_keys(circuit.interface, evaluation_keys)
        self._cache, self._queue = shared or self._own_memory()
        self._link()

    @reports_exhaustion
    def __call__(self, *inputs: object) -> Any:
        """Takes all the inputs in order, or the tuple that `encrypt` gave and then the public ones.

        Named inputs, encrypted or public, may come in one mapping after the others.
        Returns encrypted tensors in the structure that the function returns, which `Client.decrypt` takes whole.
        """
        interface, given = self._interface, self._in_order(inputs)
        encrypted = {position: self._checked(position, given[position]) for position in interface.encrypted_positions}
        public = {at: self._public(at, value) for at, value in enumerate(given) if at not in encrypted}
        rows = tensors.common_rows(interface, {at: tuple(x.shape) for at, x in (encrypted | public).items()})
        steps = max((x.steps + 1 for x in encrypted.values() if x.role == "result"), default=0)
        if steps > interface.steps:
            raise StateError(
                f"This result has been fed back {interface.steps} times, which is all that the circuit was built for. "
                "Decrypt it and encrypt it again, or build with more steps."
            )
        flags = self._row_flags([x for x in encrypted.values() if x.row_flags])

        chunks = [
            encrypted[at].chunks
            if at in encrypted
            else [[x] for x in torch.from_numpy(tensors.to_chunks(interface, at, public[at]))]
            for at in range(len(given))
        ]
        calls = [[x for parts in call for x in parts] for call in tensors.by_call(interface, chunks, rows)]
        results = [tensors.split_results(interface, flat) for flat in self._run_calls(calls)]

        shapes = [spec.shape if rows is None else (rows, *spec.shape[1:]) for spec in interface.outputs]
        *outputs, own = zip(*results, strict=True)
        evidence = self._evidence(own, [x.evidence for x in encrypted.values() if x.evidence is not None])
        if evidence is None and interface.guarded:
            evidence = _zero_evidence(interface, outputs[0])
        if interface.parties == 1:
            outputs, evidence = self._masked(outputs, evidence)
        leaves = (
            EncryptedTensor(shape, parts, interface.identity, "result", position, steps, evidence, flags)
            for position, (shape, parts) in enumerate(zip(shapes, outputs, strict=True))
        )
        return nest(interface.structure, leaves)

    def _masked(self, outputs: Sequence[Chunks], evidence: Evidence | None) -> tuple[list[Chunks], Evidence | None]:
        key, seeds = self.evaluation_keys.public, sampling.derived(self._fresh_seed(), "masks")
        results = [
            masked(chunks, key, seeds(f"result {at}"), spec.layout, spec.slot_blur)
            for at, (chunks, spec) in enumerate(zip(outputs, self._interface.outputs, strict=True))
        ]
        if evidence is None:
            return results, None
        half = validity.evidence_blur(self._interface) / 2
        chunks = masked(evidence.chunks, key, seeds("evidence"), evidence.layout, half, evidence=True)
        return results, replace(evidence, chunks=chunks)

    def _fresh_seed(self) -> bytes:
        return sampling.fresh_seed()

    def _evidence(self, own: Chunks, earlier: Sequence[Evidence]) -> Evidence | None:
        """The guard's evidence of this call, plus that of the results fed back. Results of one call count once."""
        total = None if self.circuit.guard is None else Evidence(self.circuit.guard, own)
        for number, each in enumerate(earlier):
            if any(torch.equal(each.chunks[0][0].data, other.chunks[0][0].data) for other in earlier[:number]):
                continue
            if total is not None and (total.layout != each.layout or len(each.chunks) not in (1, len(own))):
                raise InputError(
                    "The result that is fed back comes from another circuit. Decrypt it and encrypt it again."
                )
            if total is not None:
                add = CkksEngine(self._interface.config, keys=self.evaluation_keys, device=self.device).add
                each = Evidence(
                    each.layout, tuple(tuple(map(add, *pair)) for pair in zip(total.chunks, cycle(each.chunks)))
                )
            total = each
        return total

    def _row_flags(self, inputs: Sequence[EncryptedTensor]) -> tuple[Ciphertext, ...]:
        """The sum of these inputs' flags. Those of one call, of `encrypt` or of a server, count once."""
        distinct = {mask_name(x.row_flags[0], 0.0): x for x in inputs}.values()
        if sum(x.role == "result" for x in distinct) > 1:
            raise InputError(
                'These results come from different calls on inputs with invalid="nan", and cannot be fed back '
                "together. Decrypt one and encrypt it again."
            )
        if len(distinct) < 2:
            return next((x.row_flags for x in distinct), ())
        add = CkksEngine(self._interface.config, keys=self.evaluation_keys).add
        return tuple(reduce(add, parts) for parts in zip(*(x.row_flags for x in distinct), strict=True))

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return partial(Server, memory=self._memory), (self.circuit, self.evaluation_keys, self.device)

    def __repr__(self) -> str:
        return f"Server({self._interface!r}, key_id={self.evaluation_keys.key_id.hex()}, device='{self.device}')"

    def _own_memory(self) -> tuple[Cache, int]:
        if self._memory is not None:
            return cache_within(self._memory, self.circuit.compilation, self._interface)
        if str(self.device) != "cpu":
            return shared_cache, 0
        keys = self._interface.keys.memory_bytes(self._interface.config)
        working = self.circuit.summary.memory_bytes - keys
        queue = queue_bytes(self._interface, max(available() - working, 0))
        return shared_cache.leaving_room(working + queue, keys), queue

    @reports_exhaustion
    def _link(self) -> None:
        self._run = link_circuit(self.circuit.compilation, self.evaluation_keys, self.device, self._cache, self._queue)

    def _run_calls(self, calls: Sequence[Sequence[Any]]) -> list[Sequence[Ciphertext]]:
        return [self._run(*call) for call in (track(calls, "Running") if len(calls) > 1 else calls)]

    def _in_order(self, inputs: tuple[object, ...]) -> list[object]:
        def is_bundle(value: object) -> TypeGuard[Sequence[object]]:
            return isinstance(value, tuple | list) and any(isinstance(each, EncryptedTensor) for each in value)

        names = self._interface.names
        if self._interface.columns and len(inputs) == 1 and isinstance(inputs[0], EncryptedTensor):
            return [*split(self._interface, inputs[0])]
        inputs, named = take_named(names, inputs, "The call of the server")
        for position in named.keys() & self._interface.encrypted_positions:
            self._checked(position, named[position])
        specs = [spec for position, spec in enumerate(self._interface.inputs) if position not in named]
        flat = [each for value in inputs for each in (value if is_bundle(value) else [value])]
        if len(flat) != len(specs) and not any(names):
            kinds = ", ".join("public" if spec.public else "encrypted" for spec in specs)
            raise InputError(f"The server takes {len(specs)} inputs ({kinds}), and got {len(flat)}.")
        secret, clear = ([x for x in flat if isinstance(x, EncryptedTensor) is wanted] for wanted in (True, False))
        # What `encrypt` gave for a mapping has the encrypted inputs alone, wherever the public ones stand.
        if any(map(is_bundle, inputs)) and len(secret) == sum(not spec.public for spec in specs):
            places = sorted(set(self._interface.encrypted_positions) - named.keys())
            flat, named = clear, named | dict(zip(places, secret, strict=True))
        return list(merged(names, range(len(names)), flat, named, "The call of the server"))

    def _public(self, position: int, value: object) -> Floats:
        name = label(self._interface.names, position)
        if isinstance(value, EncryptedTensor):
            raise InputError(f"Input {name} is public: give the server a plain tensor there, not an encrypted one.")
        return tensors.as_input(self._interface, position, value)

    def _checked(self, position: int, x: object) -> EncryptedTensor:
        interface, spec = self._interface, self._interface.inputs[position]
        name = label(interface.names, position)
        if not isinstance(x, EncryptedTensor):
            raise InputError(f"Input {name} has to come from client.encrypt, and this is a {type(x).__name__}.")
        check_origin(x, interface, self.evaluation_keys.key_id, f"Input {name}", "this server")
        if x.role == "input" and x.position != position:
            raise InputError(
                f"What was encrypted as input {x.position} stands where input {position} belongs. "
                f"Keep the order, or encrypt it with input={position}."
            )
        feeds = {number: output.feeds for number, output in enumerate(interface.outputs)}
        if x.role != "input" and feeds.get(x.position) != position:
            raise InputError(
                f"Result {x.position} stands where input {position} belongs. Decrypt it and encrypt it again, "
                f"or build with feedback={{{x.position}: {position}}}."
            )
        if x.role == "result":
            check_evidence(x, interface)
        assert spec.layout is not None
        count = tensors.count_chunks(interface, tensors.count_rows(interface, position, x.shape))
        state = State(spec.depth, interface.config.scale_at(spec.depth))
        fits = x.holds(count, spec.layout.count) and row_flags.fit(interface, x)
        if not fits or any(part.state != state for chunk in x.chunks for part in chunk):
            raise StateError(f"The ciphertexts of input {position} are not those that encrypt gives. Encrypt it again.")
        if x.row_flags and position not in interface.row_inputs:
            raise InputError(
                f"Input {name} is the same for all rows, so a row of it that was refused would change every result. "
                'Encrypt the inputs behind it without invalid="nan".'
            )
        return x
