PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo quick test lint bench

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; v = sys.version_info[:2]; sys.exit(0 if (3, 11) <= v <= (3, 14) else \
		"gpushard needs Python 3.11 to 3.14, for which TensorFlow can be installed, and this " \
		"is %d.%d: name another, as in `make PYTHON=python3.12`." % v)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/gpushard demo

# More processes than cores, as many tests spend their time waiting.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal

quick: $(READY)
	$(PYTEST) -m 'not tensorflow' --ignore tests/end_to_end

test: $(READY)
	$(PYTEST)

# import-linter needs the four top folders as the one package that they are installed as.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	rm -rf build/layers && mkdir -p build/layers
	cp -r gpushard build/layers && cp -r splitter runner merger build/layers/gpushard
	cd build/layers && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

# Needs GNU time, GNU parallel, samtools and strace. One benchmark at a time, and all of them even after a miss.
BENCHMARKS := overhead scaling many_runs merge_time split_time inputs memory model_rate published_model stitching \
	tables bam_merge chaos feeding precision frequency_speed deepsignal_calls
bench: $(READY)
	@status=0; for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status
