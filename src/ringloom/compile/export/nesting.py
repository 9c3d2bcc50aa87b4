"""Matches the tensors of one nested structure with those of another."""

from collections.abc import Mapping


def ordered_like(tree: object, model: object) -> object:
    """`tree` with the keys of each dict in the order that they have in `model`, so that leaves pair up by key."""
    if isinstance(tree, Mapping) and isinstance(model, Mapping) and tree.keys() >= model.keys():
        return {key: ordered_like(tree[key], model[key]) for key in model} | {
            key: value for key, value in tree.items() if key not in model
        }
    if type(tree) in (tuple, list) and isinstance(tree, tuple | list) and isinstance(model, tuple | list):
        return type(tree)([*map(ordered_like, tree, model), *tree[len(model) :]])
    return tree
