"""Gives a function a private copy of all that it refers to, and notes what must stay the same for a capture to hold."""

import copy
import dis
import operator
import os
import sys
import sysconfig
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    new_class,
)
from typing import Any

import numpy as np
import torch

import ringloom
from ringloom.support.torch_private import version

Guard = Callable[[], bool]
Adapt = Callable[[Any], Any]

_ABSENT = object()
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, Enum)
# The libraries' classes that only hold what the user puts into them.
_HOLDERS = (SimpleNamespace, torch.nn.Module, ChainMap, UserDict, UserList)
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(os.path.dirname(str(package.__file__)) + os.sep for package in (ringloom, torch, np)),
)


class Bindings:
    """Copies functions with their globals and closures, containers, and the objects of the user's own classes.

    `substitute` gives the stand-in for an object, or `None` to have it copied. `guards` hold while the originals are as
    they were, `tensors` are those that were reached, and `attributes` the names that the code looks up on objects.
    """

    def __init__(self, function: object, substitute: Callable[[object], object]) -> None:
        self.guards: list[Guard] = []
        self.tensors: list[torch.Tensor] = []
        self.attributes: set[str] = set()
        self._substitute = substitute
        self._package = str(getattr(function, "__module__", None) or "").partition(".")[0]
        self._copies: dict[int, tuple[object, Any]] = {}
        self._entries: set[tuple[int, str]] = set()
        self._unchanged: list[tuple[str, Guard]] = []
        self._uncopied: list[object] = []
        self._imported: set[str] = set()

    def changes(self) -> Iterator[str]:
        """What has been done to the copies, which the program would not do again."""
        return (what for what, guard in self._unchanged if not guard())

    def adapt(self, item: Any) -> Any:
        """What the function gets in the place of an object."""
        if isinstance(item, _ATOMS):
            return item
        if id(item) not in self._copies:
            stand_in = self._substitute(item)
            self._copies[id(item)] = item, self._copy(item) if stand_in is None else stand_in
        return self._copies[id(item)][1]

    def watch_uncopied(self) -> None:
        """Guards the attributes that the code names on the objects of libraries, and on the modules that it imports."""
        watched = None
        # An attribute may lead to further objects, and to code that names further attributes.
        while watched != len(self._entries):
            watched = len(self._entries)
            modules = [sys.modules[name] for name in self._imported & sys.modules.keys() if self._is_users(name)]
            for item in (*self._uncopied, *modules):
                for name in self.attributes & vars(item).keys():
                    self._entry(vars(item), name)
                    self.adapt(vars(item)[name])

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        return not _is_library(module) or (package == self._package and package not in ("ringloom", "torch"))

    def _copy(self, item: Any) -> Any:
        kind = type(item)
        if isinstance(item, torch.Tensor):
            self.tensors.append(item)
        elif isinstance(item, np.ndarray):
            own, before = item.copy(), item.tobytes()
            self._watch("an array", lambda: item.tobytes() == before, lambda: own.tobytes() == before)
            return own
        elif isinstance(item, tuple):
            items = [*map(self.adapt, item)]
            return item if all(map(operator.is_, items, item)) else tuple.__new__(kind, items)
        elif isinstance(item, list | dict | set | deque):
            return self._container(item)
        elif kind is MethodType:
            return self._method(item)
        elif kind is partial:
            return partial(self.adapt(item.func), *self.adapt(item.args), **self.adapt(item.keywords))
        elif kind is FunctionType and any(map(self._is_users, (item.__globals__.get("__name__"), item.__module__))):
            # A library's decorator gives its wrapper the module of the function that it wraps.
            return self._function(item)
        elif isinstance(item, type):
            if self._is_users(item.__module__):
                self._watch_class(item)
        elif isinstance(item, _HOLDERS) or self._is_users(kind.__module__):
            if hasattr(item, "__dict__") or hasattr(kind, "__slots__"):
                return self._instance(item)
        elif hasattr(item, "__dict__") and not kind.__module__.startswith(("ringloom.", "builtins")):
            self._uncopied.append(item)
        return item

    def _watch(self, what: str, original: Guard, own: Guard) -> None:
        self.guards.append(original)
        self._unchanged.append((what, own))

    def _container(self, item: Any) -> Any:
        own = copy.copy(item)
        self._copies[id(item)] = item, own
        if isinstance(item, dict):
            own.update({key: self.adapt(value) for key, value in item.items()})
        elif isinstance(item, list | deque):
            own.clear()
            own.extend(map(self.adapt, item))
        self._watch(f"a {type(item).__name__}", _same_items(item), _same_items(own))
        return own

    def _method(self, item: MethodType) -> Any:
        owner = self.adapt(item.__self__)
        if isinstance(owner, type(item.__self__)):
            return MethodType(self.adapt(item.__func__), owner)
        return getattr(owner, item.__name__)

    def _watch_class(self, cls: type) -> None:
        for name, value in list(vars(cls).items()):
            if not name.startswith("__"):
                self._entry(vars(cls), name, key=id(cls))
                self.adapt(getattr(value, "__func__", value))

    def _instance(self, item: Any) -> Any:
        """An object of a subclass whose methods are private copies too."""
        classes = [cls for cls in reversed(type(item).__mro__) if self._is_users(cls.__module__)]
        try:
            kind: Any = new_class(type(item).__name__, (type(item),)) if classes else type(item)
            own = kind.__new__(kind)
        except TypeError:
            return item
        self._copies[id(item)] = item, own
        for cls in classes:
            self._watch_class(cls)
            for name, value in vars(cls).items():
                if isinstance(value, property):
                    setattr(kind, name, property(self.adapt(value.fget), value.fset))
                elif isinstance(value, staticmethod | classmethod) and not name.startswith("__"):
                    setattr(kind, name, type(value)(self.adapt(value.__func__)))
                elif not name.startswith("__") or name in ("__call__", "__getitem__"):
                    setattr(kind, name, self.adapt(value))
        what = f"an attribute of a {kind.__name__}"
        for slot in (x for cls in classes for x in vars(cls).values() if isinstance(x, MemberDescriptorType)):
            if (value := _content(item, slot.__name__)) is not _ABSENT:
                slot.__set__(own, self.adapt(value))
            self._watch(what, _same_content(item, slot.__name__), _same_content(own, slot.__name__))
        if hasattr(item, "__dict__"):
            vars(own).update({name: self.adapt(value) for name, value in vars(item).items()})
            self._watch(what, _same_items(vars(item)), _same_items(vars(own)))
        return own

    def _entry(self, namespace: Mapping[str, Any], name: str, key: int | None = None) -> None:
        if (entry := (key or id(namespace), name)) not in self._entries:
            self._entries.add(entry)
            self.guards.append(_same_entry(namespace, name))

    def _namespace(self, source: dict[str, Any], own: dict[str, Any], names: set[str], adapt: Adapt) -> None:
        for name in names & source.keys():
            self._entry(source, name)
            own[name] = adapt(source[name])
        self._unchanged.append(("a global variable", _same_items(own)))

    def _adapter(self, attributes: set[str]) -> Adapt:
        """`adapt`, which also copies a module of the user's, as far as code with these attribute names can read it."""
        modules: dict[ModuleType, ModuleType] = {}

        def adapt(item: Any) -> Any:
            if not isinstance(item, ModuleType) or not self._is_users(item.__name__):
                return self.adapt(item)
            if item not in modules:
                modules[item] = ModuleType(item.__name__)
                vars(modules[item]).update(vars(item))
                self._namespace(vars(item), vars(modules[item]), attributes, adapt)
            return modules[item]

        return adapt

    def _function(self, item: FunctionType) -> FunctionType:
        cells = tuple(CellType() for _ in item.__closure__ or ())
        own = FunctionType(item.__code__, dict(item.__globals__), item.__name__, None, cells)
        self._copies[id(item)] = item, own
        own.__defaults__, own.__kwdefaults__ = self.adapt(item.__defaults__), self.adapt(item.__kwdefaults__)
        instructions = list(_instructions(item.__code__))
        names = {each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "_NAME"))}
        attributes = {each.argval for each in instructions if each.opname.endswith(("_ATTR", "_METHOD", "_FROM"))}
        self.attributes |= attributes
        package = item.__globals__.get("__package__")
        for name in (each.argval for each in instructions if each.opname == "IMPORT_NAME"):
            self._imported |= {name, f"{package}.{name}".rstrip(".")}
        adapt = self._adapter(attributes)
        self._namespace(item.__globals__, own.__globals__, names, adapt)
        for name, source, cell in zip(item.__code__.co_freevars, item.__closure__ or (), cells, strict=True):
            if (value := _content(source)) is not _ABSENT:
                cell.cell_contents = adapt(value)
            self._watch(f"the variable {name}", _same_content(source), _same_content(cell))
        return own


@cache
def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return (module or "").partition(".")[0] in sys.stdlib_module_names or str(file).startswith(_LIBRARIES)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the nested functions."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _content(holder: object, name: str = "cell_contents") -> object:
    """What a closure's cell or an object's slot holds. Either may be empty."""
    try:
        return getattr(holder, name)
    except (ValueError, AttributeError):
        return _ABSENT


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _ATOMS) and a == b)


def _same_content(holder: object, name: str = "cell_contents") -> Guard:
    value = _content(holder, name)
    return lambda: _is_same(_content(holder, name), value)


def _same_entry(namespace: Mapping[str, Any], name: str) -> Guard:
    value = namespace[name]
    return lambda: _is_same(namespace.get(name, _ABSENT), value)


def _same_items(container: Any) -> Guard:
    def items() -> list[object]:
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    def guard() -> bool:
        now = items()
        return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(_is_same, now, before)))

    before = items()
    return guard


def same_version(tensor: torch.Tensor) -> Guard:
    """Holds until a tensor is changed in place. A tensor from inference mode has no version, so it is compared."""
    if tensor.is_inference():
        return partial(torch.equal, tensor, tensor.clone())
    before = version(tensor)
    return lambda: version(tensor) == before
