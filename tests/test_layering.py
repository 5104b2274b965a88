"""Imports run one way: between files, and between the package's parts."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIT_SIDE = {"optimizers", "_fitting", "callbacks", "_inference", "_problem", "_search", "_analysis"}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    parts = parts[1:] if parts[0] == "odefit" else parts
    return parts[:-1] if parts[-1] == "__init__" else parts


FILES = {module_name(path): path for name in ("odefit", "optimizers") for path in (ROOT / name).rglob("*.py")}


def imported(name, path):
    """The modules of the package that a file imports, also inside functions and for type checkers."""
    package = name if path.stem == "__init__" else name[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = (*package[: len(package) + 1 - node.level], *filter(None, (node.module or "").split(".")))
            yield from ((*source, each.name) if (*source, each.name) in FILES else source for each in node.names)


IMPORTS = {name: set(imported(name, path)) for name, path in FILES.items()}
PARTS = {name[0]: set() for name in FILES if name}
for name, others in IMPORTS.items():
    if name:
        PARTS[name[0]] |= {other[0] if other else "odefit" for other in others} - {name[0]}


def test_no_file_imports_itself_by_way_of_others():
    order = list(TopologicalSorter(IMPORTS).static_order())
    assert order.index(("_fitting", "layout")) < order.index(("_fitting", "fit")) < order.index(())


def test_no_part_imports_itself_by_way_of_others():
    order = list(TopologicalSorter(PARTS).static_order())
    assert order.index("_ode") < order.index("_solving") < order.index("_inference")
    assert order.index("_fitting") < order.index("_inference") < order.index("_problem") < order.index("_search")


def test_the_solver_knows_nothing_of_fitting():
    assert {part for part, others in PARTS.items() if others & FIT_SIDE} <= FIT_SIDE


def test_fitting_never_calls_the_solver():
    assert not PARTS["_fitting"] & {"_solving", "_tracing", "_native", "_eager", "_ode"}
    assert not PARTS["optimizers"]
