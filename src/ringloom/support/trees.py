"""Nested tuples, lists and dicts: the walks over their leaves, and a record of how they nest."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Path = tuple[Hashable, ...]


class Index(int):
    """A step of a path into a tuple or a list. Any other step is the key of a dict."""


@dataclass(frozen=True)
class Structure:
    """How results nest: a `kind` of "tensor", "none", "tuple", "list" or "dict", whose `keys` name its `children`."""

    kind: str = "tensor"
    children: tuple["Structure", ...] = ()
    keys: tuple[str | int, ...] = ()


def _children(tree: Any) -> Iterator[tuple[Any, Any]]:
    return iter(tree.items()) if isinstance(tree, Mapping) else ((Index(at), each) for at, each in enumerate(tree))


def walk(tree: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf but `None`, in order, with the path to it."""
    if isinstance(tree, tuple | list | Mapping):
        for step, child in _children(tree):
            yield from walk(child, (*path, step))
    elif tree is not None:
        yield path, tree


def leaves(tree: object) -> list[Any]:
    return [leaf for _, leaf in walk(tree)]


def map_paths(function: Callable[[Any, Path], object], tree: Any, path: Path = ()) -> Any:
    """The same tuples, lists and dicts, with `function(leaf, path)` for each leaf, `None` included."""
    if not isinstance(tree, tuple | list | dict):
        return function(tree, path)
    mapped = {step: map_paths(function, child, (*path, step)) for step, child in _children(tree)}
    if isinstance(tree, dict):
        return mapped
    return [*mapped.values()] if isinstance(tree, list) else tuple.__new__(type(tree), mapped.values())


def map_leaves(function: Callable[[Any], object], tree: Any) -> Any:
    """The same tuples, lists and dicts, with `function(leaf)` for each leaf but `None`."""
    return map_paths(lambda leaf, _: None if leaf is None else function(leaf), tree)


def structure_of(tree: object, tensor: type = object) -> Structure:
    """Raises `TypeError`, with the name of its type, for a part that is no `tensor` and no container of them."""
    if isinstance(tree, tuple | list | Mapping):
        kind = "dict" if isinstance(tree, Mapping) else "list" if isinstance(tree, list) else "tuple"
        keys = tuple(tree) if kind == "dict" else ()
        if all(isinstance(key, str | int) for key in keys):
            return Structure(kind, tuple(structure_of(child, tensor) for _, child in _children(tree)), keys)
    elif tree is None or isinstance(tree, tensor):
        return Structure("none" if tree is None else "tensor")
    raise TypeError(type(tree).__name__)


def nest(structure: Structure, tensors: Iterator[Any]) -> Any:
    """The tree of that structure with these leaves."""
    if structure.kind in ("tensor", "none"):
        return next(tensors) if structure.kind == "tensor" else None
    children = [nest(child, tensors) for child in structure.children]
    if structure.kind == "dict":
        return dict(zip(structure.keys, children, strict=True))
    return children if structure.kind == "list" else tuple(children)


def ordered_like(tree: object, model: object) -> object:
    """`tree` with the keys of each dict in the order that they have in `model`, so that leaves pair up by key."""
    if isinstance(tree, Mapping) and isinstance(model, Mapping) and tree.keys() >= model.keys():
        return {key: ordered_like(tree[key], model.get(key)) for key in {**model, **tree}}
    if type(tree) in (tuple, list) and isinstance(tree, tuple | list) and isinstance(model, tuple | list):
        return type(tree)([*map(ordered_like, tree, model), *tree[len(model) :]])
    return tree
