"""The calls and answers that a client and a service exchange, and the sizes that an interface implies for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ringloom.ckks import Ciphertext, CkksConfig
from ringloom.ckks.layout import Floats
from ringloom.client import row_flags, tensors
from ringloom.client.client import Client, encrypt_admitted
from ringloom.client.encrypted import EncryptedTensor, Evidence
from ringloom.client.interface import Interface
from ringloom.client.saved.encrypted import FORMATS
from ringloom.storage import Contents, Fields, Format, Reader, Stream, Tensors, open_stream, packed_bytes, read_as
from ringloom.support.errors import FormatError, ServiceError
from ringloom.support.memory import reports_exhaustion
from ringloom.support.trees import leaves, nest

MEDIA_TYPE = "application/octet-stream"

# A job takes as many runs of the program as keep its inputs within these bytes of memory, and at least one.
_JOB_BYTES = 16 << 20
_MOST_RUNS = 64
# What a container's header may take: for the parameters of each tensor, and for each ciphertext or key.
_OWNER_BYTES = 16 << 10
_PART_BYTES = 512

_SINGLE, _NESTED = FORMATS


class Call(NamedTuple):
    """The encrypted inputs and the public ones, each in the order of their positions."""

    encrypted: Sequence[EncryptedTensor]
    public: Sequence[Floats] = ()


def _write_call(call: Call, streams: Tensors) -> dict[str, object]:
    streams.update({f"public.{number}": Stream.of_array(x) for number, x in enumerate(call.public)})
    return {"encrypted": _NESTED.write(list(call.encrypted), streams), "public": len(call.public)}


def _read_call(fields: Fields, reader: Reader) -> Call:
    public: list[Any] = [reader.array(f"public.{number}", "F64") for number in range(fields["public"].integer())]
    return Call(leaves(_NESTED.read(fields["encrypted"], reader)), public)


_CALL = Format("call", "Call", _write_call, _read_call, since=2)


def call_contents(call: Call) -> Contents:
    return _CALL.contents(call)


def read_call(file: BinaryIO) -> Call:
    """A call, or for a circuit without public inputs also the file that `ringloom encrypt` writes."""
    with open_stream(file, "The request") as reader:
        value: Any = read_as(reader, _CALL, *FORMATS)
    return value if isinstance(value, Call) else Call(leaves(value))


def result_contents(result: Any) -> Contents:
    """The file that `ringloom decrypt` reads."""
    return (_SINGLE if isinstance(result, EncryptedTensor) else _NESTED).contents(result)


def read_results(file: BinaryIO, interface: Interface) -> list[EncryptedTensor]:
    with open_stream(file, "The service's answer") as reader:
        results = leaves(read_as(reader, *FORMATS))
        if [(y.role, y.position) for y in results] != [("result", at) for at in range(len(interface.outputs))]:
            raise FormatError("it does not hold the circuit's results")
        depth, ciphertexts = _least_depth(interface), (x for y in results for x in y.ciphertexts)
        if any(x.components != 2 or x.depth < depth or x.batch_shape for x in ciphertexts):
            raise FormatError("it has a ciphertext with more limbs, components or axes than the circuit can give")
    return results


def input_memory(interface: Interface) -> int:
    """The bytes that the inputs of one run take once they are read."""
    config = interface.config
    return sum(
        16 * config.n * len(config.basis(x.depth)) * x.layout.count if x.layout else 8 * int(np.prod(x.shape))
        for x in interface.inputs
    )


def runs_per_job(interface: Interface) -> int:
    """The most runs of the program in one job. A client splits a call with more rows into several jobs."""
    return max(1, min(_JOB_BYTES // input_memory(interface), _MOST_RUNS)) if interface.row_inputs else 1


def _ciphertext_bytes(config: CkksConfig, depth: int) -> int:
    basis = config.basis(depth)
    return 2 * packed_bytes(config.n, config.ring.moduli[basis.start : basis.stop]) + _PART_BYTES


def most_key_bytes(interface: Interface) -> int:
    return interface.keys.saved_bytes(interface.config) + _OWNER_BYTES + _PART_BYTES * len(interface.keys.depths)


def most_call_bytes(interface: Interface, evidence: int) -> int:
    """The largest valid request. A result that is fed back brings `evidence` ciphertexts of the guard with it.

    An input with rows may bring row flags.
    """
    config, total = interface.config, 0
    flags = row_flags.layout_of(interface, runs_per_job(interface) * tensors.rows_of_chunk(interface)).count
    for position, x in enumerate(interface.inputs):
        size = x.layout.count * _ciphertext_bytes(config, x.depth) if x.layout else 8 * int(np.prod(x.shape))
        if any(y.feeds == position for y in interface.outputs):
            size += evidence * _ciphertext_bytes(config, 0)
        total += _OWNER_BYTES + size * (runs_per_job(interface) if position in interface.row_inputs else 1)
    return total + len(interface.row_inputs) * flags * _ciphertext_bytes(config, config.max_depth)


def most_result_bytes(interface: Interface, rows: int | None) -> int:
    """The largest valid answer to a job of so many rows.

    Each result brings the guard's evidence, whose rows are shared out among ciphertexts as those of a result are.
    """
    counts = [y.layout.count for y in interface.outputs]
    evidence = min(max(counts), tensors.rows_of_chunk(interface))
    ciphertexts = tensors.count_chunks(interface, rows) * sum(count + evidence for count in counts)
    return len(counts) * _OWNER_BYTES + ciphertexts * _ciphertext_bytes(interface.config, _least_depth(interface))


def _least_depth(interface: Interface) -> int:
    """Of a result. Only a bootstrap gives a ciphertext more limbs than the inputs have."""
    if interface.config.bootstrap_levels:
        return 0
    return min(interface.inputs[position].depth for position in interface.encrypted_positions)


@reports_exhaustion
def encrypt_call(client: Client, inputs: Mapping[int, Floats]) -> Call:
    """From all the inputs that `admit` gave. It has no row flags, which need not travel."""
    interface = client.interface
    secret = {at: inputs[at] for at in interface.encrypted_positions}
    public = [
        np.where(x == 1, 0, -np.inf) if interface.inputs[at].is_mask else x
        for at, x in inputs.items()
        if at not in secret
    ]
    return Call(leaves(encrypt_admitted(interface, client.secret, secret)), public)


def split_call(interface: Interface, call: Call) -> list[tuple[Call, int | None]]:
    """Calls that each fit one job, with their numbers of rows."""
    if not interface.row_inputs:
        return [(call, None)]
    runs, size = runs_per_job(interface), tensors.rows_of_chunk(interface)
    public = list(zip((at for at, x in enumerate(interface.inputs) if x.public), call.public, strict=True))
    given: list[tuple[int, Any]] = [*((x.position, x) for x in call.encrypted), *public]
    rows = next(x.shape[0] for at, x in given if at in interface.row_inputs)

    def part(start: int, stop: int) -> Call:
        encrypted = [
            replace(x, shape=(stop - start, *x.shape[1:]), chunks=x.chunks[start // size :][:runs])
            if x.position in interface.row_inputs
            else x
            for x in call.encrypted
        ]
        return Call(encrypted, [x[start:stop] if at in interface.row_inputs else x for at, x in public])

    spans = [(start, min(start + runs * size, rows)) for start in range(0, rows, runs * size)]
    return [(part(start, stop), stop - start) for start, stop in spans]


def join_results(
    interface: Interface, answers: Sequence[tuple[Sequence[EncryptedTensor], int | None]], flags: tuple[Ciphertext, ...]
) -> Any:
    """What a server would return for the whole call, from the results and the number of rows of each part."""
    for results, rows in answers:
        chunks = tensors.count_chunks(interface, rows)
        for spec, y in zip(interface.outputs, results, strict=True):
            if y.shape != (spec.shape if rows is None else (rows, *spec.shape[1:])) or len(y.chunks) != chunks:
                raise ServiceError("The service's answer does not have the shape that was asked for. Try again.")
    whole = map(_joined, zip(*(results for results, _ in answers), strict=True))
    return nest(interface.structure, (replace(y, row_flags=flags) for y in whole))


def _joined(parts: Sequence[EncryptedTensor]) -> EncryptedTensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    layouts = [y.evidence and y.evidence.layout for y in parts]
    if any(layout != layouts[0] for layout in layouts):
        raise ServiceError("The service changed its circuit in the middle of this call. Call again.")
    evidence = first.evidence and Evidence(
        first.evidence.layout, tuple(chain.from_iterable(y.evidence.chunks for y in parts if y.evidence))
    )
    shape = (sum(y.shape[0] for y in parts), *first.shape[1:])
    return replace(first, shape=shape, chunks=tuple(chain.from_iterable(y.chunks for y in parts)), evidence=evidence)
