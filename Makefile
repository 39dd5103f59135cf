PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: sweep test slow lint docs notebooks figures benchmark

sweep: $(VENV)/installed
	$(BIN)/ntklab sweep --out runs/sweep

# With more than one BLAS thread each, the workers spend their time spinning against each other.
test: $(VENV)/tested
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

slow: $(VENV)/tested
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(VENV)/tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/documented
	$(BIN)/mkdocs build

notebooks: $(VENV)/tested
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python scripts/run_notebooks.py

figures: $(VENV)/installed
	$(BIN)/python scripts/make_figures.py

benchmark: $(VENV)/installed
	$(BIN)/python scripts/benchmark.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/tested: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(VENV)/documented: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[docs]"
	touch $@
