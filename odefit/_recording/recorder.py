"""Watches one call of a field, and notes every torch function that it uses."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import user_frame
from .._inputs import Batched, tensors_in
from .operations import CASTS, COMPILED, FROM_DATA, LIKE, PRODUCTS, SHAPED_AS, TRAINING, Kind, Operation, describe
from .tape import DYNAMIC, GRADIENT, INDEX, LITERAL, MEMBER, SEQUENCE, SLICE, STATE, TIME, Site, Template, guard

_PLAIN = (int, float, bool, str, type(None), type(Ellipsis), torch.dtype, torch.device, torch.memory_format)
_INDEXED = frozenset({"getitem", "setitem", "index_select", "gather", "take", "index_add", "repeat_interleave"})
_METADATA, _ELEMENTWISE, _MOVEMENT, _PURE = Kind.METADATA, Kind.ELEMENTWISE, Kind.MOVEMENT, Kind.PURE
_VARYING = DYNAMIC | MEMBER


class Captured(BaseException):
    """Ends a recording whose state must first take the dtype or device of a tensor that f captures."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def here(what: str) -> Site:
    frame = user_frame()[0]
    return Site(what, frame.f_code.co_filename, frame.f_lineno)


def next_node() -> int:
    """The number that autograd will give to this thread's next node."""
    number: int = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return number


def is_newer(node: Any, first_node: int) -> bool:
    """Whether an autograd node was made since `next_node` returned `first_node`. Other threads count for themselves."""
    return node is not None and first_node <= node._sequence_nr() < next_node()


class Recorder(TorchFunctionMode):
    """Runs f on real tensors. The record can stand in for f unless `obstacle` is set."""

    # Options, which a caller may set before the call.
    sites: list[Site] | None = None  # a list collects the line of every call
    adopts: Callable[[Tensor], bool] | None = None  # whether a captured tensor should end the recording
    stand_ins: Mapping[int, Tensor] | None = None  # by id, what to use in place of captured tensors
    nudge = 0.0  # shifts the values that f reads out of the tensors in `nudged`
    nudged = 0
    member: int | None = None  # the only member of an ensemble that is solved
    undoes = True  # whether `undo` will be called
    hoists = False  # whether a constant that cannot be compiled is left to torch, and becomes an input

    # Findings.
    obstacle: Site | None = None
    returned: Any = None
    altered = False
    hidden = False  # some tensor was computed out of the recorder's sight
    _written = _aliased = False

    def __init__(self, t: Tensor, y: Tensor) -> None:
        self.values: list[Any] = [t, y]
        self.depends = [TIME, STATE]
        self.calls: list[tuple[Any, ...]] = []
        self.sources: list[tuple[Any, ...]] = []
        self.inputs: list[Tensor] = []
        self.input_slots: list[int] = []
        self.number_slots: list[int] = []
        self.overwritten: set[int] = set()
        self.reads: list[tuple[int, Site]] = []  # values that left autograd, and may or may not come back
        self.cuts: list[tuple[int, Site]] = []  # values that left autograd and did come back
        self.detached = 0
        self.generators: list[torch.Generator] = []
        self._slots = {id(t): 0, id(y): 1}
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._arguments = 2  # the slots below are f's own arguments
        self._seen = 0  # what the operands of the current call depend on
        self.first_node = next_node()
        self._grad_enabled, self._wide = torch.is_grad_enabled(), y.dtype is torch.float64

    def parameter(self, tensor: Tensor, batched: bool) -> Tensor:
        """Declare a leaf of `params`, and return what f should see of it."""
        seen = tensor[0] if batched else tensor
        if id(seen) in self._slots:
            seen = seen.view_as(seen)  # one tensor given twice still fills two inputs
        self._input(seen, tensor, batched)
        self._arguments = len(self.values)
        return seen

    def undo(self) -> None:
        """Restore the captured tensors that the call changed, such as BatchNorm's statistics."""
        for tensor, original in self._originals.values():
            tensor.data.copy_(original)

    def result(self, value: Any) -> Template:
        self.returned = value
        return self._encode(value, True)

    def release(self) -> None:
        """Let go of the call's values, which may be a network's activations."""
        self.values, self.returned, self._originals = [], None, {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = name, kind, in_place = describe(function)
        if kind is _METADATA:
            return function(*args, **kwargs) if kwargs else function(*args)
        if torch.is_grad_enabled() != self._grad_enabled:
            self._block("a custom autograd.Function or a no_grad block")
        self._seen = 0
        if kwargs or in_place or self.stand_ins or name in _SPECIAL or not (kind is _ELEMENTWISE or kind is _MOVEMENT):
            return self._general(operation, function, args, kwargs or {})
        numbers = kind is _ELEMENTWISE
        templates = tuple([self._encode(a, numbers) for a in args])
        result = function(*args)
        if self._wide and numbers and result.dtype is torch.float32 and _has_no_floats(args):
            self.altered = True  # a truth value times a Python number would be rounded to torch's default dtype
            return self.__torch_function__(function, (), _map_tensors(self._as_state, args))
        self._note(name, function, templates, (), result, False)
        return result

    def _general(self, operation: Operation, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, kind, in_place = operation
        if kind is Kind.READ:
            return self._read(name, function, args, kwargs)
        if kind is Kind.FACTORY:
            return self._make(name, function, args, kwargs)
        if name == "setitem" and _is_masked_fill(*args):
            self.__torch_function__(Tensor.masked_fill_, (), args)
            return None
        if name == "sample":
            args = [self._member(a) if isinstance(a, Batched) else a for a in args]
        if len(args) == 1 and kind is _ELEMENTWISE and (key := next(iter(kwargs), "")) in ("other", "exponent"):
            args, kwargs = (args[0], kwargs[key]), {k: value for k, value in kwargs.items() if k != key}
        if name == "where" and self._wide and len(args) == 3 and _has_no_floats(args) and float in map(type, args):
            self.altered = True
            args = (
                args[0],
                *(
                    self._as_state(x) if isinstance(x, Tensor) else self._make("tensor", torch.tensor, (float(x),), {})
                    for x in args[1:]
                ),
            )
        if name in PRODUCTS:
            args = self._promoted(args)
        self._seen = 0
        self._check(operation, args, kwargs)
        templates = tuple([self._operand(operation, position, a) for position, a in enumerate(args)])
        keywords = tuple([(key, self._operand(operation, key, a)) for key, a in kwargs.items()])
        if in_place or kwargs.get("inplace"):
            self._overwrite(args[0])
        if name in LIKE and len(tensors_in([*args, *kwargs.values()])) == 1:
            self._seen = 0
        elif name in SHAPED_AS:
            self._seen = self._depends(args[:1])
        guarded = not in_place and not kwargs and self._is_singular(name, args)
        if self.stand_ins:
            args, kwargs = self.substitute(args), {key: self.substitute(a) for key, a in kwargs.items()}
        result = (guard(function) if guarded else function)(*args, **kwargs)
        if (
            self.hoists
            and kind is _PURE
            and not self._seen & _VARYING
            and name not in _KEPT
            and isinstance(result, Tensor)
        ):
            return result if id(result) in self._slots else self._constant(name, result, self._seen)
        self._note(name, function, templates, keywords, result, guarded)
        return result

    def _promoted(self, args: Any) -> Any:
        """Torch's products refuse mixed dtypes, such as a default float32 matrix and a float64 state."""
        dtype = self.values[1].dtype
        found = {tensor.dtype for tensor in tensors_in(args)}
        if len(found) == 1 or dtype not in found:
            return args
        self.altered = True
        return _map_tensors(self._as_state, args)

    def _as_state(self, tensor: Tensor) -> Tensor:
        converted: Tensor = self.__torch_function__(Tensor.to, (), (tensor, self.values[1].dtype))
        return converted

    def _constant(self, name: str, value: Tensor, depends: int) -> Tensor:
        slot = self._input(value, value, False)
        self.depends[slot] |= depends
        self._seen = self.depends[slot]
        fresh = value.clone()  # the input must keep its value if f assigns to this one
        self._note(name, Tensor.clone, (slot,), (), fresh, False)
        return fresh

    def _note(self, name: str, function: Any, args: Any, kwargs: Any, result: Any, guarded: bool) -> None:
        outputs = []
        # A known tensor as the result was changed in place, or handed back as it was.
        for tensor in () if id(result) in self._slots else tensors_in(result):
            self._slots[id(tensor)] = len(self.values)
            outputs.append(len(self.values))
            self.values.append(tensor)
            self.depends.append(self._seen)
        if outputs or self._written:
            self.calls.append((function, args, kwargs, tuple(outputs), guarded))
            if self.sites is not None:
                self.sites.append(here(name))

    def _block(self, what: str) -> None:
        if self.obstacle is None:
            self.obstacle = here(what)

    def _input(self, seen: Tensor, whole: Tensor, batched: bool) -> int:
        slot = self._slots[id(seen)] = len(self.values)
        self.values.append(seen)
        self.depends.append(GRADIENT * whole.requires_grad + MEMBER * batched)
        self.inputs.append(whole)
        self.input_slots.append(slot)
        self.sources.append((slot, seen.shape, seen.dtype, batched))
        return slot

    def _capture(self, tensor: Tensor, adoptable: bool) -> int:
        if is_newer(tensor.grad_fn, self.first_node) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            self._block("a custom autograd.Function, TorchScript or an extension")
            self.hidden = True
            self._slots[id(tensor)] = len(self.values)
            self.values.append(tensor)
            self.depends.append(DYNAMIC | GRADIENT)
            return len(self.values) - 1
        if tensor.layout != torch.strided:
            self._block("a sparse tensor")
        elif type(tensor) not in (Tensor, torch.nn.Parameter) and tensor.is_cpu:
            self._block(f"a tensor of the class {type(tensor).__name__}")
        if self.adopts is not None and tensor.is_floating_point() and adoptable and self.adopts(tensor):
            raise Captured(tensor)
        return self._input(tensor, tensor, False)

    def _member(self, batched: Batched) -> Tensor:
        like = self.values[1]
        whole = batched._tensor("Signal", like.dtype, like.device)
        seen: Tensor = self.substitute(whole)[self.member or 0]
        self._input(seen, whole, self.member is None)
        return seen

    def _encode(self, value: Any, numbers: bool, adoptable: bool = True) -> Template:
        if isinstance(value, Tensor):
            slot = self._slots.get(id(value))
            if slot is None:
                slot = self._capture(value, adoptable)
            if self._written and (base := self._slots.get(id(value._base))) is not None:
                self.depends[slot] |= self.depends[base]
            self._seen |= self.depends[slot]
            return slot
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        kind = type(value)
        if numbers and (kind is float or kind is int):
            slot = len(self.values)
            self.values.append(value)
            self.depends.append(0)
            self.number_slots.append(slot)
            self.sources.append((slot, kind))
            return slot
        if kind in _PLAIN or kind is torch.Size:
            return LITERAL, kind, value
        if isinstance(value, list | tuple):
            return SEQUENCE, list if kind is list else tuple, tuple([self._encode(v, numbers) for v in value])
        if kind is slice:
            return SLICE, None, tuple([self._index(part) for part in (value.start, value.stop, value.step)])
        if kind is torch.Generator:
            self.generators.append(value)
        self._block(f"a value of the type {kind.__name__}")
        return LITERAL, kind, None

    def _operand(self, operation: Operation, position: int | str, value: Any) -> Template:
        name, kind, _ = operation
        if name in _INDEXED and position != 0 and (name, position) != ("setitem", 2):
            return self._index(value)
        if name == "pow" and position == 1 and type(value) in (int, float) and value in _FIXED_POWERS:
            return LITERAL, type(value), value
        numbers = kind is _ELEMENTWISE or (name, position) in _FILL_VALUES or position == "fill_value"
        adoptable = name != "sample" or value.requires_grad if isinstance(value, Tensor) else True
        return self._encode(value, numbers and position != "decimals", adoptable)

    def _index(self, value: Any) -> Template:
        """Constant indices are part of the structure."""
        if isinstance(value, np.ndarray | range):
            value = torch.as_tensor(np.array(value))
        if isinstance(value, list | tuple):
            return SEQUENCE, list if type(value) is list else tuple, tuple([self._index(v) for v in value])
        if isinstance(value, Tensor) and not value.is_floating_point():
            slot = self._slots.get(id(value))
            if slot is not None and self.depends[slot] & _VARYING:
                if value.dtype == torch.bool:
                    self._block("a mask that selects a varying number of elements")
            elif self.values[1].is_cpu and value.is_cpu:
                return INDEX, value.dtype, (value.shape, tuple(value.reshape(-1).tolist()))
        return self._encode(value, False)

    def substitute(self, value: Any) -> Any:
        """The value with `stand_ins` in place of captured tensors."""
        stand_ins = self.stand_ins
        return _map_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), value) if stand_ins else value

    def _depends(self, tensors: list[Tensor]) -> int:
        outer, self._seen = self._seen, 0
        for tensor in tensors:
            self._encode(tensor, False)
        found, self._seen = self._seen, outer
        return found

    def _is_singular(self, name: str, args: Any) -> bool:
        if name not in ("sqrt", "pow", "xlogy") or not isinstance(args[0], Tensor) or not args[0].is_floating_point():
            return False
        if name == "xlogy" and not isinstance(args[1], Tensor):
            return False
        if name == "pow" and not isinstance(args[1], Tensor) and (args[1] <= 0 or args[1] % 1 == 0):
            return False
        depends = self._depends(tensors_in(args if name == "xlogy" else args[0]))
        # A parameter's own infinite slope stays. That of a product, such as dose / K at a zero dose, is spurious.
        slot = self._slots[id(args[0])]
        maker = (
            "" if depends & DYNAMIC else next((describe(c[0]).name for c in reversed(self.calls) if slot in c[3]), "")
        )
        singular = bool(depends & DYNAMIC) or maker in ("mul", "div")
        self.altered |= singular
        return singular

    def _check(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> None:
        """Find what a replay of this call would get wrong."""
        name, kind, _ = operation
        if name in ("detach", "data"):
            self._aliased = True
            self.detached |= self._depends(args[:1])
            if self._depends(args[:1]) & DYNAMIC or self._written:
                self._block(f"{name} of the time, the state or a tensor that is written to")
        elif name in ("grad", "backward", "requires_grad_"):
            self._block("autograd")
            if torch._C._are_functorch_transforms_active():
                return  # torch.func keeps the outer graph
            if name != "requires_grad_" and not kwargs.get("create_graph"):
                self.cuts.append((STATE, here("autograd without create_graph=True")))
            elif name == "requires_grad_" and not args[0].requires_grad and self._depends(args[:1]) & STATE:
                self.cuts.append((STATE, here("requires_grad_ on a detached copy of the state")))
        elif name in ("batch_norm", "instance_norm") and kwargs.get("training", True):
            self._block(f"{name} in training mode")
            for statistic in tensors_in([*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]):
                self._keep_original(statistic)
        elif name in TRAINING and kwargs.get("training", True) and kwargs.get("p") != 0:
            self._block(f"{name} in training mode")
        elif kind is Kind.OTHER or "out" in kwargs or (name == "where" and len(args) + len(kwargs) == 1):
            self._block(name or "an unknown function")

    def _keep_original(self, tensor: Tensor) -> None:
        if self.undoes and id(tensor) not in self._originals:
            self._originals[id(tensor)] = tensor, tensor.detach().clone()

    def _overwrite(self, target: Tensor) -> None:
        self._written = True
        if self._aliased:
            self._block("a write beside a detached alias")
        slot = self._slots[id(target)]
        if slot >= self._arguments and slot not in self.input_slots:
            slot = self._slots.get(id(target._base), slot if target._base is None else -1)
        if 0 <= slot < self._arguments:
            raise ValueError(
                f"f changes its argument {('t', 'y', 'params')[min(slot, 2)]} in place ({here('a write')}), "
                "which would corrupt the solve. Work on a copy made with .clone()."
            )
        if slot < 0 or slot in self.input_slots:
            self._block("a write to a tensor from outside f")
            self._keep_original(target if slot < 0 else self.values[slot])
        self.overwritten.add(slot)
        for changed in {self._slots[id(target)], slot} - {-1}:
            self.depends[changed] |= self._seen

    def _read(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        depends, tensor = self._depends(tensors_in(args)), self.substitute(args[0]).detach()
        site = here(f"a read of a tensor's value ({name.strip('_')})")
        continuous = tensor.is_floating_point() and name in ("item", "tolist", "numpy", "array", "__float__")
        shared = (
            name in ("numpy", "array") and self._slots[id(args[0])] not in self.input_slots
        )  # NumPy may write to it
        if depends & _VARYING or (continuous and depends & GRADIENT) or shared:
            self._block(site.what)
        if continuous and torch.is_grad_enabled() == self._grad_enabled:
            self.reads.append((depends, site))
            if depends & self.nudged:
                tensor = tensor + self.nudge * (tensor.abs() + 1)
        return function(tensor, *args[1:], **kwargs)

    def _make(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A tensor made from Python values is a run-time input, like a captured one."""
        data = tensors_in([*args[name.startswith("new") :], *kwargs.values()])
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            options = {key: value for key, value in kwargs.items() if key in ("dtype", "device") and value is not None}
            return self.__torch_function__(Tensor.to, (), args, options)
        depends = self._depends(data)
        if depends:
            site = here(f"torch.{name}" + ("([...]) of tensors" if name in FROM_DATA else " of a tensor's value"))
            self._block(site.what)
            if torch.is_grad_enabled() == self._grad_enabled and any(tensor.is_floating_point() for tensor in data):
                self.cuts.append((depends, site))
        options = {key: _map_tensors(Tensor.detach, value) for key, value in kwargs.items()}
        make = partial(function, *_map_tensors(Tensor.detach, args), **options)
        result: Tensor = make()
        like = self.values[1]
        if result.dtype == torch.float32 != like.dtype and kwargs.get("dtype") is None and not name.startswith("new"):
            # torch's default dtype would round a float64 model to seven digits.
            result, self.altered = make(dtype=like.dtype), True
        if result.requires_grad:
            self._block("autograd")
            self._note(name, function, (), (), result, False)
            return result
        return self._constant(name, result, depends)


_KEPT = COMPILED | CASTS | LIKE
_SPECIAL = _INDEXED | SHAPED_AS | {"sqrt", "pow", "xlogy", "where"}
_FIXED_POWERS = frozenset({*range(-8, 9), 0.5})
_FILL_VALUES = frozenset({("setitem", 2), ("full_like", 1), ("new_full", 2)})


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _has_no_floats(args: Any) -> bool:
    return not any(tensor.is_floating_point() for tensor in tensors_in(args))


def _is_masked_fill(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == target.shape
    return is_mask and getattr(value, "ndim", 0) == 0
