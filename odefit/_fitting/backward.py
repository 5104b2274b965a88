"""One backward pass."""

from collections.abc import Sequence

from torch import Tensor

from .._torch_internals import grad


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
    return grad(output, inputs, cotangent, keep, graph) if output.requires_grad else (None,) * len(inputs)
