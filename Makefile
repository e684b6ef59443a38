PYTHON ?= python3
VENV ?= .venv
# PyTorch and the other peers are large, so they get an environment of their own.
PEERS ?= .venv-peers

.PHONY: demo test test-peers test-large bench

demo: $(VENV)/.installed-demo
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/pytest -n 2 $(ARGS)

# It also needs micromamba, and the system's packages that .ci/run lists.
test-peers: $(PEERS)/.installed-peers .toolchains/.unpacked
	$(PEERS)/bin/pytest -n 2 -m peers $(ARGS)

test-large: $(PEERS)/.installed-peers $(PEERS)/applications/.installed .toolchains/.unpacked
	$(PEERS)/bin/pytest -m large $(ARGS)

bench: $(PEERS)/.installed-peers
	$(PEERS)/bin/python -m benchmarks $(ARGS)

.toolchains/.unpacked: tests/support/toolchains.sh
	rm -rf $(@D)
	$< $(@D)
	touch $@

$(PEERS)/applications/.installed: tests/support/applications/requirements.txt | $(PEERS)/.installed-peers
	rm -rf $(@D)
	$(PEERS)/bin/pip install -q --no-deps --target $(@D) -r $<
	touch $@

$(VENV)/.installed-demo: EXTRAS = demo
$(VENV)/.installed-dev: EXTRAS = dev
$(PEERS)/.installed-peers: EXTRAS = dev,peers

# The `cpu` extra exists only for some systems. Where that leaves no driver, `anydnn devices` names
# the system package to install.
$(VENV)/.installed-demo $(VENV)/.installed-dev $(PEERS)/.installed-peers: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[cpu,$(EXTRAS)]" || $(@D)/bin/pip install -q -e ".[$(EXTRAS)]"
	$(@D)/bin/anydnn devices
	touch $@
