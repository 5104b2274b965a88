"""The package's source as syntax trees, for the tests of its layout."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_source():
    """By the path inside the package, without the suffix."""
    paths = {path.relative_to(ROOT / "odefit"): path for path in (ROOT / "odefit").rglob("*.py")}
    paths |= {path.relative_to(ROOT): path for path in (ROOT / "optimizers").rglob("*.py")}
    return {name.with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8")) for name, path in paths.items()}


SOURCE = read_source()


def planted(file, line):
    """The source with one more line in a file."""
    name = tuple(file.split("/"))
    return SOURCE | {name: ast.Module([*SOURCE[name].body, *ast.parse(line).body], [])}


def imports(source, name):
    """The modules that a file imports, also inside functions and for type checkers, and which are relative."""
    for node in ast.walk(source[name]):
        if isinstance(node, ast.Import):
            yield from ((tuple(each.name.split(".")), False) for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (((*node.module.split("."), each.name), False) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = (*name[: -node.level], *filter(None, (node.module or "").split(".")))
            for each in node.names:
                candidates = [(*base, each.name), (*base, each.name, "__init__"), base, (*base, "__init__")]
                yield next(module for module in candidates if module in source), True
