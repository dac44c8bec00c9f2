PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.base
	$(BIN)/lightmeter train experiment=digits
	@echo "Both commands are in the virtual environment: . $(VENV)/bin/activate"

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile tests --doctest-modules --pyargs lightmeter

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing: a machine with a GPU has its own torch.
gpu-check:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu_check

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
