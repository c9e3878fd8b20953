PYTHON ?= python3
VENV ?= .venv
ENGINES := sglang-0.5.17 sglang-1.0.1 vllm-0.26.0
SANITIZED ?= tests/ops tests/fuzz
ARCHITECTURE_STEP ?= 1

# NEVE_PYTHON names an interpreter that has everything already, as in the flake's shells.
ifdef NEVE_PYTHON
RUN := $(NEVE_PYTHON) -m
RUFF := ruff
CLANG_FORMAT := clang-format
else
RUN := $(VENV)/bin/python -m
RUFF := $(RUN) ruff
CLANG_FORMAT := $(VENV)/bin/clang-format
with = $(VENV)/installed-$(1)
endif

PYTEST := $(RUN) pytest -q
# Those that Hopper can run beside its own.
OTHER_TIERS ?= portable turing blackwell blackwell-rtx
PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-gpu test-compile test-models test-versions test-plugins test-engines test-nix
.PHONY: compile-all memcheck synccheck soak lint lint-nix bench

demo: $(call with,cuda)
	$(RUN) neve demo

test: $(call with,test)
	$(PYTEST) $(PARALLEL)

test-gpu: $(call with,test)
	for tier in '' $(OTHER_TIERS); do \
		NEVE_TIER=$$tier $(PYTEST) $(PARALLEL) -m gpu --require=gpu --require=jax_gpu --require=nvcc || exit; \
	done

test-compile: $(call with,test)
	$(PYTEST) $(PARALLEL) -m "nvcc and not index" --require=nvcc

compile-all: $(call with,test)
	$(PYTEST) $(PARALLEL) -m all_variants --require=nvcc --all-variants

test-models: $(call with,test)
	$(PYTEST) -m model --require=model --architecture-step=$(ARCHITECTURE_STEP)

test-versions: $(call with,test)
	$(PYTEST) -m index --require=index --require=nvcc

test-plugins: build/engines-without-gpu/installed
	$(PYTEST) $(PARALLEL) tests/engines -m "engines and not gpu" --require=engines --engines=$(<D)

test-engines: $(call with,test) $(ENGINES:%=build/engines/%/installed)
	$(PYTEST) $(PARALLEL) tests/engines -m "engines and gpu" --require=engines --require=gpu --engines=build/engines

test-nix: $(call with,lint)
	$(PYTEST) tests/nix -m nix --require=nix

synccheck: export NVCC_APPEND_FLAGS = -DNEVE_FOR_SYNCCHECK
# Left to itself it makes room for too few barriers, and then ends the kernel. Even 1024 are too few.
synccheck: TOOL_OPTIONS = --num-cuda-barriers 4096

# Without torch's caching allocator each tensor is an allocation of its own; the padding keeps them apart.
memcheck synccheck: $(call with,test)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $@ --error-exitcode 1 --padding 4096 --launch-timeout 300 \
		--target-processes application-only --kernel-name kns=neve $(TOOL_OPTIONS) \
		$(PYTEST) $(SANITIZED) -m "gpu and not no_memcheck" --require=gpu --inputs-on-cpu

soak: $(call with,test)
	$(PYTEST) --numprocesses 3 -rP tests/transformers/test_soak.py --require=gpu --soak-seconds 240

lint: $(call with,lint)
	$(RUFF) check .
	$(RUFF) format --check .
	$(RUN) mypy
	find src examples -name '*.cu' -o -name '*.cuh' -o -name '*.h' | xargs $(CLANG_FORMAT) --dry-run --Werror

lint-nix:
	statix check --ignore .venv .
	deadnix --fail --exclude .venv .

bench: $(call with,cuda)
	$(RUN) neve bench
	$(RUN) scripts.performance_page

build/engines-without-gpu/installed: .ci/install-engines .ci/engines.txt | $(VENV)/installed-test
	rm -rf $(@D)
	.ci/install-engines $(abspath $(@D) $(VENV))
	touch $@

build/engines/%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install $(subst -,==,$*) --editable .
	touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-test: $(VENV)/installed-cuda
$(VENV)/installed-lint: $(VENV)/installed-test
$(VENV)/installed-%: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(RUN) pip install --constraint constraints.txt --editable '.[$*]'
	touch $@
