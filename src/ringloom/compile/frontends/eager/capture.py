"""`capture_eager`: runs a function of engine calls once, on symbolic values, and keeps what it did as a `Program`."""

import inspect
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from typing import Any

import numpy as np
import torch
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.ir import Attribute, Block, SSAValue

from ringloom.backend.running.call_structure import INPUT_STRUCTURE, OPAQUE_ARGUMENTS, describe_arguments, map_arguments
from ringloom.backend.running.interface import as_tensor, hint_for
from ringloom.ckks import Ciphertext, CkksConfig, CkksEngine, EvaluationKeys, State
from ringloom.ckks.capturing import current_capture
from ringloom.ckks.keys.evaluation import KeyName
from ringloom.ckks.values import Value
from ringloom.compile.frontends.bindings import Bindings, Guard, same_version
from ringloom.compile.frontends.draws import DRAWS, generator_behind, numpy_state
from ringloom.compile.frontends.eager.engine import (
    EngineAdapter,
    QuietEngine,
    Refused,
    Symbolic,
    SymbolicCiphertext,
    SymbolicPlaintext,
)
from ringloom.compile.frontends.eager.tensors import TensorRecorder, message_type
from ringloom.compile.frontends.slots.tracer import signature_of, user_source
from ringloom.ir import Builder, EncryptedType, PlaintextType, Program
from ringloom.ir.ckks_state import state_facts
from ringloom.ir.descriptors import dump_json, encode_structure
from ringloom.ir.key_operands import emit_key, key_symbol, single_key
from ringloom.ir.locations import make_location
from ringloom.ir.operations import Op
from ringloom.pipeline import Compilation, CompileWorkspace
from ringloom.support.errors import CaptureError, InputError, KeyMismatchError, RingloomError
from ringloom.support.torch_private import pytree, without_function_modes

# A loop's state often takes a round or two to reach its final form, so that many may run before the loop is kept.
_PEELED_ROUNDS = 2
_METHODS = [name for name, member in vars(CkksEngine).items() if name[0] != "_" and inspect.isfunction(member)]


def capture_eager(function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Compilation:
    """Captures the engine calls that `function` makes on arguments like these. It computes on no ciphertext.

    Each ciphertext, plaintext and tensor among the arguments, at any nesting, becomes an argument of the program, with
    its own state. All else is fixed. Keys, and the tensors that the function refers to, become material bindings.
    """
    # The executable also takes them by position, so they stand in the order of the parameters.
    ordered = {name: keywords[name] for name in signature_of(function).parameters if name in keywords}
    return EagerCapture(function).run(arguments, ordered | keywords)


def is_runtime(leaf: object) -> bool:
    """Whether a leaf of the arguments is an argument of the program."""
    return isinstance(leaf, Value | torch.Tensor | np.ndarray)


def named_arguments(
    function: Callable[..., Any], arguments: Sequence[object], keywords: Mapping[str, object]
) -> dict[str, Any]:
    """The arguments of a call by name: first those given by position, then the keywords as given."""
    signature = signature_of(function)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(f"{getattr(function, '__name__', 'The function')}{signature}: {error}.") from None
    names = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"arg{position}" for position in range(len(names), len(arguments))]
    return {**dict(zip(names, arguments, strict=False)), **keywords}


def _value_type(state: State) -> Attribute:
    return (PlaintextType if state.components == 1 else EncryptedType).of(state_facts(state))


def _symbolic(value: SSAValue, config: CkksConfig, state: State, batch: tuple[int, ...]) -> Symbolic:
    return (SymbolicPlaintext if state.components == 1 else SymbolicCiphertext)(value, config, state, batch)


class EagerCapture:
    """One capture. Afterwards, `guards` hold for as long as the function would give the same program."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.workspace = CompileWorkspace()
        self.tensors = TensorRecorder(self)
        self.guards: list[Guard] = []
        self._function, self._bindings = function, Bindings(function, self._substitute)
        self._block = self._entry = Block()
        self._materials: dict[str, Any] = {}
        self._known: dict[object, SSAValue] = {}
        self._keys: list[EvaluationKeys] = []
        self._adopted = ExitStack()

    def run(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> Compilation:
        named, names = named_arguments(self._function, arguments, keywords), list[str]()

        def stand_in(leaf: Any, path: str) -> object:
            if not is_runtime(leaf):
                return leaf if isinstance(leaf, Iterator) else self.adapt(leaf)
            leaf = as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
            kind = _value_type(leaf.state) if isinstance(leaf, Value) else message_type(leaf)
            value = self._entry.insert_arg(kind, len(names))
            value.name_hint = hint_for(path)
            names.append(path)
            if isinstance(leaf, Value):
                return _symbolic(value, self._use(leaf.config), leaf.state, leaf.batch_shape)
            return self.tensors.argument(leaf, value)

        given = [*map_arguments(stand_in, named).values()]
        shape = pytree.tree_structure(given)
        result = self._call(given[: len(arguments)], dict(zip(keywords, given[len(arguments) :], strict=True)))
        if pytree.tree_structure(given) != shape:
            raise CaptureError(f"{self._place()}: the function changes a list or a dict that it is given. Return it.")
        structure = self._finish(result)
        # The function may have been the first to import a module.
        self._bindings.watch_uncopied()
        self.guards = [*self._bindings.guards, *map(self._tensor_guard, self._bindings.tensors)]
        record, self.workspace[OPAQUE_ARGUMENTS] = describe_arguments(named, is_runtime)
        metadata = {
            "ringloom.frontend": "eager",
            "ringloom.program_name": getattr(self._function, "__name__", type(self._function).__name__),
            "ringloom.source": self._place(),
            "ringloom.input_names": names,
            INPUT_STRUCTURE: dump_json(record),
            "ringloom.output_structure": dump_json(structure),
        }
        program = Program.from_function(self._entry, module_attributes=metadata)
        return Compilation(program, self.workspace, material_bindings=self._materials)

    def _tensor_guard(self, tensor: torch.Tensor) -> Guard:
        if self.tensors.was_read or tensor.is_inference():
            return same_version(tensor)
        shape = tensor.shape
        return lambda: tensor.shape == shape

    def _place(self) -> str:
        code = getattr(self._function, "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self._function)

    def _call(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
        function, drawn = self.adapt(self._function), numpy_state(self._bindings)
        token = current_capture.set(self)
        try:
            with self.tensors:
                result = function(*arguments, **keywords)
        except Exception as error:
            source = user_source(reversed(list(traceback.walk_tb(error.__traceback__))))
            if not isinstance(error, RingloomError):
                raise CaptureError(f"{source}: the capture failed with {type(error).__name__}: {error}") from error
            error.args = (f"{source}: {error}", *error.args[1:])
            raise
        finally:
            current_capture.reset(token)
            self._adopted.close()
        for what in self._bindings.changes():
            raise CaptureError(
                f"{self._place()}: the function changes {what}, which a program cannot. Return the value."
            )
        if numpy_state(self._bindings) != drawn:
            raise CaptureError(f"{self._place()}: {DRAWS}")
        return result

    def _finish(self, result: object) -> object:
        results: list[SSAValue] = []

        def index_of(leaf: Any) -> int | None:
            if not is_runtime(leaf):
                return None
            own = isinstance(leaf, Value)
            results.append(self.symbolic(leaf, leaf.config).value if own else self.tensors.value_of(as_tensor(leaf)))
            return len(results) - 1

        try:
            structure = encode_structure(result, index_of, "result")
        except TypeError as error:
            raise CaptureError(f"{self._place()}: the function returns what a program cannot: {error}.") from None
        Builder(self._entry).finish(*results)
        return structure

    def adapt(self, item: object) -> Any:
        """The private copy of an object."""
        with without_function_modes():
            own = self._bindings.adapt(item)
            self._bindings.watch_uncopied()
        self.tensors.watch(self._bindings.tensors)
        return own

    def adopt(self, engine: CkksEngine) -> None:
        """Records the calls of an engine that the function makes itself, as from keys among its arguments."""
        if sys._getframe(2).f_globals.get("__name__", "").startswith("ringloom."):
            return  # A server or an executable keeps the methods of its engine beyond the capture.
        stand_in = self._substitute(copy(engine))
        for name in _METHODS:
            setattr(engine, name, getattr(stand_in, name))
            self._adopted.callback(delattr, engine, name)

    def _substitute(self, item: object) -> object:
        if isinstance(item, CkksEngine):
            return QuietEngine(EngineAdapter(item, self), lambda: self._use_engine(item))
        if generator_behind(item) is not None:
            return Refused(DRAWS)
        if isinstance(item, Iterator) and not hasattr(item, "write"):
            return Refused("The function advances an iterator from outside, which a program cannot. Use a list.")
        source = getattr(type(item), "captured_source", None)
        return None if source is None else self._bindings.adapt(source(item))

    def _use(self, config: CkksConfig) -> CkksConfig:
        if self.workspace.setdefault(CkksConfig, config) != config:
            raise KeyMismatchError(f"One program has one configuration, not {self.workspace[CkksConfig]} and {config}.")
        return config

    def _use_engine(self, engine: CkksEngine) -> None:
        for name in vars(CkksEngine) if type(engine) is not CkksEngine else ():
            if not name.startswith("_") and getattr(type(engine), name) is not getattr(CkksEngine, name):
                raise CaptureError(f"{type(engine).__name__} overrides {name}, which a program cannot. Use a function.")
        self._use(engine.config)
        self.workspace.setdefault("engine", engine)
        if engine.keys is not None and engine.keys not in self._keys:
            self._keys.append(engine.keys)
            if engine.keys.key_id != self._keys[0].key_id:
                raise KeyMismatchError("The engines of one program must have keys of one secret.")
            sets: list[Any] = [keys.switching for keys in self._keys]
            joint = ChainMap(*sets)
            self.workspace["evaluation_keys"] = (
                EvaluationKeys(engine.keys.public, joint) if self._keys[1:] else engine.keys
            )

    def here(self) -> Builder:
        """Builds at the end of the program, with the user's current line."""
        source = user_source(traceback.walk_stack(inspect.currentframe()))
        return Builder(self._block, location=make_location(source.file, source.line))

    def _outermost(self) -> Builder:
        """Builds where every later operation can see, also from within a loop that is not in the program yet."""
        return Builder(self._entry, location=self.here().location)

    def material(self, stem: str, data: object, kind: Attribute) -> SSAValue:
        symbol = f"{stem}/{len(self._materials)}"
        self._materials[symbol] = data
        return self._outermost().material(symbol, kind, kind=stem)

    def key(self, keys: EvaluationKeys | None, name: KeyName) -> SSAValue:
        """The operand for a key of an engine. One that the engine lacks stays unbound."""
        bound = single_key(keys, name)
        identity = name, bound and bound.switching[name]
        if identity not in self._known:
            symbol = key_symbol(name)
            if bound is not None:
                symbol += f".{len(self._materials)}" * (symbol in self._materials)
                self._materials[symbol] = bound
            self._known[identity] = emit_key(self._outermost(), name, symbol).result
        return self._known[identity]

    def symbolic(self, x: Value, config: CkksConfig) -> Symbolic:
        """x itself, or for a value with data the material that holds it."""
        self._use(config)
        if isinstance(x, Symbolic):
            return x
        if x not in self._known:
            stem = "ciphertext" if isinstance(x, Ciphertext) else "plaintext"
            self._known[x] = self.material(stem, x, _value_type(x.state))
        return _symbolic(self._known[x], config, x.state, x.batch_shape)

    def emit(
        self,
        cls: type[Op],
        operands: Sequence[SSAValue],
        states: Sequence[State],
        batch: tuple[int, ...],
        attributes: Mapping[str, object],
    ) -> list[Any]:
        op = self.here().create(cls, operands, [*map(_value_type, states)], attributes)
        config = self.workspace[CkksConfig]
        return [_symbolic(value, config, state, batch) for value, state in zip(op.results, states, strict=True)]

    def repeat(self, rounds: int, body: Callable[[Any], Any], state: Any) -> Any:
        """Keeps a loop whose ciphertexts return to their states, at once or after two rounds. Unrolls any other."""
        for done in range(rounds):
            if done <= _PEELED_ROUNDS and rounds - done > 1 and (kept := self._loop(rounds - done, body, state)):
                return kept[0]
            state = body(state)
        return state

    def _loop(self, rounds: int, body: Callable[[Any], Any], state: Any) -> tuple[Any] | None:
        leaves, nesting = pytree.tree_flatten(state)
        if not leaves or not all(isinstance(leaf, Ciphertext) for leaf in leaves):
            return None
        before = [self.symbolic(leaf, leaf.config) for leaf in leaves]

        def like_before(values: Sequence[SSAValue]) -> Any:
            pairs = zip(values, leaves, strict=True)
            return pytree.tree_unflatten([_symbolic(v, x.config, x.state, x.batch_shape) for v, x in pairs], nesting)

        outer = self._block
        block = Block(arg_types=[IndexType(), *(x.value.type for x in before)])
        self._block = block
        try:
            after, returned = pytree.tree_flatten(body(like_before(block.args[1:])))
        finally:
            self._block = outer
        forms = [[isinstance(x, Symbolic) and (x.state, x.batch_shape) for x in each] for each in (before, after)]
        if returned != nesting or forms[0] != forms[1]:
            block.drop_all_references()
            return None
        block.add_op(scf.YieldOp(*(x.value for x in after)))
        builder = self.here()
        bounds = [builder.insert(arith.ConstantOp(IntegerAttr(n, IndexType()))) for n in (0, rounds, 1)]
        loop = builder.insert(scf.ForOp(bounds[0], bounds[1], bounds[2], [x.value for x in before], block))
        return (like_before(loop.results),)
