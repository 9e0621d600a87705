PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test lint bench

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpushard needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/gpushard demo

test: $(READY)
	$(BIN)/pytest --numprocesses 3

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs GNU time, GNU parallel and strace. One benchmark at a time, and all of them even after a miss.
BENCHMARKS := overhead scaling many_runs merge_time split_time inputs memory model_rate published_model stitching \
	chaos feeding precision frequency_speed deepsignal_calls
bench: $(READY)
	@status=0; for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status
