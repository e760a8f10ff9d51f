PYTHON ?= python3
FUZZ_SECONDS ?= 600
MUTANTS ?= 300
SEED ?= 0
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
VOCABULARY := .venv/vocabulary/o200k_base.tiktoken
GRPC := middleware/harmony_sse/grpc

.PHONY: demo test lint bench bench-engines picture fuzz corpus soak mutants stubs test-engines test-clients test-install

demo: .venv/.server
	$(BIN)/harmony-sse demo

test: $(VOCABULARY)
	$(BIN)/python -m pytest -n 2

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

stubs: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -I $(GRPC) --include_imports --descriptor_set_out=$(GRPC)/service.binpb service.proto

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.server: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -c constraints.txt -e ".[server]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install -c constraints.txt -e ".[dev]"
	touch $@ .venv/.server

$(VOCABULARY): | .venv/.dev
	$(BIN)/python tests/support/vocabulary.py $(@D)

# Dynamo 0.9.1 listens on the machine's own address, so it runs where there is nothing but loopback.
test-engines: $(VOCABULARY)
	$(BIN)/python -c "from tests.support.rigs import installed; installed('dynamo-0.9.1')"
	$(BIN)/python -m pytest tests/engines -s --timeout 1200 -k "not NoTap"
	sh tests/engines/rigs/common/loopback.sh $(BIN)/python -m pytest tests/engines -s --timeout 1200 -k NoTap

# The agents may contact outside addresses, so they too are installed first and run with nothing but loopback.
test-clients: $(VOCABULARY)
	$(BIN)/python -m tests.clients.recipes
	$(BIN)/python -m pytest tests/clients/test_clients.py -s --timeout 1200
	sh tests/engines/rigs/common/loopback.sh $(BIN)/python -m pytest tests/clients/recipes -s --timeout 1200

test-install: $(VOCABULARY)
	$(BIN)/python -m pytest tests/install -s --timeout 600

corpus: $(VOCABULARY)
	$(BIN)/python -m tests.stress.corpus
	$(BIN)/python -m tests.stress.real_texts

soak: $(VOCABULARY)
	$(BIN)/python -m tests.stress.scaling
	$(BIN)/python -m tests.stress.pauses
	$(BIN)/python -m tests.stress.soak

mutants: $(VOCABULARY)
	$(PIP) install -c constraints.txt mutmut
	$(BIN)/python -m tests.stress.mutants $(MUTANTS) $(SEED)

fuzz: $(VOCABULARY)
	$(PIP) install -c constraints.txt atheris
	for target in sse ndjson parser request responses messages ollama; do $(BIN)/python -m tests.fuzz $$target $(FUZZ_SECONDS) || exit; done

bench: $(VOCABULARY)
	$(PIP) install -c constraints.txt matplotlib
	$(BIN)/python -m benchmarks

bench-engines: $(VOCABULARY)
	$(BIN)/python -m benchmarks.engines

picture: .venv/.server
	$(BIN)/python docs/draw_demo.py
