"""The passes that take captured arithmetic to `ckks` operations that the interpreter runs.

- `eliminate-dead-values`: removes unused operations with no effect, dead loop values, and unused private functions.
- `lower-semantic-to-logical`: gives arithmetic on slots. Public arithmetic becomes Torch calls.
- `insert-plaintext-preparation`: makes the encoding of each public operand an operation.
- `insert-multiply-ntt-transitions`: converts factors that are in the coefficient domain.
- `lower-logical-to-ckks`: gives engine operations. Each product lists what it owes in
  `ringloom.scheduling_obligations`.
- `insert-relinearization`, `insert-rescale`: pay those debts, and serve any other product that nothing later settles.
- `late-rescale`, `late-relinearization`: move them behind sums: a sum of n products pays for one of each.

`assign-ckks-states` writes depth, scale, components and domain into the types, from `workspace[rl.CkksConfig]`.
`lower-message-preparation` then frees encodings from their ciphertexts. `validate-executable-graph` and
`validate-cipher-states` raise within a pipeline; the second takes your own `validator(program, workspace)`.
"""

from ringloom.compile.passes import ckks, program
from ringloom.pipeline import RewritePass


def interpreted_passes() -> tuple[RewritePass, ...]:
    return (
        program.EliminateDeadValuesPass(),
        ckks.LowerSemanticToLogicalPass(),
        ckks.InsertPlaintextPreparationPass(),
        ckks.InsertMultiplyNttTransitionsPass(),
        ckks.LowerLogicalToCkksPass(),
        ckks.InsertRelinearizationPass(),
        ckks.InsertRescalePass(),
        ckks.LateRescalePass(),
        ckks.LateRelinearizationPass(),
    )
