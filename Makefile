PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint bench gpu

run: .venv/installed
	$(BIN)/python -m fcnn_lightning.fit --config configs/a100.yaml $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m fcnn_lightning.bench $(ARGS)

# A failed test must not cut off the table, which names it and sets the status.
gpu: .venv/installed-dev
	rm -f bench/gpu-tests.xml
	-$(BIN)/python -m pytest -m gpu --junitxml bench/gpu-tests.xml $(ARGS)
	$(BIN)/python tools/checkup.py bench/gpu-tests.xml

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/installed
