"""Sums up a planned compilation as a `Report`."""

import math
import os
from collections import defaultdict

from xdsl.ir import Operation

from ringloom.circuit.interface import Interface
from ringloom.circuit.report import Layer, Report
from ringloom.ckks import CkksConfig
from ringloom.ckks.flooding import DECRYPTIONS, STATISTICAL_BITS
from ringloom.compile.passes.planning.select_parameters import PARAMETERS
from ringloom.compile.planning.accuracy import Accuracy
from ringloom.compile.planning.costs import Costs, Work
from ringloom.compile.planning.memory import server_bytes
from ringloom.compile.planning.operations import times_run
from ringloom.compile.planning.problem import Profile
from ringloom.compile.tensor.signature import Signature
from ringloom.ir.locations import Source, source_of
from ringloom.pipeline import Compilation
from ringloom.storage import packed_bytes

# What a file spends on its header, and on the entry and the seed of each ciphertext.
_HEADER_BYTES, _CIPHERTEXT_BYTES = 700, 250


def make_report(compilation: Compilation, interface: Interface) -> Report:
    workspace, config = compilation.workspace, interface.config
    costs = Costs(config, compilation.material_bindings)
    work = {op: costs.ckks(op) for op in compilation.program.function().body.walk()}
    layers = _layers(work, workspace[Profile], workspace[Accuracy])
    decisions = (decision for report in compilation.reports for decision in report.decisions)
    notes = list(workspace[Signature].notes)
    if interface.floods_enough():
        notes.append(f"Noise flooding gives {STATISTICAL_BITS} bits over {DECRYPTIONS} shared results for each key.")
    return Report(
        config,
        layers,
        depth=workspace[Profile].depth,
        rotations=sum(layer.rotations for layer in layers),
        multiplications=sum(layer.multiplications for layer in layers),
        bootstraps=sum(layer.bootstraps for layer in layers),
        key_bytes=interface.keys.saved_bytes(config) + _HEADER_BYTES,
        input_bytes=sum(_input_bytes(config, x.depth, x.layout.count) for x in interface.inputs if x.layout),
        memory_bytes=server_bytes(compilation.program, config, interface.keys, work),
        seconds=sum(layer.seconds for layer in layers),
        errors=workspace[Accuracy].errors,
        allowed=tuple(result.allowed.max().item() for result in workspace[Signature].results),
        choices=next((decision.candidates for decision in decisions if decision.subject == PARAMETERS), ()),
        notes=tuple(notes),
    )


def _layers(work: dict[Operation, Work], profile: Profile, accuracy: Accuracy) -> tuple[Layer, ...]:
    """Operations that belong to no layer, such as a drop of an input, count towards the first row."""
    totals: dict[Source, list[float]] = defaultdict(lambda: [0.0] * 4)
    for op, each in work.items():
        total = totals[source if (source := source_of(op)) in profile.stages else Source()]
        for index, amount in enumerate((each.rotations, each.multiplications, each.bootstraps, each.seconds)):
            total[index] += amount * times_run(op)
    layers, squares = [], 0.0
    for source, stage in profile.stages.items():
        squares += stage.share**2
        *counts, seconds = totals[source]
        line = f"{os.path.basename(source.file)}:{source.line}" if source.file else ""
        name = source.layer or ("" if line else "inputs")
        noise = accuracy.share * math.sqrt(squares) / (profile.share or 1.0)
        rotations, multiplications, bootstraps = map(int, counts)
        layers.append(
            Layer(name, line, stage.depth, stage.levels_left, rotations, multiplications, bootstraps, seconds, noise)
        )
    return tuple(layers)


def _input_bytes(config: CkksConfig, depth: int, count: int) -> int:
    basis = config.basis(depth)
    return _HEADER_BYTES + count * (
        packed_bytes(config.n, config.ring.moduli[basis.start : basis.stop]) + _CIPHERTEXT_BYTES
    )
