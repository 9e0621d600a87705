PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo docs quick test lint bench bench-gpu gpu-wheels one-package onnx-card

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

docs: $(READY)
	$(BIN)/python -P docs/generate.py

# More processes than cores, as many tests spend their time waiting.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal

quick: $(READY)
	$(PYTEST) --ignore tests/end_to_end --ignore tests/models --ignore tests/training \
		-m 'not (slow or processes or public_data or tensorflow or torch)'

test: $(READY)
	$(PYTEST)

# onnxruntime-gpu has the same module as onnxruntime, so the tests keep it in a folder of its own.
onnx-card: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/onnxruntime-gpu \
		$(subst onnxruntime,onnxruntime-gpu,$(shell grep '^onnxruntime==' constraints.txt))

# The four top folders, as the one package that they are installed as.
one-package:
	rm -rf build/package && mkdir -p build/package
	cp -r gpushard build/package && cp -r splitter runner merger build/package/gpushard
	@# A run records gpushard's version, which it reads from the package's metadata.
	mkdir build/package/gpushard.dist-info
	{ echo 'Name: gpushard'; sed -n 's/^version = "\(.*\)"$$/Version: \1/p' pyproject.toml; } \
		> build/package/gpushard.dist-info/METADATA

lint: $(READY) one-package
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd build/package && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml
	@if command -v actionlint >/dev/null; then actionlint .github/workflows/*.yml; \
		else echo "actionlint is not installed, so the GitHub workflow was not checked."; fi

# Needs GNU time, GNU parallel, espeak-ng, samtools and strace.
# One benchmark at a time, and all of them even after a miss.
BENCHMARKS := overhead scaling many_runs merge_time split_time inputs memory model_rate published_model \
	exported_models stitching spans interpreter forecast samples care tiff_tiles training \
	tables table_growth bam_merge chaos chaos_samples feeding busy_card recipes signal_costs precision frequency_speed deepsignal_calls \
	methylation object_storage report_costs
bench: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt 'torch>=2.9' \
		onnxscript sentence-transformers soundfile pytorch-lightning accelerate
	@status=0; for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

# For a GPU host's own Python, which has PyTorch and NumPy. Nothing is installed into it, and no
# network is used: what else it lacks comes from wheels/, which `make gpu-wheels` fills beforehand.
GPU_NEEDS := click filelock isal nvidia-ml-py pyarrow pysimdjson rich markdown-it-py mdurl pygments xxhash
GPU_PYTHON ?= 3.12

gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_x86_64 \
		--platform manylinux2014_x86_64 --dest wheels $(GPU_NEEDS)

bench-gpu: one-package
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps \
		--target build/package wheels/*.whl)
	PYTHONPATH="$(CURDIR)/build/package$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/gpu.py $(ARGS)
