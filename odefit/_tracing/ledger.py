"""The bookkeeping of one recording: which slot holds each value, and what it depends on."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import user_frame
from .._inputs import Batched, tensors_in
from .trace import DYNAMIC, GRADIENT, INDEX, LITERAL, MEMBER, SEQUENCE, SLICE, STATE, TIME, VARYING, Site, Template

PLAIN = (int, float, bool, str, type(None), type(Ellipsis), torch.dtype, torch.device, torch.memory_format)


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


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value


class Ledger:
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
    by_value = False  # the record depends on the values in some tensor, which it does not hold as an input
    hidden = False  # some tensor was computed out of the recorder's sight
    reads_time = branches_on_time = False  # Python got a number, or any value, that depends on time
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

    @property
    def numbers(self) -> list[float]:
        return [self.values[slot] for slot in self.number_slots]

    def release(self) -> None:
        """Let go of the call's tensors, which may be a network's activations."""
        self.values, self.inputs, self.returned, self._originals = [], [], None, {}

    def substitute(self, value: Any) -> Any:
        """The value with `stand_ins` in place of captured tensors."""
        stand_ins = self.stand_ins
        return map_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), value) if stand_ins else value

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
        if kind in PLAIN or kind is torch.Size:
            return LITERAL, kind, value
        if isinstance(value, list | tuple):
            return SEQUENCE, list if kind is list else tuple, tuple([self._encode(v, numbers) for v in value])
        if kind is slice:
            return SLICE, None, tuple([self._index(part) for part in (value.start, value.stop, value.step)])
        if kind is torch.Generator:
            self.generators.append(value)
        self._block(f"a value of the type {kind.__name__}")
        return LITERAL, kind, None

    def _depends(self, tensors: list[Tensor]) -> int:
        outer, self._seen = self._seen, 0
        for tensor in tensors:
            self._encode(tensor, False)
        found, self._seen = self._seen, outer
        return found

    def _keep_original(self, tensor: Tensor) -> None:
        if self.undoes and id(tensor) not in self._originals:
            self._originals[id(tensor)] = tensor, tensor.detach().clone()

    def _index(self, value: Any) -> Template:
        """Constant indices are part of the structure."""
        if isinstance(value, np.ndarray | range):
            value = torch.as_tensor(np.array(value), device="cpu")
        if isinstance(value, list | tuple):
            return SEQUENCE, list if type(value) is list else tuple, tuple([self._index(v) for v in value])
        if isinstance(value, Tensor) and not value.is_floating_point():
            slot = self._slots.get(id(value))
            if slot is not None and self.depends[slot] & VARYING:
                if value.dtype == torch.bool:
                    self._block("a mask that selects a varying number of elements")
            elif self.values[1].is_cpu and value.is_cpu:
                self.by_value = True
                return INDEX, value.dtype, (value.shape, tuple(value.reshape(-1).tolist()))
        return self._encode(value, False)
