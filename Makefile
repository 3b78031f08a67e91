# Each target builds what it needs in .venv, given only Python 3.11 or later and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile $(PIP_ARGS) --editable
# Modules are compiled as they are first used. Tests start hundreds of processes, which must not each do that again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: soak soak-iceberg soak-mirror soak-kills soak-growth bench bench-memory bench-mirror test test-compatibility test-floors test-iceberg test-install test-mirror test-interop test-page test-kafka test-spark test-sql lint format demo

test: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadgroup -ra -m "not (browser or compatibility or iceberg or interop or mirror or sql)" --timeout 300 $(PYTEST_ARGS)

# Slow: watches the status page in Chromium.
test-page: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 -ra --timeout 300 tests/server/test_page.py $(PYTEST_ARGS)

# Slow: has Java Paimon and pypaimon read each commit, and Java take turns at writing.
test-interop: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 -ra -m interop $(PYTEST_ARGS)

# Slow: installs each release from the git history, and tries today's code with its data, clients and programs.
test-compatibility: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile -ra --timeout 1200 tests/compatibility $(PYTEST_ARGS)

# Slow: runs `make test` in an environment of its own, with each dependency at the floor that pyproject.toml states.
test-floors:
	mkdir -p build
	$(PYTHON) tests/packaging/floors.py > build/floors.txt
	$(MAKE) test VENV=build/floors PIP_ARGS='--constraint build/floors.txt'

# Slow: builds the package, and installs it twice into new environments.
test-install: $(VENV)/.dev-installed
	$(BIN)/pytest -ra tests/packaging/installs.py

# Slow: kills a daemon 20 times while it reads librdkafka's mock cluster.
test-kafka: $(VENV)/.dev-installed
	$(BIN)/pytest -ra tests/sources/kafka/kills.py $(PYTEST_ARGS)

# Slow: installs PySpark, and starts a cluster of two executors on loopback. It needs Java 17 or later.
test-spark: $(VENV)/.spark-installed
	$(BIN)/pytest -ra tests/spark/cluster.py tests/spark/test_source.py $(PYTEST_ARGS)

# Slow: kills rtd and PostgreSQL under a mirror, plays histories of migrations, and runs all its tests on PostgreSQL 18 too.
test-mirror: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile -ra tests/sources/postgres/kills.py tests/sources/postgres/migrations.py $(PYTEST_ARGS)
	$(BIN)/pytest -n 2 --dist loadfile -ra --timeout 300 -m mirror tests/sources/postgres $(PYTEST_ARGS)
	RTD_POSTGRES_VERSION=18 $(BIN)/pytest -n 2 --dist loadfile -ra --timeout 300 tests/sources/postgres $(PYTEST_ARGS)

# Slow: drives PostgreSQL's clients, and compares statements with PostgreSQL itself. It needs psql and the JDBC driver.
test-sql: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile -ra --timeout 600 -m sql $(PYTEST_ARGS)

# Slow: has pyiceberg, Polars, DuckDB and ClickHouse read what rtd publishes.
test-iceberg: $(VENV)/.dev-installed
	$(BIN)/pytest -n 2 --dist loadfile -ra --timeout 600 -m iceberg $(PYTEST_ARGS)

# Long runs, which print their figures. See docs/testing.md.
soak: $(VENV)/.dev-installed
	$(BIN)/python -m tests.simulation --count 10000 --sweep
	$(BIN)/python -m tests.simulation --jobs --count 3000 --sweep
	$(BIN)/python -m tests.simulation --iceberg --count 2000 --sweep
	$(BIN)/python -m tests.simulation --iceberg --jobs --count 1000 --sweep

soak-iceberg: $(VENV)/.dev-installed
	$(BIN)/python -m tests.iceberg.histories --count 140
	$(BIN)/python -m tests.iceberg.histories --count 28 --seed 140 --store moto

soak-mirror: $(VENV)/.dev-installed
	$(BIN)/python -m tests.sources.postgres.histories --count 1000 --jobs 2
	$(BIN)/python -m tests.sources.postgres.histories --count 1000 --jobs 2 --seed 1000 --version 18

soak-kills: $(VENV)/.dev-installed
	$(BIN)/pytest -sv -ra tests/soak/kills.py $(PYTEST_ARGS)

soak-growth: $(VENV)/.dev-installed
	$(BIN)/pytest -sv -ra tests/soak/growth.py $(PYTEST_ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(VENV)/.dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# For a part of it: make bench BENCH_ARGS='--only scans --peers none'
bench: $(VENV)/.bench-installed
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

bench-memory: $(VENV)/.bench-installed
	$(BIN)/python -m benchmarks --only memory,recovery,bursts --markdown build/bench/memory.md --json build/bench/memory.json $(BENCH_ARGS)

bench-mirror: $(VENV)/.dev-installed
	$(BIN)/python -m benchmarks.mirror $(BENCH_ARGS)

# An environment that exists is kept, though it may have been made without pip.
$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit("rtd needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.created
	$(INSTALL) '.[sql]'
	touch $@

$(VENV)/.dev-installed: pyproject.toml | $(VENV)/.created
	$(INSTALL) '.[dev]'
	touch $(VENV)/.installed $@

$(VENV)/.bench-installed: pyproject.toml | $(VENV)/.created
	$(INSTALL) '.[bench]'
	touch $(VENV)/.installed $(VENV)/.dev-installed $@

$(VENV)/.spark-installed: $(VENV)/.dev-installed
	$(INSTALL) '.[spark]'
	touch $@
