"""Every private name of torch's that odefit uses. Each has a fallback, for a release that lacks it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)
_node_classes = getattr(torch._C, "_functions", None)


def gradients(
    output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor | None = None, keep: bool = False, graph: bool = False
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` without its checks, which take longer than a small loss's pass.

    `keep` is its `retain_graph` and `graph` its `create_graph`. An input that `output` does not depend on gets None.
    """
    if not output.requires_grad:
        return (None,) * len(inputs)
    # A tensor subclass, or a tool that has wrapped the public function, must see the pass.
    wrapped = getattr(torch.autograd.grad, "__globals__", None) is not vars(torch.autograd)
    if _run_backward is None or wrapped or type(output) is not Tensor:
        return torch.autograd.grad(output, inputs, cotangent, keep, graph, allow_unused=True)
    seed = torch.ones_like(output) if cotangent is None else cotangent
    parts: tuple[Tensor | None, ...] = _run_backward(
        (output,), (seed,), keep, graph, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )
    return parts


def backward_node_class(name: str) -> type | None:
    """The class of autograd's nodes that has this name, such as "MulBackward0", or None."""
    return getattr(_node_classes, name, None)


def node_outputs(node: Any) -> Sequence[Any]:
    """The `shape` and `dtype` of each result of an autograd node's operation. Empty if torch does not say."""
    return getattr(node, "_input_metadata", ())


def may_have_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` has been called on `tensor`. True if torch does not say."""
    return bool(getattr(tensor, "_backward_hooks", True))
