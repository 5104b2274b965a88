"""Numbers from the user, as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_real_tensor(value: Any, what: str) -> Tensor:
    """`value` as a tensor: itself if it is one, else a copy on the CPU with None, NA and masked entries as NaN."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"{what} is complex. Use torch.view_as_real to get its real and imaginary parts.")
        return value
    if isinstance(value, list | tuple) and any(isinstance(entry, Tensor) for entry in value):
        like = next(entry for entry in value if isinstance(entry, Tensor))
        parts = [as_real_tensor(entry, what).to(like.device) for entry in value]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"{what} holds tensors of different shapes, {[tuple(part.shape) for part in parts]}.")
        return torch.stack(parts)
    try:
        array = np.asarray(value)
        if array.dtype == object and value is not None:
            if hasattr(value, "to_numpy"):
                array = np.where(value.isna().to_numpy(), np.nan, array)
            if not any(isinstance(entry, str) for entry in array.flat):
                array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be a number or a rectangular array of numbers, not {_brief(value)}.") from error
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{what} must hold real numbers, not {_brief(value)}.")
    array = np.array(array, dtype=np.float32 if array.dtype == np.float32 else np.float64)
    if isinstance(value, np.ma.MaskedArray):  # its hidden entries hold arbitrary numbers
        array[np.ma.getmaskarray(value)] = np.nan
    return torch.from_numpy(array)


def _brief(value: object) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"this {type(value).__name__}: {text[:50]}..."
