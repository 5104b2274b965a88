"""The same loss, solved more exactly."""

from collections.abc import Callable
from typing import Any

from .._solving.options import TIGHTENING


def tightened(loss: Callable[..., Any], factor: float) -> Callable[..., Any]:
    """`loss` with the tolerances of every solve in it multiplied by `factor`, and fixed steps shortened to match."""

    def tighter(*arguments: Any) -> Any:
        token = TIGHTENING.set(factor * TIGHTENING.get())
        try:
            return loss(*arguments)
        finally:
            TIGHTENING.reset(token)

    return tighter
