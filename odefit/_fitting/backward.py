"""One backward pass, at the least cost."""

from collections.abc import Sequence

import torch
from torch import Tensor

# `torch.autograd.grad` checks its arguments for longer than the pass of a small loss takes, and then calls this.
_run_engine = getattr(torch.autograd.graph, "_engine_run_backward", None)


def gradients(
    output: Tensor,
    inputs: Sequence[Tensor],
    cotangent: Tensor | None = None,
    *,
    keep: bool = False,
    graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient for each input, or None where `output` does not depend on it.

    Args:
        cotangent: Shaped like `output`. A scalar needs none.
        keep: Whether the graph serves another pass.
        graph: Whether the gradients can be differentiated.
    """
    if not output.requires_grad:
        return (None,) * len(inputs)
    # A tensor subclass, or a tool that has wrapped the public function, must see the pass.
    wrapped = getattr(torch.autograd.grad, "__globals__", None) is not vars(torch.autograd)
    if _run_engine is None or wrapped or type(output) is not Tensor:
        return torch.autograd.grad(output, inputs, cotangent, retain_graph=keep, create_graph=graph, allow_unused=True)
    seed = torch.ones_like(output) if cotangent is None else cotangent
    parts: tuple[Tensor | None, ...] = _run_engine(
        (output,), (seed,), keep, graph, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )
    return parts
