"""Files that are written atomically, carry a format version, and load without running code."""

import os
import uuid
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FORMAT = "odefit"
VERSION = 1
PathLike = str | os.PathLike[str]
_ARRAY = "__numpy__"


def write(path: PathLike, content: dict[str, Any]) -> None:
    """Replace the file at `path` in one step, so that a reader or a crash finds the old content or the new."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)}: there is no folder {target.parent}.")
    try:
        with temporary.open("wb") as file:
            torch.save({"format": FORMAT, "version": VERSION, **content}, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: PathLike) -> dict[str, Any]:
    """The content of a file from `write`, on the CPU."""
    name = os.fspath(path)
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum does not match")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive or pickle can raise nearly anything
            raise ValueError(
                f"{name} is not an odefit file, or it is truncated or damaged. Delete it or use another path."
            ) from error
    if not (isinstance(content, dict) and content.get("format") == FORMAT and isinstance(content.get("version"), int)):
        raise ValueError(f"{name} is not an odefit file. Use another path.")
    if content["version"] > VERSION:
        raise ValueError(
            f"{name} has format version {content['version']}, newer than this odefit's {VERSION}. Upgrade odefit."
        )
    return content


def pack(node: Any, otherwise: Callable[[Any], Any] | None = None) -> Any:
    """`node` in the types that `weights_only` loads. Anything else is replaced by `otherwise`, or refused."""
    if isinstance(node, Tensor):
        return node.detach().cpu()
    if node is None or type(node) in (bool, int, float, str):
        return node
    if isinstance(node, np.ndarray) and node.dtype.kind in "fiub":
        wide: Any = node.astype({"f": np.float64, "b": np.bool_}.get(node.dtype.kind, np.int64))
        return {_ARRAY: torch.from_numpy(wide), "dtype": node.dtype.str}
    if isinstance(node, np.bool_ | np.integer | np.floating | np.str_):
        return node.item()
    if isinstance(node, Mapping):
        return {pack(key, otherwise): pack(value, otherwise) for key, value in node.items()}
    if isinstance(node, list | tuple):
        entries = [entry if type(entry) is int else pack(entry, otherwise) for entry in node]
        return entries if isinstance(node, list) else tuple(entries)
    if otherwise is None:
        raise TypeError(f"A {type(node).__name__} cannot be saved: files hold only tensors, arrays, numbers and text.")
    return otherwise(node)


def unpack(node: Any, device: torch.device | str = "cpu") -> Any:
    """The inverse of `pack`, with tensors on `device`."""
    if isinstance(node, Tensor):
        return node.to(device)
    if isinstance(node, dict):
        if _ARRAY in node:
            return node[_ARRAY].numpy().astype(node["dtype"])
        return {key: unpack(value, device) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(unpack(entry, device) for entry in node)
    return node
