PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SERVERS ?= vllm sglang
SERVER_VENVS ?= .venv-servers

.PHONY: demo test test-servers lint bundle

demo: $(INSTALLED)
	$(BIN)/dsv4-cute demo

# One thread each, or the processes' thread pools would fight for the same cores.
# Files go in their own order, so that tests/compile, the longest by far, starts early.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# Each server runs in an environment of its own, $(SERVER_VENVS)/NAME, which is made if it is missing.
test-servers: $(SERVERS:%=$(SERVER_VENVS)/%/.installed)
	set -e; for server in $(SERVERS); do \
		PYTHONPATH=$(CURDIR)/src OMP_NUM_THREADS=1 $(SERVER_VENVS)/$$server/bin/python -m pytest tests/servers/$$server $(ARGS); \
	done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bundle: $(INSTALLED)
	$(BIN)/python -m tools.bundle $(ARGS)

# torch comes first and pinned, or pip would take the newest that the package admits.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

$(SERVER_VENVS)/%/.installed: pyproject.toml tests/servers/install.py
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet packaging
	$(@D)/bin/python tests/servers/install.py $*
	touch $@
