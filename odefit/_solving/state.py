"""Turns `y0` and `params` into tensors of one dtype and device, and records `f` with them."""

import copy
import inspect
import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import UnusableValue
from .._inputs import Batched, tensors_in, to_tensor
from .._randomness import RandomState
from .._tracing.field import NUMPY_REMEDY, Field, Leaves, Model, record
from .._tracing.ledger import Captured
from .._tracing.script import Script, recognise_or_record

_CPU = torch.device("cpu")
_SHORT = 400  # elements that Python checks sooner than torch does
Builder = Callable[[Iterator[Tensor]], Any]


def _is_numbers(value: Any) -> bool:
    """Whether a list is a regular array of Python numbers."""
    if not value or not all(isinstance(item, int | float | list) for item in value) or tensors_in(value):
        return False
    try:
        return np.array(value).dtype.kind in "fi"
    except ValueError:
        return False


def _refilled(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A subclass of dict may offer its items as attributes, so it keeps its type."""
    if type(mapping) is dict or not isinstance(mapping, dict):
        return items
    twin = copy.copy(mapping)
    twin.update(items)
    return twin


def flatten(value: Any, name: str, leaves: list[tuple[str, Any]]) -> Builder:
    """Collect the numeric leaves of `params`, and return a function that rebuilds it from tensors."""
    kind = type(value)
    if isinstance(value, Tensor | float | Batched) or (kind is list and _is_numbers(value)):
        leaves.append((name, value))
        return next
    if isinstance(value, Mapping):
        parts = {key: flatten(item, f"{name}[{key!r}]", leaves) for key, item in value.items()}
        return lambda given: _refilled(value, {key: build(given) for key, build in parts.items()})
    if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        items = [flatten(item, f"{name}[{i}]", leaves) for i, item in enumerate(value)]
        make = getattr(kind, "_make", kind)
        return lambda given: make([build(given) for build in items])
    if hasattr(value, "__array__") and not isinstance(value, np.integer) and np.asarray(value).dtype.kind in "fiu":
        leaves.append((name, value))
        return next
    if isinstance(value, np.ndarray) and value.dtype == np.bool_:
        return flatten(torch.tensor(value, device="cpu"), name, leaves)
    return lambda given: value  # integers, strings, modules and the like reach f as they are


class Placement(NamedTuple):
    dtype: torch.dtype
    device: torch.device


def _placement(named: Sequence[tuple[str, Any]]) -> Placement | None:
    dtype, devices = None, {}
    for name, value in named:
        for tensor in (value,) if isinstance(value, Tensor) else tensors_in(getattr(value, "values", value)):
            if (own := tensor.dtype).is_floating_point:
                dtype = own if dtype is None or dtype is own else torch.promote_types(dtype, own)
                if tensor.ndim or not tensor.is_cpu:  # as in torch, a CPU scalar goes with any device
                    devices[tensor.device] = name
    if len(devices) > 1:
        places = " and ".join(f"{name} is on {device}" for device, name in devices.items())
        raise ValueError(f"The state needs one device, but {places}. Move them with .to(device).")
    return None if dtype is None else Placement(dtype, next(iter(devices), _CPU))


def convert(value: Any, name: str, place: Placement) -> Tensor:
    if type(value) is Tensor and value.dtype is place.dtype and value.device == place.device:
        return value
    if type(value) is list and set(map(type, value)) == {float}:  # much quicker than torch.tensor
        return to_tensor(torch.frombuffer(array("d", value), dtype=torch.float64), name, *place)
    if isinstance(value, Batched):
        values = value.values
        exact = isinstance(values, Tensor) and name != "y0" and not (values.is_floating_point() or values.is_complex())
        return values.to(place.device) if exact else value._tensor(name, *place)
    if isinstance(value, float):
        return torch.scalar_tensor(value, dtype=place.dtype, device=place.device)
    if isinstance(value, Tensor) and name != "y0" and (value.is_complex() or not value.is_floating_point()):
        return value.to(place.device)  # indices and masks keep their dtype
    return to_tensor(value, name, *place)


def _check_start(y0: Tensor, given: Any) -> None:
    if y0.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"The state would be {y0.dtype}, which is too coarse to integrate. Convert y0 with .float().")
    if y0.numel() == 0:
        raise ValueError(f"y0 is empty (its shape is {tuple(y0.shape)}). Give at least one component.")
    if isinstance(given, Batched) and given._lengths:
        raise ValueError(f"The members of y0 have the lengths {given._lengths!r:.80}. They must share one shape.")
    check_finite(y0)


def check_finite(y0: Tensor) -> None:
    short = y0.is_cpu and y0.numel() <= _SHORT
    if not (all(map(math.isfinite, y0.flatten().tolist())) if short else y0.isfinite().all()):
        values = y0.detach().cpu()
        where = tuple((~values.isfinite()).nonzero()[0].tolist())
        raise UnusableValue(
            f"y0{list(where) or ''} is {float(values[where])}. The initial state must be finite.", "not_finite"
        )


def _check_signature(f: Any, has_params: bool) -> None:
    try:
        signature = inspect.signature(f.forward if isinstance(f, torch.nn.Module) else f)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*[None] * (2 + has_params))
    except TypeError:
        call = "f(t, y, p), because params was given" if has_params else "f(t, y), because params is None"
        raise TypeError(f"solve calls {call}, but f takes {signature}. Change f's arguments, or params.") from None


class Start(NamedTuple):
    field: Field
    y0: Tensor
    leaves: Leaves
    script: Script | None  # by which f was recognised

    def record_at(self, time: float, state: Tensor) -> Field:
        """Record f again, at another time and state."""
        field = self.field
        with RandomState(state.device).revisited():
            return record(field.model, field.code, time, state, self.leaves, member=field.member)


def model_of(f: Any, build: Builder | None) -> Model:
    if build is None:
        return lambda t, y, tensors: f(t, y)
    return lambda t, y, tensors: f(t, y, build(iter(tensors)))


def code_of(f: Any) -> Any:
    """What stays the same when a loss makes f anew for every solve."""
    code = getattr(f, "__code__", None)
    return code or getattr(getattr(f, "forward", getattr(f, "func", None)), "__code__", type(f))


def record_field(
    f: Any, y0: Any, leaves: Sequence[tuple[str, Any]], build: Builder | None, time: float, member: int | None
) -> Start:
    """`leaves` and `build` come from `flatten`; `build` is None when there are no params."""
    if not callable(f):
        raise TypeError(f"f must be a function f(t, y) or f(t, y, p), got {f!r:.80}.")
    model, code = model_of(f, build), code_of(f)
    given = _placement([("y0", y0), *leaves])
    place, adopted, lazy = given or Placement(torch.float64, _CPU), False, False

    def adopts(tensor: Tensor) -> bool:
        """Without tensors in y0 or params, the state follows the widest tensor that f captures."""
        moves = place.device.type == "cpu" and not tensor.is_cpu
        return not adopted or moves or tensor.itemsize > place.dtype.itemsize

    while True:
        start = convert(y0, "y0", place)
        _check_start(start, y0)
        state = start[0] if isinstance(y0, Batched) else start
        tensors = [(convert(value, name, place), isinstance(value, Batched)) for name, value in leaves]
        try:
            field, script = recognise_or_record(
                model, code, time, state, tensors, adopts=None if given else adopts, member=member
            )
        except Captured as captured:
            tensor = captured.tensor
            dtype = torch.promote_types(place.dtype, tensor.dtype) if adopted else tensor.dtype
            place, adopted = (
                Placement(torch.promote_types(dtype, torch.float32), place.device if tensor.is_cpu else tensor.device),
                True,
            )
        except TypeError as error:
            _check_signature(f, build is not None)
            if "numpy" in str(error).lower():
                error.add_note(f"f is given tensors. {NUMPY_REMEDY}")
            raise
        except (RuntimeError, ValueError) as error:
            if "uninitialized parameter" not in str(error) or lazy:
                raise
            lazy = True  # a lazy module takes its shapes from its first call, which must not be watched
            model(state.new_tensor(time), state, [x[0] if batched else x for x, batched in tensors])
        else:
            return Start(field, start, tensors, script)
