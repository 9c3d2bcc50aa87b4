"""The depth, scale, components and domain of each value, as far as they follow from what the program states."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from ringloom.ckks.parameters.config import CkksConfig
from ringloom.ir.analysis.dataflow import ForwardAnalysis
from ringloom.ir.catalog import spec_of
from ringloom.ir.ckks_state import COEFFICIENT, FACTS, NTT
from ringloom.ir.specs import input_spec_of
from ringloom.ir.types import OPEN, State, state_of, value_role
from ringloom.support.errors import FormatError, RingloomError

_VALID = {
    "depth": lambda depth: type(depth) is int,
    "scale": lambda scale: type(scale) in (int, float) and 1 <= scale < 2.0**1000,
    "components": lambda components: type(components) is int and 1 <= components <= 3,
    "domain": lambda domain: domain in (NTT, COEFFICIENT),
}


def config_in(workspace: Mapping[Any, Any]) -> CkksConfig | None:
    """The workspace's configuration: under the key `CkksConfig`, or else that of its engine or its keys."""
    holders = (workspace.get("engine"), workspace.get("evaluation_keys"))
    found = (workspace.get(CkksConfig), *(getattr(holder, "config", None) for holder in holders))
    return next((config for config in found if isinstance(config, CkksConfig)), None)


def declared_state(value: SSAValue, config: CkksConfig | None = None) -> State:
    """The CKKS facts that a value's type states, itself or through the declaration of an input."""
    role, state = value_role(value), state_of(value)
    if role not in ("encrypted", "plaintext"):
        return OPEN
    if role == "encrypted" and not state:
        return OPEN
    facts = {name: state[name] for name in FACTS if name in state and _VALID[name](state[name])}
    if role == "plaintext":
        return State({**facts, "components": 1})
    try:
        spec = None if isinstance(value.owner, Operation) else input_spec_of(value)
    except FormatError:
        spec = None
    if spec is None:
        return State(facts)
    usual = config.scale_at(spec.level) if config is not None and spec.level <= config.max_depth else None
    scale = usual if spec.scale is None else float(spec.scale)
    return State({"depth": spec.level, "scale": scale, "components": 2, "domain": NTT, **facts})


class CkksStates(ForwardAnalysis[State]):
    """Where paths meet, only the facts common to them remain. `problems` holds the operations that must fail."""

    def __init__(self, config: CkksConfig | None = None) -> None:
        self.config = config
        self.problems: dict[Operation, str] = {}
        self._derived: dict[tuple[object, ...], Sequence[State]] = {}

    def initial(self, value: SSAValue) -> State:
        return declared_state(value, self.config)

    def join(self, a: State, b: State) -> State:
        return a.common(b)

    def transfer(self, op: Operation, facts: Sequence[State]) -> Sequence[State]:
        if not op.name.startswith("ringloom.ckks."):
            return self._derive(op, facts)
        # These equations read nothing else, and a long program applies each to few distinct states.
        key = (op.name, *op.attributes.items(), *facts, *op.operand_types, *op.result_types)
        if (known := self._derived.get(key)) is None:
            known = self._derive(op, facts)
            if op not in self.problems:
                self._derived[key] = known
        return known

    def _derive(self, op: Operation, facts: Sequence[State]) -> Sequence[State]:
        declared = [declared_state(result) for result in op.results]
        spec = spec_of(op)
        if spec is None or spec.state is None or spec.problems(op):
            return declared
        try:
            derived = spec.state(op, facts, self.config)
        except (RingloomError, ValueError, OverflowError) as error:
            self.problems[op] = str(error)
            return [OPEN] * len(op.results)
        return [
            State({**stated, **{name: fact for name in FACTS if (fact := found.get(name)) is not None}})
            for stated, found in zip(declared, derived, strict=True)
        ]
