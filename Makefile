# Each target sets up what it needs in .venv. To pick the interpreter: make test PYTHON=python3.13
BIN := .venv/bin
# More workers than cores, because many tests wait on servers and processes.
PYTEST := $(BIN)/python -m pytest -q --strict-config -n 4 --dist worksteal

.PHONY: demo test test-fast test-oldest lint bench screenshots

demo: .venv/installed-core
	@$(BIN)/forkpoint demo $(ARGS)

test: .venv/installed-dev
	@sh scripts/install-postgres.sh
	@sh scripts/install-browser.sh
	@$(PYTEST) $(ARGS)

test-fast: .venv/installed-dev
	@$(PYTEST) -m "not (slow or postgres or browser)" $(ARGS)

# The lower bounds of the `langgraph` extra, in an environment of their own.
test-oldest: .venv/installed-core
	@$(BIN)/python -m venv .venv/oldest
	@grep -v '^langgraph' constraints.txt > .venv/oldest/constraints.txt
	@.venv/oldest/bin/python -m pip install --quiet --disable-pip-version-check --no-input \
		--constraint .venv/oldest/constraints.txt --editable '.[langgraph]' pytest pytest-timeout \
		langgraph==1.0.0 langgraph-checkpoint==2.1.2 langgraph-prebuilt==1.0.0
	@.venv/oldest/bin/python -m pytest -q tests/langgraph_engine/test_same_programs.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: .venv/installed-bench
	@sh scripts/install-postgres.sh
	@$(BIN)/python benchmarks/compare.py $(ARGS)

screenshots: .venv/installed-dev
	@sh scripts/install-browser.sh
	$(BIN)/python scripts/screenshots.py $(ARGS)

.venv/installed-core: pyproject.toml constraints.txt
	@PYTHON="$(PYTHON)" sh scripts/install-venv.sh .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	@PYTHON="$(PYTHON)" sh scripts/install-venv.sh '.[dev]'
	@touch .venv/installed-core $@

.venv/installed-bench: .venv/installed-dev
	@PYTHON="$(PYTHON)" sh scripts/install-venv.sh '.[bench]'
	@touch $@
