# make run | test | test-all | lint | gpu-check | h100 | setup | baselines.
# PYTHON, VENV, BASELINES, H100 and CUDA may be overridden; ARGS is passed on to the command.
VENV ?= .venv
BIN := $(VENV)/bin
# PyTorch has an environment of its own. Beside JAX for CUDA, each would overwrite the other's cuDNN.
BASELINES ?= .venv-baselines
H100 ?= .venv-h100
# Python 3.12 and later get a newer, faster JAX. PYENV_VERSION makes pyenv's shims answer, and is harmless elsewhere.
PYTHON ?= $(shell for v in 3.12 3.13 3 3.11; do \
	PYENV_VERSION=$$v python$$v -c 'import sys, venv; assert sys.version_info >= (3, 11); print(sys.executable)' \
	2>/dev/null && break; done)
# CUDA=1 installs for NVIDIA GPUs, even on a machine that has none. By default the driver decides.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1)
GPU := $(filter 1,$(CUDA))
READY := $(VENV)/.installed$(if $(GPU),-cuda)

.PHONY: run test test-all lint gpu-check h100 setup baselines

run: $(READY)
	$(BIN)/python -m vlp_jax.main --config=configs/pretrain.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing. It uses the environments of `make setup baselines` if they exist, and otherwise python3.
gpu-check:
	$(or $(wildcard $(BIN)/python),python3) -m benchmarks.gpu $(addprefix --torch-python=,$(wildcard $(BASELINES)/bin/python)) $(ARGS)

# Estimates a step on an H100, with no GPU. XLA's compiler for GPUs gets an environment of its own.
h100: $(H100)/.installed
	$(H100)/bin/python -m benchmarks.h100 $(or $(ARGS),pretrain)

baselines: $(BASELINES)/.installed-bench

setup: $(READY)

$(READY): pyproject.toml
	@test -x $(BIN)/python || test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/python"; exit 2; }
	test -x $(BIN)/python || "$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev$(GPU:1=,cuda)]'
	touch $(VENV)/.installed $@

$(BASELINES)/.installed-bench: pyproject.toml
	@test -x $(BASELINES)/bin/python || test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed: make PYTHON=/path/to/python"; exit 2; }
	test -x $(BASELINES)/bin/python || "$(PYTHON)" -m venv $(BASELINES)
	$(BASELINES)/bin/python -m pip install --quiet --editable '.[bench]'
	touch $@

$(H100)/.installed: pyproject.toml
	@test -x $(H100)/bin/python || test -n "$(PYTHON)" || { echo "Python 3.12 or later is needed: make PYTHON=/path/to/python"; exit 2; }
	test -x $(H100)/bin/python || "$(PYTHON)" -m venv $(H100)
	$(H100)/bin/python -m pip install --quiet --editable '.[h100]'
	touch $@
