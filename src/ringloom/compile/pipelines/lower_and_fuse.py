"""The default recipe from any level to fused kernels, which `compile` and most servers run.

- `resolve-tensor-facts`, cleanup. Shapes and states of bound data enter the types. `keys` supply a missing
  `workspace[CkksConfig]`.
- Semantic and logical lowering, `resolve-key-operands`. Each key switch refers to its key, as `key.relinearization`,
  `key.conjugation` or `key.rotation.SHIFT`.
- `assign-ckks-states`, `lower-message-preparation`, `select-ntt-schedule`. The NTT schedules are timed once on each
  machine. Another replaces the engine's if it saves 5%.
- `hoist-invariants`, `hoist-rotations`, `prepare-operands`. Up to 16 rotations of one value share a decomposition.
  Unbound references take `keys`, or `resources[symbol]`.
- `select-execution`, `lower-ckks-to-rns`, `cancel-inverses`, `share-divisions`, `form-fusion-regions`. A region yields
  whatever is used outside it, and never crosses an effect.
- Cleanup, `schedule-for-memory`. The order with the lowest peak of live limbs.

The type of a reference describes its material, and `prepare-operands` follows it. `{key = 1}` takes that key from
`keys`. Clear values in `resources` are encoded at the depth and scale of a `plaintext` type. Data of another role,
shape or state is refused.

Each operation's attribute `ringloom.implementation` says how it runs:

- A primitive one is lowered if its states are known and it has a neighbour to fuse with.
- A polynomial, a linear transform or a bootstrap runs whole, since each fuses its own steps. So does an operation whose
  states are open, as in a loop whose depth grows.
- Past `SelectExecutionPass(budget=4096)` all run whole, to bound the compile time. An operation counts 1 and a key 6
  more, and shallow depths are lowered first.
- One that requests `"rns"` is lowered in any case, or the pass raises `PassError`.
- One with a registered or requested implementation runs by that, whose failure reaches the caller.
"""

from collections.abc import Mapping
from typing import Any

from ringloom.backend import OperationBackend
from ringloom.ckks import EvaluationKeys
from ringloom.compile.passes import ckks, control, fusion, lowering, memory, program
from ringloom.ir import Program
from ringloom.ir.dialects.ckks import Bootstrap
from ringloom.pipeline import Pass, Pipeline
from ringloom.support.arrays import is_cpu
from ringloom.support.errors import InputError

_MOST_FUSED_OPERATIONS = 2000


def default_lower_and_fuse_pipeline(
    backend: OperationBackend | None = None,
    *,
    resources: Mapping[str, Any] | None = None,
    keys: EvaluationKeys | None = None,
) -> Pipeline:
    """Lowers and fuses for a backend, and binds what `keys` and `resources` (data by symbol) can supply.

    It inserts no rescale and no relinearization. To have those, put their passes before "assign-ckks-states".
    """
    backend = OperationBackend() if backend is None else backend
    if not isinstance(backend, OperationBackend) or not isinstance(keys, EvaluationKeys | None):
        raise InputError("The pipeline takes an OperationBackend, and keys from secret.evaluation_keys().")
    if not isinstance(resources, Mapping | None):
        raise InputError(f"resources must map symbols to their data, not be a {type(resources).__name__}.")
    prepare = lowering.PrepareOperandsPass(resources, keys)
    return Pipeline((*passes_to_ckks(keys), *passes_to_kernels(backend, prepare)))


def server_pipeline(backend: OperationBackend, circuit: Program) -> Pipeline:
    """For a planned circuit. On a CPU, a large one that bootstraps is not fused, which would take many seconds.

    Its time goes to operations that run whole in any case.
    """
    ops = list(circuit.walk())
    is_large = len(ops) > _MOST_FUSED_OPERATIONS and any(isinstance(op, Bootstrap) for op in ops)
    if not (is_large and is_cpu(backend.kernels.torch_device)):
        return default_lower_and_fuse_pipeline(backend)
    return Pipeline(
        (
            lowering.SelectNttSchedulePass(backend),
            control.HoistInvariantsPass(),
            lowering.HoistRotationsPass(backend),
            memory.ScheduleForMemoryPass(),
        )
    )


def passes_to_ckks(keys: EvaluationKeys | None = None) -> tuple[Pass, ...]:
    """The start of the recipe, whose result can be linked and runs each operation whole."""
    return (
        # 1. Facts and cleanup.
        lowering.ResolveTensorFactsPass(keys),
        program.EliminateDeadValuesPass(),
        program.ReuseIntermediatesPass(),
        # 2. From meaning to CKKS.
        ckks.LowerSemanticToLogicalPass(),
        ckks.InsertPlaintextPreparationPass(),
        ckks.InsertMultiplyNttTransitionsPass(),
        ckks.LowerLogicalToCkksPass(obligations=False),
        lowering.ResolveKeyOperandsPass(),
        # 3. Depths, scales and encodings.
        ckks.AssignCkksStatesPass(),
        ckks.LowerMessagePreparationPass(),
    )


def passes_to_kernels(backend: OperationBackend, prepare: Pass) -> tuple[Pass, ...]:
    """The rest of the recipe, for `ckks` operations whose states are in their types."""
    return (
        lowering.SelectNttSchedulePass(backend),
        # 4. Hoisting, and the operands that are still missing.
        control.HoistInvariantsPass(),
        lowering.HoistRotationsPass(backend),
        prepare,
        # 5. Lowering and fusion.
        lowering.SelectExecutionPass(backend),
        lowering.LowerCkksToRnsPass(),
        prepare,
        lowering.CancelInversesPass(),
        program.EliminateDeadValuesPass(),
        program.ReuseIntermediatesPass(),
        lowering.ShareDivisionsPass(),
        fusion.FormFusionRegionsPass(),
        # 6. Cleanup, and the order that needs the least memory.
        program.EliminateDeadValuesPass(),
        memory.ScheduleForMemoryPass(),
    )
