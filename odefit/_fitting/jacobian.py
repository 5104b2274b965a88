"""Exact Jacobians from backward passes: one for each parameter or each residual, whichever are fewer."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..optimizers._objective import scattered
from .layout import Layout


def gradients(
    output: Tensor,
    inputs: Sequence[Tensor],
    cotangent: Tensor | None = None,
    *,
    keep: bool = False,
    graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """One backward pass, with None for each input that `output` does not depend on."""
    if not output.requires_grad:
        return (None,) * len(inputs)
    return torch.autograd.grad(output, inputs, cotangent, retain_graph=keep, create_graph=graph, allow_unused=True)


def join(layout: Layout, parts: Sequence[Tensor | None]) -> Tensor:
    """Gradients as one flat tensor, with zeros for None."""
    if len(parts) == 1 and (part := parts[0]) is not None and part.ndim == 1 and not part.is_sparse:
        return part.clone()  # a custom backward may write to its own tensor again
    dense: list[Tensor] = []
    for part in parts:
        if part is None:
            dense.append(torch.zeros_like(layout.free[len(dense)].start))
        else:
            dense.append(part.to_dense() if part.is_sparse else part)
    return layout.flatten(dense)


def by_rows(layout: Layout, residuals: Tensor, inputs: Sequence[Tensor], pause: Callable[[], None]) -> Tensor:
    """The Jacobian `(m, n)` by plain reverse mode. `pause` is called before each pass."""
    rows = []
    index = torch.arange(len(residuals), device=residuals.device)
    for row in range(len(residuals)):
        pause()
        rows.append(join(layout, gradients(residuals, inputs, (index == row).to(residuals.dtype), keep=True)))
    return torch.stack(rows) if rows else layout.start.new_zeros((0, len(layout.start)))


def by_columns(layout: Layout, residuals: Tensor, inputs: Sequence[Tensor], pause: Callable[[], None]) -> Tensor:
    """The Jacobian `(m, n)` from the derivative of J'v by v, or NaN where that does not work.

    A backward pass that cannot be differentiated may raise, or may silently drop its terms. So the columns are
    checked against the value of J'v, which does not depend on it.
    """
    weights = _weights(len(residuals), residuals.dtype, residuals.device)
    cotangent = weights.detach().requires_grad_()
    columns = []
    try:
        pulled = join(layout, gradients(residuals, inputs, cotangent, keep=True, graph=True))
        for axis in torch.diag(torch.ones_like(pulled)):
            pause()
            (column,) = gradients(pulled, [cotangent], axis, keep=True)
            columns.append(torch.zeros_like(weights) if column is None else column)
    except RuntimeError:
        return layout.start.new_full((len(residuals), len(layout.start)), torch.nan)
    transposed = torch.stack(columns)
    tolerance = 1e-5 if layout.eps < 1e-10 and residuals.dtype == torch.float64 else 1e-3
    agrees = (transposed.mv(weights) - pulled.detach()).abs() <= tolerance * transposed.norm(dim=1)
    return torch.where(agrees, transposed.T, torch.nan).to(layout.dtype)


@lru_cache(maxsize=2)
def _weights(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return scattered(count, torch.empty(0, dtype=dtype, device=device))
