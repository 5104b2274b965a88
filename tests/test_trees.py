from collections import OrderedDict, defaultdict, namedtuple
from types import MappingProxyType

from hypothesis import given
from hypothesis import strategies as st

from odefit._trees import flatten, leaves, map_leaves, unflatten

Pair = namedtuple("Pair", "left right")
TREES = st.recursive(
    st.integers(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=12,
)


@given(TREES)
def test_paths_lead_to_the_leaves_in_the_order_of_a_map(tree):
    visited = []
    map_leaves(visited.append, tree)
    assert visited == leaves(tree)
    assert repr(unflatten(map_leaves(str, tree), visited)) == repr(tree)
    for path, leaf in flatten(tree):
        node = tree
        for key in path:
            node = node[key]
        assert node == leaf


def test_a_container_can_be_a_leaf():
    tree = {"vector": [1, 2], "pair": (3, [4])}
    assert map_leaves(repr, tree, lambda node: isinstance(node, list)) == {"vector": "[1, 2]", "pair": ("3", "[4]")}
    assert leaves(tree, lambda node: isinstance(node, list)) == [[1, 2], 3, [4]]


def test_subclasses_of_dict_keep_their_types_on_request():
    tree = [OrderedDict(a=1), defaultdict(list, a=1), MappingProxyType({"a": 1})]
    assert list(map(type, map_leaves(str, tree))) == [OrderedDict, dict, dict]
    kept = map_leaves(str, tree, keep_types=True)
    assert list(map(type, kept)) == [OrderedDict, defaultdict, dict]
    assert kept == [{"a": "1"}] * 3
    assert tree == [{"a": 1}] * 3
