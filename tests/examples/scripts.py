"""Loads the repository's scripts, which are not a package."""

import runpy
from pathlib import Path
from types import SimpleNamespace


def script(name, folder="examples"):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / folder / f"{name}.py")))
