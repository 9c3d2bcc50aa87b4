from collections import namedtuple

import pytest

from ringloom.backend.running.call_structure import map_arguments
from ringloom.support import trees

Pair = namedtuple("Pair", "a b")
TREE = {"x": [1, None, Pair(2, {0: 3})], 5: ()}


def test_a_tree_is_rebuilt_from_its_structure_and_leaves():
    assert [*trees.walk(TREE)] == [(("x", 0), 1), (("x", 2, 0), 2), (("x", 2, 1, 0), 3)]
    assert trees.nest(trees.structure_of(TREE), iter(trees.leaves(TREE))) == TREE
    assert trees.map_leaves(str, TREE)["x"][2].b == {0: "3"}


def test_leaves_are_named_by_their_paths():
    assert trees.leaves(map_arguments(lambda _, name: name, {"p": TREE})) == ["p_x0", "p_x1", "p_x2_0", "p_x2_1__0"]


@pytest.mark.parametrize(("tree", "culprit"), [([1, "a"], "str"), ({1.5: ()}, "dict")])
def test_a_structure_names_what_it_cannot_hold(tree, culprit):
    with pytest.raises(TypeError, match=culprit):
        trees.structure_of(tree, int)


def test_keys_take_the_order_of_a_model():
    ordered = trees.ordered_like([{"c": 0, "b": {"y": 1, "x": 2}, "a": 3}, 4], [{"a": 0, "b": {"x": 0, "y": 0}}])
    assert trees.leaves(ordered) == [3, 2, 1, 0, 4]
