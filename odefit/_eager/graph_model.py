"""A model that is given as a graph alone, for a front end that has no Python function."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from .._ir.graph import Function
from .._ode.model import Evaluator, Graph, Model, TorchRhs, Usage
from .interpreter import evaluate


class GraphModel(Model):
    """The state is a vector.

    Args:
        values: By name, those of the graph's inputs, in their order and with the state's dtype.
        batched: The names of those that have a first axis of members.
    """

    def __init__(self, graph: Graph, values: Mapping[str, Tensor], batched: Collection[str] = ()) -> None:
        self._graph, self._names, self._batched_names = graph, list(values), batched
        self.shape, self.inputs = torch.Size([graph.y.size]), list(values.values())
        self.batched = tuple(name in batched for name in values)

    @property
    def names(self) -> Sequence[str]:
        return self._names

    @property
    def graph(self) -> Graph:
        return self._graph

    def evaluator(self, usage: Usage) -> Evaluator:
        return _Interpreted(self._graph, usage.ensemble)

    def select(self, members: Tensor) -> "GraphModel":
        values = dict(zip(self._names, self.inputs, strict=True))
        values |= {name: values[name][members.to(values[name].device)] for name in self._batched_names}
        return GraphModel(self._graph, values, self._batched_names)


class _Interpreted(Evaluator):
    def __init__(self, graph: Graph, ensemble: bool) -> None:
        self._function = Function([graph.t, graph.y, graph.piecewise, *graph.inputs], [graph.rhs])
        self._ensemble = ensemble

    def bind(
        self, inputs: Sequence[Tensor], batched: Sequence[bool], piecewise: Tensor | None
    ) -> tuple[TorchRhs, bool]:
        def one(*values: Tensor) -> Tensor:
            return evaluate(self._function, *(x.reshape(-1) for x in values))[0]

        mapped = torch.vmap(one, (0, 0, 0, *(0 if own else None for own in batched))) if self._ensemble else one
        return lambda t, y: mapped(
            t, y, t if piecewise is None else piecewise, *inputs
        ), True  # t fills an unused place
