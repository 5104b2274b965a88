"""A graph as text, with one line for each operation."""

from collections.abc import Mapping

import numpy as np

from .graph import Function, Index, Node, topological

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_MAX_LISTED = 12  # a longer array is shown by its ends, with "..." between them


def format_graph(inputs: Mapping[Node, str], outputs: Mapping[str, Node]) -> str:
    """The inputs that the outputs use, under the given names, then the operations, then the functions they call."""
    functions: list[Function] = []
    lines = _lines(inputs, outputs, functions)
    for number, function in enumerate(functions):  # the list grows as they call others
        arguments = {node: f"argument{i}" for i, node in enumerate(function.inputs)}
        body = _lines(arguments, {f"result{i}": node for i, node in enumerate(function.outputs)}, functions)
        lines += ["", f"function{number}:", *(f"  {line}" for line in body)]
    return "\n".join(lines)


def _lines(inputs: Mapping[Node, str], outputs: Mapping[str, Node], functions: list[Function]) -> list[str]:
    order, names = topological(outputs.values()), dict(inputs)
    used = set(order)
    lines, count = [f"input {name}: {_type(node)}" for node, name in inputs.items() if node in used], 0
    for node in order:
        if node in names:
            continue
        text = _expression(node, [names[arg] for arg in node.args], functions)
        is_element = node.op == "route" and len(node.args) == 1 == len(node.attr[0][0]) == node.size
        if node.op == "const" or is_element:  # written where they are used
            names[node] = text
        else:
            names[node], count = f"v{count}", count + 1
            lines.append(f"{names[node]}: {_type(node)} = {text}")
    return lines + [f"output {name} = {names[node]}" for name, node in outputs.items()]


def _type(node: Node) -> str:
    return "results" if node.op == "call" else f"{node.dtype}[{node.size}]"


def _expression(node: Node, args: list[str], functions: list[Function]) -> str:
    if node.op in _INFIX:
        return f" {_INFIX[node.op]} ".join(args)
    match node.op:
        case "const":
            return repr(node.attr)
        case "table":
            return _listed(node.attr)
        case "result":
            return f"{args[0]}[{node.attr}]"
        case "route":
            parts = [
                name if np.array_equal(source, np.arange(arg.size)) else name + _listed(source)
                for name, arg, (source, _) in zip(args, node.args, node.attr, strict=True)
            ]
            if len(parts) == 1 and np.array_equal(node.attr[0][1], np.arange(node.size)):
                return parts[0]
            args = [f"{part} to {_listed(target)}" for part, (_, target) in zip(parts, node.attr, strict=True)]
        case "call" | "factor":
            if node.attr not in functions:
                functions.append(node.attr)
            args.insert(0, f"function{functions.index(node.attr)}")
        case "contract":
            args.append(str(node.attr))
        case "solve":
            args.append(f"transposed={node.attr}")
    return f"{node.op}({', '.join(args)})"


def _listed(values: Index) -> str:
    items = [str(x) for x in values.tolist()]
    return f"[{', '.join(items if len(items) <= _MAX_LISTED else [*items[:3], '...', *items[-3:]])}]"
