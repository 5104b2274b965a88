"""The code in the manual runs, its links lead somewhere, and the API reference is current."""

import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


# The tutorial has a test of its own, which also checks what it prints.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.stem != "tutorial"], ids=lambda page: page.name
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    scope = {"__name__": "manual"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), scope)
    plt.close("all")
    assert {"odefit", "odeint"} & set(scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current():
    maker = runpy.run_path(ROOT / "docs" / "make_api.py")
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "Run python docs/make_api.py"
