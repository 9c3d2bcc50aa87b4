"""From the user's arguments to the calls of a service, and from their results to one result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ringloom.ckks import Ciphertext
from ringloom.ckks.layout import Floats
from ringloom.client import tensors
from ringloom.client.client import Client, encrypt_admitted
from ringloom.client.connection.messages import Call, runs_per_job
from ringloom.client.encrypted import EncryptedTensor, Evidence
from ringloom.client.interface import Interface
from ringloom.support.errors import ServiceError
from ringloom.support.memory import reports_exhaustion
from ringloom.support.trees import leaves, nest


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
