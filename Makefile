PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= auto

# Tests and benchmarks run side by side, each on one core.
export OPENBLAS_NUM_THREADS = 1
export OMP_NUM_THREADS = 1

.PHONY: demo test test-extended lint test-services test-cluster test-lowest bench bench-detection dashboards

demo: .venv/demo.installed  ## A simulated collapse: the report, then, in a terminal, the daemon on live traffic
	$(BIN)/recall-monitor demo $$([ -t 1 ] || echo --once)

test: .venv/test.installed  ## Every test that needs no server
	$(BIN)/python -m compileall -q monitor  # or, under PYTHONDONTWRITEBYTECODE, every subprocess compiles it
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m "not service and not cluster and not extended"

test-extended: .venv/test.installed  ## Further seeds and variants of those tests
	$(BIN)/pytest -q -n $(WORKERS) -m "extended and not service"

lint: .venv/ci.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-services: .venv/ci.installed  ## Against the real servers that .ci/install puts in place
	$(BIN)/pytest -q -m service

test-cluster: .venv/ci.installed  ## Against a Trino coordinator and worker
	$(BIN)/pytest -q -m cluster

test-lowest: .venv-lowest/installed  ## On the lowest versions that pyproject.toml allows, database drivers included
	.venv-lowest/bin/pytest -q -n $(WORKERS) -m "not cluster" --ignore tests/integration

bench: .venv/ci.installed  ## Speed and memory beside the peers; BENCH="--rows 1000000" for a short run
	$(BIN)/python -m tests.benchmarks.speed $(BENCH)

bench-detection: .venv/test.installed  ## False pages and delays beside the peers' rules
	$(BIN)/python -m tests.benchmarks.detection

dashboards: .venv/test.installed
	$(BIN)/python -m deploy.grafana.generate

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".$(if $(filter demo,$*),,[$*])"
	@touch $@

.venv-lowest/installed: pyproject.toml .ci/lowest_versions.py
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python .ci/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/constraints.txt \
		--editable ".[test,mysql,trino,clickhouse]" "$$(grep ^chdb== constraints.txt)"
	@touch $@
