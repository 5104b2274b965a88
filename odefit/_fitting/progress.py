"""A progress bar for terminals and notebooks."""

import sys
import warnings
from functools import cache
from typing import Any

from .callback import Callback, FitState


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def is_interactive() -> bool:
    return in_notebook() or bool(getattr(sys.stderr, "isatty", bool)())


@cache  # the filters are shared by all threads, so they are changed only once
def _bar_class() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # tqdm's advice to install the widgets
        from tqdm.auto import tqdm

    return tqdm


def open_bar(**options: Any) -> Any:
    """A tqdm bar on standard error, or a widget in a notebook that has them."""
    return _bar_class()(leave=False, dynamic_ncols=True, **options)


class ProgressBar(Callback):
    def __init__(self, name: str, total: int | None) -> None:
        self.name, self.total = name, total
        self.bar: Any = None

    def start(self, iteration: int) -> None:
        self.bar = open_bar(desc=self.name, total=self.total, initial=iteration)

    def __call__(self, state: FitState) -> None:
        self.bar.set_description_str(state.optimizer, refresh=False)
        self.bar.set_postfix_str(f"loss {state.loss:.6g}", refresh=False)
        self.bar.update()

    def finish(self) -> None:
        if self.bar is not None:
            self.bar.close()
