PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-torch test-gpu test-system test-cluster bench-gpu lint

demo: .venv/.package  ## Train a small GPT with 4 workers
	$(BIN)/gossipjob run --workers 4 -m gossipjob.examples.gpt

test: .venv/.tools  ## All that needs no root
	$(BIN)/pytest
	$(BIN)/pytest tests/frameworks

test-torch: TORCH ?= 2.11.0
test-torch:  ## The worker's tests on another torch, by default the oldest allowed
	$(PYTHON) -m venv .venv/torch-$(TORCH)
	.venv/torch-$(TORCH)/bin/pip install --quiet torch==$(TORCH) --editable '.[dev,report]'
	.venv/torch-$(TORCH)/bin/pytest tests/worker

test-gpu: .venv/.tools  ## The tests that skip without CUDA
	$(BIN)/pytest -m gpu

test-system: .venv/.tools  ## Partitions, slow links, S3, a full disk and installing; needs root, iproute2 and weed
	$(BIN)/pytest tests/system

test-cluster: .venv/.tools  ## On a real Kubernetes; see docs/kubernetes.md
	tests/cluster/run

bench-gpu: .venv/.package  ## What gossip costs a step on a GPU
	$(BIN)/python -m bench.gpu

lint: .venv/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

.venv/.tools: .venv/.package
	$(INSTALL) '.[bench,dev,huggingface,lightning,operator,report,s3]'
	@touch $@
