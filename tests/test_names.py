"""A class name has one meaning, and the private names of torch have one home."""

import ast
from collections import defaultdict

import pytest

from tests.source import SOURCE, imports, planted


def twice_defined(source):
    homes = defaultdict(list)
    for name, tree in source.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append("/".join(name))
    return {name: files for name, files in homes.items() if len(files) > 1}


def test_a_class_name_has_one_meaning():
    assert twice_defined(SOURCE) == {}
    assert set(twice_defined(planted("_errors", "class _Node: ..."))) == {"Node"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(source):
    """What the source defines, and the underscored names of Python's own library."""
    names = {"_fields", "_make", "_replace", "_asdict", "_getframe"}
    names |= {"_mp_context", "_max_workers"}  # of a ProcessPoolExecutor
    for node in (node for tree in source.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
    return names


def foreign_private_names(source, name, own):
    """The type of a value is unknown here, so any private attribute that the source does not define counts."""
    for module, relative in imports(source, name):
        if not relative and module[0] == "torch":
            yield from filter(is_private, module)
    for node in ast.walk(source[name]):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in own or ast.unparse(node).startswith("torch."):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            text = getattr(node.args[1], "value", None)
            if isinstance(text, str) and is_private(text) and text not in own:
                yield text


OTHERS = {name: tree for name, tree in SOURCE.items() if name != ("_torch_internals",)}
OWN = own_names(OTHERS)


def test_private_names_of_torch_are_used_in_one_file():
    assert {("/".join(name), found) for name in OTHERS for found in foreign_private_names(SOURCE, name, OWN)} == set()


@pytest.mark.parametrize(
    "line",
    ["torch._C", "x._base", "getattr(x, '_version', 0)", "from torch.utils import _pytree", "import torch._dynamo"],
)
def test_a_planted_private_name_is_found(line):
    assert len(list(foreign_private_names(planted("_errors", line), ("_errors",), OWN))) == 1
