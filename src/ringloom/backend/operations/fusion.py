"""Runs a fusion region as one plan of kernels. An `rns` or `ntt` operation outside any region is a region of one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import BlockArgument, Operation, SSAValue

from ringloom.backend.operations.keys import joint_keys
from ringloom.backend.operations.replay import Replay
from ringloom.backend.running.context import ExecutionContext, evaluator_with
from ringloom.backend.running.registry import Implementation, Step, as_result
from ringloom.ckks import Ciphertext, CkksEngine, Plaintext
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ckks.keys.evaluation import switching_for
from ringloom.ckks.values import Content, Value
from ringloom.ir import state_of, value_role
from ringloom.ir.ckks_state import known_state
from ringloom.ir.dialects import fusion, ntt, rns
from ringloom.ir.dialects.rns import PolynomialType, basis_of
from ringloom.ir.locations import describe
from ringloom.kernels import Plan
from ringloom.rns import Automorphism, Residues
from ringloom.support.errors import FormatError, InputError, KeyMismatchError, StateError


@dataclass(frozen=True, eq=False, repr=False)
class KeyedResidues(Residues):
    """A value of polynomial type, with the secret that it was computed under, if any."""

    key_id: bytes | None
    content: Content


class FusedStep:
    """Checks the operands against the states that the operations were lowered for, and makes one native call."""

    def __init__(
        self,
        inputs: Sequence[SSAValue],
        ops: Sequence[Operation],
        outputs: Sequence[SSAValue],
        context: ExecutionContext,
    ) -> None:
        engine = context.engine
        evaluator = engine.evaluator if isinstance(engine, CkksEngine) else engine
        if not isinstance(evaluator, KernelEvaluator):
            raise InputError(f"{describe(ops[0])} computes on residues, so it needs a CkksEngine.")
        self._evaluator, self._runner = evaluator, evaluator.runner
        self._conceal = (lambda x: x) if context.conceals_results else evaluator.conceal
        limbs = len(evaluator.config.ring.moduli)
        if any(basis_of(x).stop > limbs for op in ops for x in op.results if isinstance(x.type, PolynomialType)):
            raise StateError(f"{describe(ops[0])} was lowered for other parameters than {evaluator.config}.")
        self._replay = replay = Replay.of(inputs, ops, outputs)
        self._fixed = [*map(Automorphism, replay.galois), *(self._runner.constant(*each) for each in replay.constants)]
        members = set(ops)
        self._readers = [self._reader(value, members) for value in inputs]
        self._states = [self._packed_state(value) for value in outputs]
        self._secret = [i for i, x in enumerate(inputs) if value_role(x) != "plaintext"]
        self._slots_stay = not (replay.galois or replay.constants)

        sources = {value: 1 << index for index, value in enumerate(inputs)}
        for op in ops:
            mask = 0
            for operand in op.operands:
                mask |= sources[operand]
            sources.update((result, mask) for result in op.results)
        self._sources = [[i for i in range(len(inputs)) if (sources[value] >> i) & 1] for value in outputs]
        self._contents = [[i for i in found if "key" not in state_of(inputs[i])] for found in self._sources]

    def _packed_state(self, value: SSAValue) -> Any:
        if isinstance(value.type, PolynomialType):
            return None
        state = known_state(state_of(value))
        pack = value.owner
        config = self._evaluator.config
        if state is None or not isinstance(pack, rns.Pack) or state.depth not in config.depths:
            raise FormatError(
                "A fused result is a polynomial, or an rns.pack whose type has depth, scale and components."
            )
        if [basis_of(x) for x in pack.operands] != [config.basis(state.depth)] * state.components:
            raise StateError(f"{describe(pack)} does not have the limbs of depth {state.depth} in {config}.")
        return state

    def _reader(self, value: SSAValue, members: set[Operation]) -> Callable[[Any], Any]:
        """The function from an operand to what the runner takes for it."""
        if isinstance(value.type, PolynomialType):
            return lambda x: x
        unpacks = [use.operation for use in value.uses if use.operation in members]
        if not unpacks:
            return lambda x: None
        widest = max(unpacks, key=lambda op: basis_of(op.results[0]).stop)
        count, basis = len(widest.results), basis_of(widest.results[0])
        evaluator, config, device = self._evaluator, self._evaluator.config, self._runner.device
        if value_role(value) is None:
            name = state_of(value).get("key")
            depth = next((depth for depth in config.depths if config.basis(depth).stop == basis.stop), None)
            if name is None or depth is None or count != 2 * len(switching_for(config, name, depth).digits):
                raise FormatError(
                    f"{describe(widest)} needs a material whose type names a `key`, and all its parts at one depth."
                )
            return lambda keys: evaluator_with(evaluator, joint_keys([keys])).key(name, depth)
        kind = Ciphertext if value_role(value) == "encrypted" else Plaintext
        state = known_state(state_of(value))

        def read(x: Any) -> Residues:
            if type(x) is not kind or x.config is not config or x.state != state:
                x = _conform(x, kind, state, count, evaluator)
            residues: Residues = x.residues
            if residues.basis != basis:
                raise StateError(f"{x!r} does not have the limbs that the program was lowered for.")
            return residues if residues.device == device else Residues(residues.data.to(device), basis)

        return read

    def plan(self, *operands: Any) -> Plan:
        """The kernels that a call on these operands launches."""
        return self._runner.plan(self._replay, *self._arguments(operands), *self._fixed)

    def remembering(self) -> Step:
        """This step of one plaintext, whose result is kept for as long as that lives: callers pass one many times."""
        cache, device, replay = self._evaluator.cache, self._runner.device, self._replay
        key = (replay, replay.galois, replay.constants, device)

        def step(plaintext: Any) -> Any:
            self._arguments([plaintext])
            if (result := cache.find(plaintext, key)) is None:
                result = self(plaintext)
                parts = result if isinstance(result, tuple) else [result]
                cache.get(plaintext, key, sum(part.data.nbytes for part in parts), lambda: result, device)
            return result

        return step

    def _arguments(self, operands: Sequence[Any]) -> list[Any]:
        return [read(x) for read, x in zip(self._readers, operands, strict=True)]

    def __call__(self, *operands: Any) -> Any:
        arguments, evaluator = self._arguments(operands), self._evaluator
        secrets = {operands[index].key_id for index in self._secret} - {None}
        if secrets and evaluator.keys is not None:
            secrets.add(evaluator.keys.key_id)
        if len(secrets) > 1:
            raise KeyMismatchError("The ciphertexts and the evaluation keys do not all belong to one secret key.")
        key_id = secrets.pop() if secrets else None
        try:
            outputs = self._runner.run(self._replay, *arguments, *self._fixed)
        except ValueError as error:
            raise InputError(f"The operands do not fit together: {error}") from None
        results: list[Any] = []
        for residues, state, sources in zip(outputs, self._states, self._contents, strict=True):
            if residues.batch_shape:
                residues = _own_batch(residues, [arguments[index] for index in sources])
            content = self._content([operands[index].content for index in sources])
            if state is None:
                results.append(KeyedResidues(residues.data, residues.basis, key_id, content))
            elif key_id is None:
                raise InputError("A ciphertext cannot be made from plaintexts alone.")
            else:
                results.append(self._conceal(Ciphertext(evaluator.config, state, residues, key_id, content=content)))
        return as_result(results)

    def _content(self, contents: list[Content]) -> Content:
        reals, lengths = zip(*contents, strict=True) if contents else ((), (None,))
        return Content(all(reals), max(lengths) if self._slots_stay and None not in lengths else None)


def _conform(x: object, kind: type[Value], state: Any, count: int, evaluator: KernelEvaluator) -> Value:
    """An operand in the domain that is expected of it, once it has proved to be otherwise the same."""
    if not isinstance(x, kind):
        raise InputError(f"Expected a {kind.__name__}, not {type(x).__name__}.")
    if x.config != evaluator.config:
        raise KeyMismatchError(f"{x!r} was made for {x.config}, not for {evaluator.config}.")
    same = state is None or (x.depth == state.depth and math.isclose(x.scale, state.scale, rel_tol=1e-14))
    if not same or x.components != count:
        raise StateError(f"The program was lowered for {state or f'{count} components'}, but has met {x!r}.")
    return evaluator.to_ntt(x) if state is None or state.ntt else evaluator.from_ntt(x)


def _own_batch(result: Residues, sources: Sequence[Residues]) -> Residues:
    """One call gives every result the batch of all operands. A result keeps only the axes of those it depends on."""
    batch = np.broadcast_shapes(*(x.batch_shape for x in sources))
    whole = result.data.shape[:-3]
    if batch == whole:
        return result
    inner = result.data[(0,) * (len(whole) - len(batch))]
    return Residues(inner[tuple(map(slice, batch))], result.basis)


def _region(op: Operation, context: ExecutionContext) -> Step:
    block = op.regions[0].block
    *body, end = block.ops
    step = FusedStep(block.args, body, end.operands[:], context)
    on_argument = [value_role(x) for x in op.operands] == ["plaintext"] and isinstance(op.operands[0], BlockArgument)
    return step.remembering() if on_argument else step


def _alone(op: Operation, context: ExecutionContext) -> Step:
    return FusedStep(op.operands[:], [op], op.results, context)


IMPLEMENTATIONS = (
    Implementation(fusion.Region.name, _region),
    *(Implementation(spec.name, _alone) for spec in (*rns.OPERATION_SPECS, *ntt.OPERATION_SPECS)),
)
