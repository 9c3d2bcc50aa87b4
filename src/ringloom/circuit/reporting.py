"""Sums up a planned compilation as a `Report`."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import cast

from xdsl.ir import Operation

from ringloom.circuit.report import Layer, Report
from ringloom.ckks import CkksConfig, State
from ringloom.ckks.bootstrap import noise
from ringloom.ckks.cache import EAGER_BYTES
from ringloom.ckks.costs.model import DEFAULT_COSTS
from ringloom.ckks.keys.flooding import DECRYPTIONS, STATISTICAL_BITS
from ringloom.client.interface import Interface
from ringloom.compile.analysis.depths import times_run
from ringloom.compile.checks.accuracy import Accuracy
from ringloom.compile.planning.assignment import Profile
from ringloom.compile.planning.costs import Costs, Work
from ringloom.compile.planning.memory import held_bytes, working_bytes
from ringloom.compile.planning.select_parameters import PARAMETERS
from ringloom.compile.tensor import records
from ringloom.compile.tensor.request import Request
from ringloom.compile.tensor.signature import Signature
from ringloom.ir import state_of
from ringloom.ir.dialects import ckks
from ringloom.ir.locations import Source, source_of
from ringloom.ir.operations import Op
from ringloom.pipeline import Compilation
from ringloom.storage import packed_bytes

# About what a saved file spends on its header, and then on the entry and the seed of each ciphertext.
_HEADER_BYTES = 700
_CIPHERTEXT_BYTES = 250
_CORRECTIONS = {"none": "no correction", "cubic": "a cubic", "later": "the arcsine in the next polynomial"}


def make_report(compilation: Compilation, interface: Interface, accuracy: Accuracy) -> Report:
    config, request = interface.config, records.read(compilation, Request)
    signature, profile = records.read(compilation, Signature), records.read(compilation, Profile)
    costs = Costs(config, compilation.material_bindings, request.costs or DEFAULT_COSTS)
    work = _with_encoding({op: costs.ckks(op) for op in compilation.program.function().body.walk()})
    layers = _layers(work, dict(held_bytes(compilation.program.function().body.block, config, work)), profile, accuracy)
    decisions = (decision for report in compilation.reports for decision in report.decisions)
    notes = [*signature.notes, *_notes_on_samples(request, signature, accuracy)]
    if config.parties:
        notes.append(
            f"{config.parties} parties hold the key, and only all of them can decrypt. The flooding of each one's "
            f"shares gives {STATISTICAL_BITS} bits of statistical security over {DECRYPTIONS} decryptions."
        )
    elif interface.floods_enough():
        notes.append(f"Noise flooding gives {STATISTICAL_BITS} bits over {DECRYPTIONS} shared results for each key.")
    return Report(
        config,
        layers,
        depth=profile.depth,
        rotations=sum(layer.rotations for layer in layers),
        multiplications=sum(layer.multiplications for layer in layers),
        bootstraps=sum(layer.bootstraps for layer in layers),
        key_bytes=interface.keys.saved_bytes(config) + _HEADER_BYTES,
        input_bytes=sum(_input_bytes(config, x.depth, x.layout.count) for x in interface.inputs if x.layout),
        memory_bytes=interface.keys.memory_bytes(config) + working_bytes(compilation.program, config, work),
        seconds=sum(layer.seconds for layer in layers),
        errors=accuracy.errors,
        allowed=tuple(result.allowed.max().item() for result in signature.results),
        choices=next((decision.candidates for decision in decisions if decision.subject == PARAMETERS), ()),
        notes=tuple(notes),
        samples=accuracy.compared,
        is_measured=request.costs is not None,
        bootstrap_kinds=tuple(_bootstrap_kinds([op for op in work if isinstance(op, ckks.Bootstrap)], config)),
    )


def _with_encoding(work: dict[Operation, Work]) -> dict[Operation, Work]:
    """A large model's first call encodes each matrix, and so does every call in little memory."""
    transforms = (op for op in work if isinstance(op, ckks.BlockTransform))
    once = {cast(Op, op.operands[-1].owner).get("symbol"): op for op in transforms}.values()
    if sum(work[op].encoded_bytes for op in once) <= EAGER_BYTES:
        return work
    return work | {op: work[op]._replace(seconds=work[op].seconds + work[op].encoding) for op in once}


def _bootstrap_kinds(ops: list[Op], config: CkksConfig) -> Iterator[str]:
    """The bits are those of the deviation and the bias together, as a share of the bound."""
    kinds: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for op in ops:
        asked, x = ckks.bootstrap_request(op, config)._replace(bound=op.get("bound", 1.0)), state_of(op.operands[0])
        error = noise.deviation(config, State(x["depth"], x["scale"]), asked) + noise.bias(asked.variant)
        entry = times_run(op), math.floor(-math.log2(error)), config.max_depth - asked.result.depth
        kinds[_CORRECTIONS[asked.variant.correction]].append(entry)
    for kind, entries in kinds.items():
        counts, *facts = zip(*entries, strict=True)
        bits, levels = (" to ".join(map(str, sorted({min(each), max(each)}))) for each in facts)
        yield f"{sum(counts)} with {kind}, which keep {bits} bits and leave {levels} levels"


def _notes_on_samples(request: Request, signature: Signature, accuracy: Accuracy) -> Iterator[str]:
    if accuracy.undecided:
        why = (
            "lie in a comparison's gap, or where a note above leaves off"
            if signature.doubts
            else "give no finite result"
        )
        yield f"{accuracy.undecided:,} samples {why}. What depends on that was not compared with the function."
    if request.proven:
        yield "The error is the largest on random inputs, on the corners of the ranges, and in a search for the worst."
    if accuracy.extreme_share > 1:
        yield "The tolerance holds on typical inputs, but not at the extremes of the ranges: see the largest error."


def _layers(
    work: dict[Operation, Work], held: dict[Operation, int], profile: Profile, accuracy: Accuracy
) -> tuple[Layer, ...]:
    """Operations that belong to no layer, such as a drop of an input, count towards the first row."""
    totals: dict[Source, list[float]] = defaultdict(lambda: [0.0] * 4)
    peaks: dict[Source, int] = {}
    stages = {stage.source: stage for stage in profile.stages}
    for op, each in work.items():
        source = source_of(op) if source_of(op) in stages else Source()
        total, peaks[source] = totals[source], max(peaks.get(source, 0), held.get(op, 0))
        for index, amount in enumerate((each.rotations, each.multiplications, each.bootstraps, each.seconds)):
            total[index] += amount * times_run(op)
    layers, squares = [], 0.0
    for source, stage in stages.items():
        squares += stage.share**2
        *counts, seconds = totals[source]
        line = f"{os.path.basename(source.file)}:{source.line}" if source.file else ""
        name = source.layer or ("" if line else "inputs")
        share = accuracy.share * math.sqrt(squares) / (profile.share or 1.0)
        rotations, multiplications, bootstraps = map(int, counts)
        costs = rotations, multiplications, bootstraps, seconds, share, peaks.get(source, 0)
        layers.append(Layer(name, line, stage.depth, stage.levels_left, *costs))
    return tuple(layers)


def _input_bytes(config: CkksConfig, depth: int, count: int) -> int:
    basis = config.basis(depth)
    # Parties encrypt with the public key, so no seed stands for the second component.
    size = packed_bytes(config.n, config.ring.moduli[basis.start : basis.stop]) * (2 if config.parties else 1)
    return _HEADER_BYTES + count * (size + _CIPHERTEXT_BYTES)
