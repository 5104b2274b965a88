"""Nestings of dicts, lists and tuples."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(node: Any) -> Iterator[Any]:
    if isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from leaves(child)
    else:
        yield node


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """A new nesting of the same form, with `function(leaf)` for each leaf."""
    if isinstance(node, Mapping):
        return maker(node)([(key, map_leaves(function, child)) for key, child in node.items()])
    if isinstance(node, list | tuple):
        return maker(node)([map_leaves(function, child) for child in node])
    return function(node)


def maker(node: Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> Callable[[list[Any]], Any]:
    """What makes a container like `node` from its items. Of subclasses, only named tuples and OrderedDict are kept."""
    if isinstance(node, Mapping):
        return OrderedDict if isinstance(node, OrderedDict) else dict
    return getattr(node, "_make", list if isinstance(node, list) else tuple)
