PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests wait for servers, so even two cores keep six workers busy.
WORKERS ?= $(shell cores=$$(nproc); echo $$((cores < 6 ? 6 : cores)))
TOO_OLD := ftbus needs Python 3.11 or later. Name one, as in: make PYTHON=python3.11

# Container images often set this. Each of the thousands of processes that the tests start would
# then compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench clean

demo: $(VENV)/.runtime
	@$(BIN)/ftbus demo

test: $(VENV)/.development
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup $(TESTS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.development
	$(BIN)/python -m tests.docs.references

bench: $(VENV)/.development
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(BENCH)

clean:
	rm -rf $(VENV) .tools build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		{ echo "$(PYTHON) is missing or too old: $(TOO_OLD)" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) || \
		{ rm -rf $(VENV); echo "Python's venv module is missing. On Debian: apt install python3-venv" >&2; exit 1; }

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.runtime
