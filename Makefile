PYTHON ?= python3
BIN := .venv/bin
INSTALLER ?= $(BIN)/python -m pip install --no-compile
INSTALL := $(INSTALLER) --quiet --constraint constraints.txt

# Packages are installed uncompiled. If Python could not keep what it compiles, each of the tests'
# many processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint format docs bench soak fuzz faults vllm test-vllm quick-vllm bench-vllm

demo: .venv/base
	$(BIN)/manifold demo $(ARGS)

# Many tests wait on a disk or a server, so three workers suit even two cores. They fill those,
# and torch's own threads would only spin against each other.
test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# The store's core in process, without servers, browsers, buckets, models or clusters.
QUICK := tests/test_public_surface.py tests/schemas tests/codecs tests/storage/test_models.py \
	tests/storage/test_names.py tests/health/test_erase.py tests/ingest/test_ingest.py \
	tests/ingest/test_transcripts.py tests/search/test_search.py tests/lineage/test_lineage.py \
	tests/recall/test_recall.py tests/runs/test_receipts.py
quick: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m "not slow" $(QUICK) $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The manual, as a site that opens from disk. A broken link or anchor fails the build.
docs: .venv/docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build $(ARGS)
	@echo "Open $(CURDIR)/site/index.html"

bench: .venv/dev
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/dev
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv/dev
	$(INSTALL) --editable '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(ARGS)

faults: .venv/dev
	$(BIN)/python -m tests.faults $(ARGS)

# A real vLLM with the plugin, on the CPU and in an environment of its own.
vllm: .venv-vllm/base
	plugins/vllm/cpu/serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --max-model-len 2048 $(ARGS)

test-vllm: .venv/dev .venv-vllm/latest/base
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/vllm_plugin/live $(ARGS)

# One tiny model on one server, with the model runner that a GPU uses.
quick-vllm: .venv/dev .venv-vllm/base
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/vllm_plugin/live/test_protocol.py -k v2 $(ARGS)

bench-vllm: .venv/dev .venv-vllm/base
	$(BIN)/python -m benchmarks.vllm

.venv-vllm/base: plugins/vllm/cpu/install plugins/vllm/cpu/requirements.txt plugins/vllm/pyproject.toml
	PYTHON=$(PYTHON) plugins/vllm/cpu/install
	@touch $@

.venv-vllm/latest/base: plugins/vllm/cpu/install-latest .venv-vllm/base
	plugins/vllm/cpu/install-latest
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Manifold needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/docs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[docs]'
	@touch $@ .venv/base

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev,docs,torch,embed,plot,ray,mcp]'
	@touch $@ .venv/base .venv/docs
