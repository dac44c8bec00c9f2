PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
BIN := $(abspath $(VENV))/bin
export MLFLOW_DISABLE_TELEMETRY := true
# Tests start many processes, and each would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint docs bench gpu-check

demo: $(VENV)/.base
	$(BIN)/lightmeter train experiment=digits
	@echo "Both commands are in the virtual environment: . $(VENV)/bin/activate"

# Three at a time on two cores, since many tests wait for a server or a timeout.
test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder tests --doctest-modules --pyargs lightmeter

# The oldest versions that pyproject.toml admits. QUICK=tests runs all of the tests on them.
QUICK ?= tests/stored tests/metrics/cost tests/metrics/test_classification.py \
	tests/metrics/test_ranking.py tests/metrics/test_running.py tests/callbacks/report \
	tests/callbacks/test_monitor.py tests/callbacks/test_restarts.py tests/app/test_adoption.py \
	tests/loggers/test_mlflow_logger.py tests/accelerator/test_callbacks.py \
	tests/app/test_recipes.py tests/callbacks/test_loops.py tests/callbacks/health \
	tests/metrics/test_retrieval.py tests/comparison tests/loggers/test_best_model.py \
	tests/loggers/test_names.py
test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/pytest -q --disable-warnings -n 3 --dist loadfile $(QUICK)
	cd "$$(mktemp -d)" && $(abspath $(OLDEST))/bin/lightmeter train experiment=digits \
		++trainer.enable_progress_bar=false && rm -r "$$PWD"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/python .ci/api_reference.py docs/api
	@echo "The API reference is docs/api/index.html"

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing: a machine with a GPU has its own torch.
gpu-check:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu_check

# conda-forge has small CPU builds of old torch releases, and the torchvision that mAP needs.
$(OLDEST)/.dev: pyproject.toml constraints-oldest.txt
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST)) --channel conda-forge \
		python=3.10 pytorch-cpu=$(shell sed -n 's/^torch==//p' constraints-oldest.txt) torchvision pip
	$(OLDEST)/bin/pip install --quiet -c constraints-oldest.txt -e '.[dev]'
	touch $@

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
