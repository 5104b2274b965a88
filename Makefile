# Each command sets up the virtual environment that it needs, with the versions in constraints.txt.
PYTHON ?= python3

.PHONY: demo test lint bench

demo: .venv-plot/ready
	.venv-plot/bin/python examples/lynx_hare.py

test: .venv-dev/ready
	.venv-dev/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.peers

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
