PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: setup demo test

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(BIN)/python --version 2>/dev/null | grep -qF " $$(cat .python-version)." || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q pipeline webly  # pip does not compile an editable package
	touch $@

demo: setup
	$(BIN)/webly demo demo

node_modules/installed: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@

test: setup node_modules/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	node_modules/.bin/biome ci --error-on-warnings
	node_modules/.bin/tsc
	$(BIN)/python -m compileall -q pipeline webly benchmarks  # for the tests' subprocesses, if Python may write no bytecode
	$(BIN)/pytest --numprocesses 2 --dist loadfile
