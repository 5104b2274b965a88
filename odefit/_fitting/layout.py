"""The map between the user's parameters and the one flat tensor that optimizers work on."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._inputs import to_tensor
from ..optimizers._objective import Box
from ..optimizers._vectors import read
from .param import Param
from .trees import maker

# Rebuilds the user's structure from a function that gives each leaf's tensor, with Modules live or as snapshots.
Builder = Callable[[Callable[["Leaf"], Tensor], bool], Any]
# Does in one call what takes a call for each tensor.
_flatten_dense = getattr(torch._C._nn, "flatten_dense_tensors", None)


@dataclass(eq=False)
class Leaf:
    """One tensor among the parameters."""

    name: str
    start: Tensor
    spec: Param
    leads: bool  # whether it came as a floating tensor, whose dtype and device the other leaves follow
    parameter: Tensor | None = None  # the Module's own tensor, if it belongs to one
    index: int = -1  # its place among the free leaves

    def entry(self, index: int) -> str:
        return entry_name(self.name, self.start.shape, index)


def entry_name(name: str, shape: torch.Size, index: int) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(index, shape)))}]" if shape else name


class Layout:
    """The user's parameters as a flat tensor: fixed ones left out, log-scaled ones as logarithms.

    Attributes:
        leaves: Every tensor, in order, shared ones once.
        free: Those that are fitted.
        size: The number of their entries.
        start: The flat starting point, on the parameters' device and in the widest of their dtypes.
        box: The bounds on the flat tensor, or None.
        logarithmic: Which of its entries are logarithms, or None.
    """

    def __init__(self, params: Any) -> None:
        self.leaves: list[Leaf] = []
        self.modules: list[nn.Module] = []
        self._known: dict[int, Leaf] = {}
        self._build = self._walk(params, "")
        self.free = [leaf for leaf in self.leaves if not leaf.spec.fixed and leaf.start.numel()]
        if not self.free:
            raise ValueError("params holds nothing to fit: it is empty, or every parameter is fixed or frozen.")
        self.device = self._settle()
        self.dtype = reduce(torch.promote_types, (leaf.start.dtype for leaf in self.free))
        self.eps = max(torch.finfo(leaf.start.dtype).eps for leaf in self.free)
        self.sizes = [leaf.start.numel() for leaf in self.free]
        self.size = sum(self.sizes)
        for index, leaf in enumerate(self.free):
            leaf.index = index
        self._in_modules = [(leaf.index, leaf.parameter.detach()) for leaf in self.free if leaf.parameter is not None]
        self._one_dtype = all(leaf.start.dtype == self.dtype for leaf in self.free)
        self._module_parts = self._flat_module_parts()
        self._one_vector = len(self.free) == 1 and self.free[0].start.dim() == 1
        self._bare = self._one_vector and self._build(lambda leaf: leaf.start, True) is self.free[0].start
        self._all_scalars = not any(leaf.start.dim() for leaf in self.free)
        self._transform(self.flatten([leaf.start for leaf in self.free]))

    def _flat_module_parts(self) -> list[Tensor] | None:
        """Flat views of the free leaves, if all are Modules' and one call can fill them."""
        storages = [storage for _, storage in self._in_modules]
        alike = self._one_dtype and self.device.type == "cpu" and all(each.is_contiguous() for each in storages)
        return [each.view(-1) for each in storages] if alike and len(storages) == len(self.free) else None

    def _walk(self, node: Any, path: str) -> Builder:
        if isinstance(node, nn.Module):
            self.modules.append(node)
            prefix = f"{path}." if path else ""
            named = {name: self._leaf(tensor, prefix + name, True) for name, tensor in node.named_parameters()}
            return lambda get, live: node if live else {name: get(leaf) for name, leaf in named.items()}
        if isinstance(node, Mapping):
            items = {key: self._walk(value, f"{path}.{key}" if path else str(key)) for key, value in node.items()}
            mapping = maker(node)
            return lambda get, live: mapping([(key, build(get, live)) for key, build in items.items()])
        is_vector = isinstance(node, list) and node and all(isinstance(entry, numbers.Real) for entry in node)
        if isinstance(node, list | tuple) and not is_vector:
            fields = getattr(node, "_fields", None)
            names = [f"{path or 'params'}[{index}]" for index in range(len(node))]
            if fields is not None:
                names = [f"{path}.{field}" if path else field for field in fields]
            parts = [self._walk(value, name) for value, name in zip(node, names, strict=True)]
            sequence = maker(node)
            return lambda get, live: sequence([build(get, live) for build in parts])
        if isinstance(node, Iterator):
            raise TypeError(f"{path or 'params'} is an iterator. Pass the Module itself, not module.parameters().")
        leaf = self._leaf(node, path or "params", False)
        return lambda get, live: get(leaf)

    def _leaf(self, node: Any, name: str, in_module: bool) -> Leaf:
        leaf = self._known.get(id(node))
        if leaf is None:
            spec = node if isinstance(node, Param) else Param(node)
            if isinstance(spec.value, bool | nn.Module):
                raise TypeError(f"Parameter {name} must be a number, an array or a tensor, not {spec.value!r}.")
            start = to_tensor(spec.value, f"Parameter {name}").detach()
            leaf = Leaf(name, start, spec, isinstance(spec.value, Tensor) and start.is_floating_point())
            self.leaves.append(leaf)
            if isinstance(node, nn.Parameter):
                self._known[id(node)] = leaf
        if in_module:
            leaf.parameter, leaf.spec = node, Param(node, fixed=not node.requires_grad)
        return leaf

    def _settle(self) -> torch.device:
        """Give numbers and arrays the tensors' device and dtype."""
        places: dict[torch.device, list[str]] = {}
        for leaf in self.free:
            if isinstance(leaf.spec.value, Tensor) or not leaf.start.is_cpu:
                places.setdefault(leaf.start.device, []).append(leaf.name)
            if leaf.leads and leaf.start.dtype not in (torch.float32, torch.float64):
                raise TypeError(f"Parameter {leaf.name} is {leaf.start.dtype}. Convert it to float32 or float64.")
        if len(places) > 1:
            listing = "; ".join(f"{summarize(names)} on {device}" for device, names in places.items())
            raise ValueError(f"The parameters are on different devices: {listing}. Move them to one with .to(device).")
        leaders = [leaf for leaf in self.free if leaf.leads] or [leaf for leaf in self.leaves if leaf.leads]
        device = next(iter(places), leaders[0].start.device if leaders else torch.device("cpu"))
        dtypes = [leaf.start.dtype for leaf in leaders] or [
            leaf.start.dtype for leaf in self.leaves if leaf.start.dtype == torch.float32
        ]
        dtype = reduce(torch.promote_types, dtypes, torch.float32) if dtypes else torch.float64
        for leaf in self.leaves:
            if leaf.parameter is None or not leaf.spec.fixed:
                keeps = leaf.leads or (not leaders and isinstance(leaf.spec.value, np.ndarray | np.floating))
                leaf.start = leaf.start.to(device, leaf.start.dtype if keeps else dtype, copy=True)
        return device

    def bound(self, leaf: Leaf, side: str) -> Tensor:
        """The leaf's "lower" or "upper" bounds in natural units, infinite where there are none."""
        given, unbounded = getattr(leaf.spec, side), -math.inf if side == "lower" else math.inf
        if given is None:
            return torch.full_like(leaf.start, unbounded)
        if isinstance(given, list | tuple):
            given = [unbounded if entry is None else entry for entry in given]
        bound = to_tensor(given, f"The {side} bound of {leaf.name}").detach().to(leaf.start)
        try:
            return bound.expand_as(leaf.start)
        except RuntimeError:
            raise ValueError(
                f"The {side} bound of {leaf.name} has shape {tuple(bound.shape)}, and its value "
                f"{tuple(leaf.start.shape)}. Give one number, or one for each entry."
            ) from None

    def _transform(self, values: Tensor) -> None:
        self.start, self.box, self.logarithmic = values, None, None
        bounded = [leaf for leaf in self.leaves if leaf.spec.lower is not None or leaf.spec.upper is not None]
        logs = [leaf for leaf in self.free if leaf.spec.scale == "log"]
        sound = [(leaf.start > 0).all() for leaf in logs] + [self._inside(leaf).all() for leaf in bounded]
        # The difference is zero wherever the start is finite.
        nothing, *others = read(values.sub(values).sum(), *([torch.stack(sound).all()] if sound else []))
        if nothing != 0 or not all(others):
            self._explain_start()
        if not logs and not any(leaf.index >= 0 for leaf in bounded):
            return
        lower, upper = (self.flatten([self.bound(leaf, side) for leaf in self.free]) for side in ("lower", "upper"))
        if logs:
            mask = self.flatten([torch.full_like(leaf.start, leaf.spec.scale == "log") for leaf in self.free]) > 0
            self.logarithmic = mask
            info = torch.finfo(self.dtype)
            self._natural = Box(torch.where(mask, lower.clamp(min=info.tiny), lower), upper.clamp(max=info.max))
            lower, upper, self.start = (torch.where(mask, x.clamp(min=0).log(), x) for x in (lower, upper, values))
            self._internal = Box(lower, upper)
        if any(leaf.index >= 0 for leaf in bounded):
            self.box = Box(lower, upper)

    def _inside(self, leaf: Leaf) -> Tensor:
        return (leaf.start >= self.bound(leaf, "lower")) & (leaf.start <= self.bound(leaf, "upper"))

    def _explain_start(self) -> None:
        for leaf in self.leaves:
            fitted = leaf.index >= 0
            lower, upper = (self.bound(leaf, side).reshape(-1) for side in ("lower", "upper"))
            for index in (~self._inside(leaf) | ~leaf.start.isfinite() | (leaf.start <= 0)).reshape(-1).nonzero()[:, 0]:
                value, low, high = (x[index].item() for x in (leaf.start.reshape(-1), lower, upper))
                name = leaf.entry(int(index))
                if fitted and not math.isfinite(value):
                    raise ValueError(f"Parameter {name} starts at {value}. Give it a finite value.")
                if not low <= high:
                    raise ValueError(f"Parameter {name} has the lower bound {low:g} and the upper bound {high:g}.")
                if value < low or value > high:
                    raise ValueError(
                        f"Parameter {name} starts at {value:g}, outside its bounds [{low:g}, {high:g}]. "
                        "Move the start or the bound."
                    )
                if fitted and leaf.spec.scale == "log" and value <= 0:
                    raise ValueError(f'Parameter {name} starts at {value:g}, but scale="log" needs a positive start.')

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join one tensor for each free leaf into a new flat one."""
        if self._one_vector:
            return tensors[0].clone()
        if self._all_scalars:
            return torch.stack(tuple(tensors))
        if _flatten_dense is not None and len(tensors) > 1:  # for one tensor it returns a view
            flat: Tensor = _flatten_dense(tensors)
            return flat
        return torch.cat([tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in tensors])

    def join(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """`flatten` for gradients, which may be sparse, or None for zero."""
        if self._one_vector and (only := gradients[0]) is not None and not only.is_sparse:
            return only.clone()  # a custom backward may write to its own tensor again
        dense: list[Tensor] = []
        for part in gradients:
            if part is None:
                dense.append(torch.zeros_like(self.free[len(dense)].start))
            else:
                dense.append(part.to_dense() if part.is_sparse else part)
        return self.flatten(dense)

    def natural(self, x: Tensor) -> Tensor:
        """`x` in natural units, exactly on each bound that it has reached."""
        if self.logarithmic is None:
            return x
        values = self._natural.clip(torch.where(self.logarithmic, x.exp(), x))
        if self.box is None:
            return values
        values = torch.where(x == self._internal.lower, self._natural.lower, values)
        return torch.where(x == self._internal.upper, self._natural.upper, values)

    def stretch(self, natural: Tensor) -> Tensor | None:
        """The derivative of the natural values by the flat ones, or None where they are the same."""
        return None if self.logarithmic is None else torch.where(self.logarithmic, natural, 1.0)

    def split(self, natural: Tensor) -> list[Tensor]:
        """One view of `natural` for each free leaf, in that leaf's shape and dtype."""
        if self._one_vector:
            return [natural.detach()]
        if self._all_scalars:
            views = list(natural.unbind())
        else:
            parts = zip(natural.split_with_sizes(self.sizes), self.free, strict=True)
            views = [part if leaf.start.dim() == 1 else part.view(leaf.start.shape) for part, leaf in parts]
        if self._one_dtype:
            return views
        return [view.to(leaf.start.dtype) for view, leaf in zip(views, self.free, strict=True)]

    def bind(self, natural: Tensor, differentiable: bool) -> tuple[Any, list[Tensor]]:
        """The argument for the loss, with Modules set to these values, and the tensors to differentiate by."""
        if self._bare and differentiable:
            vector = natural.detach().requires_grad_()
            return vector, [vector]
        if self._module_parts is None:
            tensors = self._fill(natural, differentiable)
        else:
            torch.split_with_sizes_copy(natural, self.sizes, out=self._module_parts)
            tensors = [leaf.parameter for leaf in self.free if leaf.parameter is not None]
        return self._build(lambda leaf: tensors[leaf.index] if leaf.index >= 0 else leaf.start.clone(), True), tensors

    def _fill(self, natural: Tensor, differentiable: bool) -> list[Tensor]:
        tensors = self.split(natural)
        for index, storage in self._in_modules:
            storage.copy_(tensors[index])
        for leaf in self.free:
            if leaf.parameter is not None:
                tensors[leaf.index] = leaf.parameter
            elif differentiable:
                tensors[leaf.index].requires_grad_()
            else:
                tensors[leaf.index] = tensors[leaf.index].clone()  # autograd would not catch a change in place
        return tensors

    def hold(self, x: Tensor) -> None:
        """Set the Modules to `x`."""
        if self._in_modules:
            self.bind(self.natural(x), False)

    def named(self, x: Tensor) -> dict[Leaf, Tensor]:
        """A copy of every leaf's value at `x`."""
        tensors = self.split(self.natural(x))
        return {leaf: (tensors[leaf.index] if leaf.index >= 0 else leaf.start).clone() for leaf in self.leaves}

    def snapshot(self, x: Tensor) -> Any:
        """A copy of the parameters at `x` in the user's structure, with each Module as `{name: tensor}`."""
        return self.assemble(self.named(x))

    def assemble(self, values: Mapping[Leaf, Tensor]) -> Any:
        return self._build(values.__getitem__, False)

    def description(self) -> dict[str, Any]:
        """What a result needs besides its values, to rebuild these parameters."""

        def given(leaf: Leaf, side: str) -> Tensor | None:
            return None if getattr(leaf.spec, side) is None else self.bound(leaf, side).clone()

        ranges = {leaf.name: (given(leaf, "lower"), given(leaf, "upper"), leaf.spec.scale) for leaf in self.free}
        return {"_template": self.rebuild(lambda leaf: leaf.name), "_ranges": ranges}

    def rebuild(self, entry: Callable[[Leaf], Any]) -> Any:
        """The user's structure, with its Modules, and with `entry(leaf)` for every other leaf."""
        return self._build(entry, True)

    def name(self, index: int) -> str:
        """The name of one entry of the flat tensor."""
        position = int(np.searchsorted(np.cumsum(self.sizes), index, side="right"))
        return self.free[position].entry(index - sum(self.sizes[:position]))

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self.modules for buffer in module.buffers()]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leave the Modules' parameters and buffers as they are now."""
        tensors = [storage for _, storage in self._in_modules]
        saved = [tensor.detach().clone() for tensor in tensors + self.buffers()]
        try:
            yield
        finally:
            for tensor, value in zip(tensors + self.buffers(), saved, strict=False):
                tensor.detach().copy_(value)


def summarize(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
