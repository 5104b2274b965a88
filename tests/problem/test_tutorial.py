import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest


def test_the_tutorial_reaches_the_published_rates(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")
    code, shown = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "text"))
    scope = {}
    exec(code, scope)
    published = {"alpha": 0.55, "beta": 0.028, "gamma": 0.84, "delta": 0.026}  # Howard (2009)
    assert scope["result"].success
    assert {name: float(value) for name, value in scope["result"].params.items()} == pytest.approx(published, rel=0.025)
    assert scope["alpha"].interval == pytest.approx([float(end) for end in scope["errors"].interval["alpha"]], rel=0.01)
    assert len(plt.get_fignums()) == 2
    printed, promised = ([float(x) for x in re.findall(r"\d+\.\d+", text)] for text in (capsys.readouterr().out, shown))
    assert printed == pytest.approx(promised, rel=1e-3)
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1:]:
        exec(block, scope)
