"""What running one entry function needs: operations, materials, resources, an engine and keys."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation

from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.ckks.evaluators.cost import CostCounter
from ringloom.ckks.keys.evaluation import KeyName, KeyRequest
from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ir.analysis.control import CallGraph
from ringloom.ir.analysis.state import CkksStates
from ringloom.ir.attributes import get_attribute
from ringloom.ir.catalog import spec_of
from ringloom.ir.dialects import ckks, core, torch
from ringloom.ir.operations import Op, operation_name
from ringloom.ir.program import Program
from ringloom.ir.types import OPEN, State
from ringloom.support.errors import RingloomError

_NEEDS_ENGINE = ("ringloom.ckks.", "ringloom.rns.", "ringloom.ntt.", "ringloom.fusion.")


@dataclass(frozen=True)
class ProgramRequirements:
    """The needs of an entry and all that it calls. `keys` names each key with the shallowest depth of its use."""

    operations: frozenset[str]
    materials: frozenset[str]
    resources: frozenset[str]
    torch_targets: frozenset[str]
    needs_engine: bool
    keys: KeyRequest

    @property
    def rotations(self) -> tuple[int, ...]:
        """The shifts to pass to `SecretKey.evaluation_keys`."""
        return self.keys.rotations


def entry_operations(program: Program, entry: func.FuncOp) -> list[Operation]:
    """The operations of a function and of those that it calls."""
    functions = dict.fromkeys((entry, *CallGraph(program).reached_from(entry)))
    return [op for function in functions for op in function.body.walk()]


def material_symbols(operations: Iterable[Operation]) -> set[str]:
    """The symbols that references name, and those that operations hold in their attribute `material`."""
    symbols = (
        op.get("symbol" if isinstance(op, core.MaterialRef) else "material")
        for op in operations
        if isinstance(op, core.MaterialRef) or (isinstance(op, Op) and "material" in op.spec.attributes)
    )
    return {symbol for symbol in symbols if isinstance(symbol, str)}


def analyze_requirements(
    program: Program,
    *,
    entry: str = "main",
    config: CkksConfig | None = None,
    materials: Mapping[str, Any] | None = None,
    held: KeyRequest | None = None,
) -> ProgramRequirements:
    """Reads a program's needs. With a `config`, shifts are reduced to its slots; a matrix's come from `materials`.

    A bootstrap that does not name its variant takes the one for the keys that are `held`.
    """
    operations = entry_operations(program, program.function(entry))
    sound = [op for op in operations if (spec := spec_of(op)) is not None and not spec.problems(op)]
    states = CkksStates(config).solve(program)
    depths: dict[KeyName, int] = {}
    for op in sound:
        state = states.get(op.operands[0], OPEN) if op.operands else OPEN
        for key in _keys_of(op, state, materials or {}):
            name = key % config.slots if config is not None and isinstance(key, int) else key
            if name != 0:
                depth: int = state.get("depth", 0)
                depths[name] = min(depth, depths.get(name, depth))
    names = frozenset(map(operation_name, operations))

    def strings(cls: type[Op], attribute: str) -> set[str]:
        return {get_attribute(op, attribute) for op in sound if isinstance(op, cls)}

    return ProgramRequirements(
        operations=names,
        materials=frozenset(material_symbols(sound)),
        resources=frozenset(strings(core.ResourceRef, "symbol")),
        torch_targets=frozenset(strings(torch.Call, torch.TARGET)),
        needs_engine=any(name.startswith(_NEEDS_ENGINE) for name in names),
        keys=KeyRequest.of(depths) | _bootstrap_keys(sound, config, held),
    )


def _bootstrap_keys(operations: list[Operation], config: CkksConfig | None, held: KeyRequest | None) -> KeyRequest:
    """The keys that the bootstraps use. Without a configuration for them, only the one that all do."""
    ops = [op for op in operations if isinstance(op, ckks.Bootstrap)]
    if not ops or config is None or config.bootstrap_levels is None:
        return KeyRequest.of({"to_sparse": 0} if ops else {})
    counter, requests = CostCounter(config), set()
    for op in ops:
        # A bootstrap that cannot be done is for the state analysis to report.
        with suppress(RingloomError):
            if (asked := ckks.bootstrap_request(op, config, None if held is None else held.has)) not in requests:
                counter.refresh(asked, 1)
                requests.add(asked)
    return counter.keys


def _keys_of(op: Operation, state: State, materials: Mapping[str, Any]) -> Iterator[KeyName]:
    """The keys that an operation takes from the engine; one that has keys as operands takes none."""
    if isinstance(op, ckks.BlockTransform) and isinstance(source := op.operands[-1].owner, core.MaterialRef):
        matrix = materials.get(get_attribute(source, "symbol"))
        yield from matrix.shifts if isinstance(matrix, BlockMatrix) else ()
    elif len(op.operands) != 1:
        return
    elif isinstance(op, ckks.Rotate):
        yield op.get("shift")
    elif isinstance(op, ckks.RotateMany):
        yield from op.get("shifts")
    elif isinstance(op, ckks.Conjugate):
        yield "conjugation"
    elif (isinstance(op, ckks.Relinearize) and state.get("components") != 2) or (
        isinstance(op, ckks.Polynomial) and any(op.get("coefficients")[2:])
    ):
        yield "relinearization"
