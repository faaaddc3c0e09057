PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(wildcard parity_cli/numerics/*.[ch])
# The tests start many processes, and each would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test integration lint schemas sanitize packaging benchmarks

demo: .venv/core
	$(BIN)/parity compare fixtures/cases/baseline fixtures/cases/reordered --policy fixtures/policy.toml
	@echo
	$(BIN)/parity compare fixtures/cases/baseline fixtures/cases/faulty --policy fixtures/policy.toml; test $$? -eq 1

test: lint
	scripts/install-browser.sh
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
	PARITY_KERNEL=numpy $(BIN)/pytest --quiet tests/tensors

integration: .venv-integration/ready
	.venv-integration/bin/python -m pytest --numprocesses 2 --dist loadfile -rs integration

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: .venv/core
	$(BIN)/python -m scripts.make_schemas

sanitize: .venv/dev
	PYTHON=$(BIN)/python scripts/sanitize.sh

packaging: .venv/dev
	$(BIN)/python -m scripts.check_packaging

benchmarks: .venv-integration/ready
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# pip installs torch, so that its configured CPU wheels are honoured. uv installs the rest,
# on which pip's resolver needs many minutes.
.venv/dev: $(SOURCES) constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet uv torch==2.13.0
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/core

.venv-integration/ready: .venv/dev integration/requirements.txt scripts/integration-env.sh
	scripts/integration-env.sh
	touch $@
