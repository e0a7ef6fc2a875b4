# Each target does its own set-up, in .venv and target. It needs Rust, Python 3.11+ and a C compiler.

PYTHON ?= python3
# Most tests wait for other processes, so more of them can run than there are cores.
PARALLEL ?= -n 3 --dist loadfile --no-loadscope-reorder
BIN := $(CURDIR)/.venv/bin
CARGO_TEST := cargo test --locked --workspace --exclude redpoll-python
BIOME := .venv/node_modules/.bin/biome
PAGE := crates/redpoll-dashboard/page
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find crates -type f)

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(PATH):$(BIN):/usr/sbin
export PYO3_PYTHON := $(BIN)/python
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: wheel demo test quick lint format docs bench chaos releases fuzz poisoning drift epsilon lines servers
.NOTPARALLEL:

demo: .venv/built
	"$(BIN)/python" examples/digits/demo.py $(if $(WORKERS),--workers $(WORKERS))

wheel: .venv/demo-tools
	"$(BIN)/maturin" build --release --locked --out dist

# pip uses one core for minutes, so the pipe has Cargo build beside it. If pip fails, the next line tries again.
test: servers
	$(MAKE) .venv/test-tools >&2 | $(CARGO_TEST) --no-run
	$(MAKE) lint .venv/fashion-mnist
	$(CARGO_TEST)
	"$(BIN)/pytest" $(PARALLEL)

quick: servers .venv/test-tools .venv/built
	"$(BIN)/pytest" -m "not slow" -x -q $(PARALLEL)

lint: .venv/test-tools .venv/built .venv/biome
	cargo fmt --all --check
	rustfmt --edition 2024 --check fuzz/*.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps -p redpoll --lib
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	$(BIOME) ci --error-on-warnings --colors=off $(PAGE)

format: .venv/test-tools .venv/biome
	cargo fmt --all
	rustfmt --edition 2024 fuzz/*.rs
	"$(BIN)/ruff" check --fix-only -q
	"$(BIN)/ruff" format
	$(BIOME) check --write $(PAGE)

# The manual as a site, with search and the API reference. Open site/index.html.
docs: .venv/docs-tools .venv/built
	"$(BIN)/sphinx-build" --fail-on-warning --quiet --fresh-env docs site

bench: servers .venv/bench-tools .venv/built .venv/fashion-mnist
	"$(BIN)/python" benchmarks/all.py $(ONLY)

chaos: .venv/test-tools .venv/built
	"$(BIN)/python" tests/chaos.py

releases: servers .venv/test-tools .venv/built
	"$(BIN)/pytest" tests/releases.py

poisoning: .venv/test-tools .venv/built .venv/fashion-mnist
	"$(BIN)/python" examples/fashion/compare.py

drift: .venv/test-tools .venv/built .venv/fashion-mnist
	"$(BIN)/python" examples/fashion/drift.py

epsilon: .venv/test-tools .venv/built .venv/fashion-mnist
	"$(BIN)/python" examples/fashion/epsilon.py

lines: .venv/test-tools .venv/built .venv/fashion-mnist
	"$(BIN)/python" examples/fashion/slow_lines.py

# Without a sanitizer, which would need a nightly Rust. The decoders have no unsafe code of their own.
fuzz:
	cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	cargo fuzz run --sanitizer none compressed -- -max_total_time=$(or $(SECONDS),300) -malloc_limit_mb=1

servers: | .venv/pyvenv.cfg
	@sh tests/install-servers.sh

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/demo-tools: requirements/demo.txt | .venv/pyvenv.cfg
	"$(BIN)/pip" install -q -r $<
	touch $@

.venv/test-tools: requirements/test.txt requirements/docs.txt requirements/oracles.txt .venv/demo-tools
	"$(BIN)/pip" install -q -r $<
	"$(BIN)/pip" install -q --no-deps --ignore-requires-python -r requirements/oracles.txt
	touch $@

.venv/docs-tools: requirements/docs.txt | .venv/pyvenv.cfg
	"$(BIN)/pip" install -q -r $<
	touch $@

# It lints and formats the dashboard's page. Pinned, since a new release brings new rules.
.venv/biome: | servers
	npm install --silent --no-save --no-audit --prefix .venv @biomejs/biome@2.6.12
	touch $@

.venv/bench-tools: requirements/bench.txt .venv/test-tools
	"$(BIN)/pip" install -q -r $<
	touch $@

.venv/built: $(SOURCES) .venv/demo-tools
	"$(BIN)/maturin" develop --release --locked
	"$(BIN)/python" -m compileall -q python
	touch $@

.venv/fashion-mnist: | .venv/pyvenv.cfg
	"$(BIN)/python" examples/fashion/fashion_mnist.py
	touch $@
