"""`capture`: traces a function of whole ciphertexts with torch.fx, and lowers the graph to a `Program`."""

import inspect
import operator
from collections.abc import Callable, Mapping
from itertools import filterfalse
from typing import Any

import torch
from torch import fx
from xdsl.ir import Block, SSAValue

from ringloom.backend.running.interface import ONE_SLOT, hint_for
from ringloom.compile.frontends.slots.tracer import SlotTrace, signature_of, trace_function
from ringloom.ir import Builder, Program, value_role
from ringloom.ir.descriptors import dump_json, encode_structure
from ringloom.ir.dialects import core, semantic
from ringloom.ir.operations import Op
from ringloom.ir.specs import InputSpec
from ringloom.ir.types import ENCRYPTED, MESSAGE, PLAINTEXT, is_encrypted, refine
from ringloom.pipeline import Compilation
from ringloom.support.errors import CaptureError
from ringloom.support.ordering import postorder
from ringloom.support.torch_private import OpOverload

_MAX_POWER = 2**16


def capture(function: Callable[..., Any], *, inputs: Mapping[str, InputSpec]) -> Compilation:
    """Captures a function or a module whose parameters `inputs` declares, by name.

    Sums, differences, products, negations, rolls, divisions by public values and whole powers become `semantic`
    operations, and any other call a `torch.call`. The tensors that it reads become material bindings, uncopied.
    """
    specs = ordered_specs(function, inputs)
    runtime = {name: spec for name, spec in specs.items() if spec.role != "static"}
    trace = trace_function(function, specs)
    lowering = _Lowering(trace, runtime)
    structure = lowering.run()
    metadata = {
        "ringloom.frontend": "torch.fx",
        "ringloom.program_name": getattr(function, "__name__", type(function).__name__),
        "ringloom.input_names": list(runtime),
        "ringloom.input_specs": dump_json({name: spec.to_json() for name, spec in specs.items()}),
        "ringloom.output_structure": dump_json(structure),
    }
    program = Program.from_function(lowering.builder.block, module_attributes=metadata)
    return Compilation(program, material_bindings=lowering.materials)


def ordered_specs(function: Callable[..., Any], inputs: Mapping[str, InputSpec]) -> dict[str, InputSpec]:
    """The declarations in the order of the parameters. Only a parameter with a default may go without one."""
    if not isinstance(inputs, Mapping):
        raise CaptureError(f'inputs gives each parameter a role by name, as in {{"x": encrypted()}}, not {inputs!r}.')
    parameters = signature_of(function).parameters
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    problems = [f"{name} is not declared" for name, p in named.items() if name not in inputs and p.default is p.empty]
    problems += [f"{name} is no parameter" for name in inputs if name not in named]
    problems += [f"{name} has no role" for name, spec in inputs.items() if not isinstance(spec, InputSpec)]
    if problems:
        raise CaptureError(
            f"{'; '.join(problems)}. Declare each of ({', '.join(named)}) in `inputs` with encrypted(), message(), "
            "plaintext() or static(value)."
        )
    return {name: inputs[name] for name in named if name in inputs}


def _target_symbol(node: fx.Node) -> str:
    target = node.target
    if isinstance(target, str):
        return target
    if isinstance(target, OpOverload):
        return str(target)
    name = getattr(target, "__name__", "")
    for prefix, namespace in (("torch", torch), ("torch.nn.functional", torch.nn.functional)):
        if getattr(namespace, name, None) is target:
            return f"{prefix}.{name}"
    return f"{target.__module__}.{getattr(target, '__qualname__', name)}"


# The calls that can make a matrix of vectors.
_RAISING_RANK = (
    "broadcast_to diag diag_embed expand eye full ones outer repeat reshape stack tile unflatten unfold unsqueeze view "
    "vstack zeros"
)


def _adds_axis(index: object) -> bool:
    return any(item is None for item in (index if isinstance(index, tuple) else (index,)))


def _history(value: SSAValue, known: set[SSAValue]) -> set[SSAValue]:
    """A value and those that it is computed from, as far as the `known` ones."""
    return set(postorder([value], lambda x: set(getattr(x.owner, "operands", ())) - known))


class _Lowering:
    """Emits one graph. It tracks the length of each encrypted value's last axis, and whether there may be more."""

    def __init__(self, trace: SlotTrace, inputs: Mapping[str, InputSpec]) -> None:
        self.builder = Builder(Block(arg_types=[spec.argument_type() for spec in inputs.values()]))
        self.materials: dict[str, Any] = {}
        self._trace = trace
        self._symbol = ""
        self._values: dict[fx.Node, SSAValue] = {}
        self._forms: dict[SSAValue, tuple[int | str, bool]] = {}
        self._reshaped: set[SSAValue] = set()
        self._vectors: set[SSAValue] = set()
        self._arguments = dict(zip(inputs, self.builder.block.args, strict=True))
        for name, argument in self._arguments.items():
            argument.name_hint = hint_for(name)
            if is_encrypted(argument):
                self._forms[argument] = inputs[name].slots, inputs[name].batch_mode == "any"

    def run(self) -> object:
        """Emits every node, and returns the descriptor of the results."""
        *nodes, output = self._trace.graph.nodes
        for node in nodes:
            self.builder.location = self._trace.location(node)
            try:
                self._values[node] = self._lower(node)
            except (TypeError, ValueError) as error:
                raise CaptureError(f"{self._trace.sources[node]}: {node.name} cannot be captured: {error}.") from None
        results: list[SSAValue] = []

        def index_of(leaf: object) -> int | None:
            if not isinstance(leaf, fx.Node):
                return None
            results.append(self._values[leaf])
            return len(results) - 1

        try:
            structure = encode_structure(output.args[0], index_of, "result")
        except TypeError as error:
            raise CaptureError(f"The function returns what a program cannot: {error}.") from None
        self.builder.finish(*results)
        for argument in self._vectors.intersection(self._arguments.values()):
            if value_role(argument) == "message":
                refine(argument, vector=True)
        return structure

    def _lower(self, node: fx.Node) -> SSAValue:
        if node.op == "placeholder":
            return self._arguments[str(node.target)]
        if node.op == "get_attr":
            self.materials[str(node.target)] = self._trace.tensors[str(node.target)]
            return self.builder.material(str(node.target), MESSAGE, kind="tensor")
        value_of: Callable[[fx.Node], Any] = self._values.__getitem__
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        operands = [self._values[used] for used in node.all_input_nodes]
        roles, symbol = {value_role(operand) for operand in operands}, _target_symbol(node)
        self._symbol, value = symbol, None
        if "encrypted" in roles and node.op != "call_module" and (rule := _RULES.get(node.target)):
            try:
                inspect.signature(rule).bind(self, *args, **kwargs)
            except TypeError:
                rule = None
            value = rule(self, *args, **kwargs) if rule else None
        if value is None:
            kind = ENCRYPTED if "encrypted" in roles else PLAINTEXT if "plaintext" in roles else MESSAGE
            if node.target is getattr and args[1] == "shape":
                value = self.builder.call("size", args[:1], kind="method")
            else:
                value = self.builder.call(symbol, args, kwargs, type=kind, kind=node.op.removeprefix("call_"))
                self._inherit(value, operands)
                adds_axis = node.target is operator.getitem and _adds_axis(args[1])
                if adds_axis or symbol.rpartition(".")[2] in _RAISING_RANK.split():
                    self._reshaped.add(value)
        if value.name_hint is None and SSAValue.is_valid_name(node.name):
            value.name_hint = node.name
        return value

    def _inherit(self, value: SSAValue, operands: list[SSAValue]) -> set[int | str]:
        forms = [self._forms[operand] for operand in operands if operand in self._forms]
        if forms and is_encrypted(value):
            self._forms[value] = (
                forms[0][0],
                any(batched for _, batched in forms) or any(map(self._is_matrix, operands)),
            )
        return {slots for slots, _ in forms}

    def _is_matrix(self, value: SSAValue) -> bool:
        """Whether a captured tensor brings leading axes."""
        return isinstance(value.owner, core.MaterialRef) and self.materials[value.owner.get("symbol")].dim() > 1

    def _hold_to_vectors(self, value: SSAValue) -> bool:
        """Whether nothing public can give `value` leading axes, once the messages that it uses are held to one."""
        seen = _history(value, self._vectors)
        if any(self._is_matrix(x) or x in self._reshaped for x in seen):
            return False
        self._vectors |= seen
        return True

    def _hold_to_one_value(self, public: SSAValue) -> None:
        """PyTorch would spread one encrypted value over a longer operand, and a ciphertext has it in one slot only."""
        for x in _history(public, set()):
            if isinstance(x.owner, core.MaterialRef):
                if self.materials[x.owner.get("symbol")].shape[-1:] not in ((), (1,)):
                    raise ValueError(f"a tensor has several values in its last axis. {ONE_SLOT}")
            elif isinstance(x.owner, Block) and value_role(x) == "message":
                refine(x, single=True)

    def _emit(self, cls: type[Op], *arguments: object, **attributes: object) -> SSAValue | None:
        if not all(isinstance(argument, SSAValue | int | float | complex) for argument in arguments):
            return None
        operands = [item if isinstance(item, SSAValue) else self.builder.constant(item) for item in arguments]
        value = self.builder.create(
            cls, operands, [ENCRYPTED], {"ringloom.frontend.target": self._symbol, **attributes}
        ).result
        if len(lengths := self._inherit(value, operands)) > 1:
            raise ValueError(
                f"its encrypted operands declare different slots, {' and '.join(sorted(map(str, lengths)))}"
            )
        if lengths == {1}:
            for operand in filterfalse(is_encrypted, operands):
                self._hold_to_one_value(operand)
        return value

    def add(self, input: object, other: object) -> SSAValue | None:
        return self._emit(semantic.Add, input, other)

    def subtract(self, input: object, other: object) -> SSAValue | None:
        return self._emit(semantic.Subtract, input, other)

    def multiply(self, input: object, other: object) -> SSAValue | None:
        return self._emit(semantic.Multiply, input, other)

    def negate(self, input: object) -> SSAValue | None:
        return self._emit(semantic.Negate, input)

    def square(self, input: object) -> SSAValue | None:
        return self.multiply(input, input)

    def divide(self, input: object, other: object) -> SSAValue | None:
        if isinstance(other, SSAValue) and value_role(other) == "message":
            return self.multiply(input, self.builder.call("_operator.truediv", (1.0, other)))
        if other == 0:
            raise ValueError("it divides by zero")
        return self.multiply(input, 1 / other) if isinstance(other, int | float | complex) else None

    def power(self, input: SSAValue, exponent: object) -> SSAValue | None:
        """By squaring, at the least depth."""
        if not (isinstance(exponent, int | float) and 1 <= exponent <= _MAX_POWER and exponent == int(exponent)):
            return None
        result: SSAValue | None = None
        square: SSAValue | None = input
        for position, bit in enumerate(reversed(f"{int(exponent):b}")):
            square = self.square(square) if position else square
            if bit == "1":
                result = square if result is None else self.multiply(result, square)
        return result

    def roll(self, input: SSAValue, shifts: object, dims: object = None) -> SSAValue | None:
        shift, axis = (
            item[0] if isinstance(item, tuple | list) and len(item) == 1 else item for item in (shifts, dims)
        )
        if type(shift) is not int or input not in self._forms:
            return None
        slots, batched = self._forms[input]
        if axis != -1 and (batched or axis not in (None, 0) or not self._hold_to_vectors(input)):
            return None
        return self._emit(semantic.Roll, input, shift=shift, dimension=-1, slots=None if slots == "full" else slots)


def _spellings(*names: str) -> list[object]:
    found = [getattr(namespace, name, None) for name in names for namespace in (operator, torch)]
    return [*names, *filter(None, found)]


_RULES: dict[object, Callable[..., SSAValue | None]] = {
    target: rule
    for rule, names in (
        (_Lowering.add, ("add",)),
        (_Lowering.subtract, ("sub", "subtract")),
        (_Lowering.multiply, ("mul", "multiply")),
        (_Lowering.negate, ("neg", "negative")),
        (_Lowering.square, ("square",)),
        (_Lowering.divide, ("truediv", "div", "divide", "true_divide")),
        (_Lowering.power, ("pow",)),
        (_Lowering.roll, ("roll",)),
    )
    for target in _spellings(*names)
}
