# Each target sets up what it needs in .venv. To pick the interpreter: make test PYTHON=python3.13
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q --strict-config -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-fast lint bench screenshots

demo: .venv/installed-core
	@$(BIN)/forkpoint demo $(ARGS)

test: .venv/installed-dev
	@sh scripts/install-postgres.sh
	@sh scripts/install-browser.sh
	@$(PYTEST) $(ARGS)

test-fast: .venv/installed-dev
	@$(PYTEST) -m "not (slow or postgres or browser)" $(ARGS)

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
