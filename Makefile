# Every target sets up what it needs in .venv. See docs/development.md.
PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

NATIVE := CMakeLists.txt $(shell find csrc -type f)
CXX_FILES := $(shell find benchmarks csrc tests src -name '*.h' -o -name '*.cpp' -o -name '*.cuh')
# One build folder serves the editable install and the wheel, so the kernels compile once.
BUILD := --no-build-isolation --config-settings=build-dir=build/native
WERROR := --config-settings=cmake.define.KVPACK_WERROR=ON
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
LLAMA_HOME := KVPACK_CACHE_DIR=$(CURDIR)/build/cache
LLAMA_PYTEST := $(LLAMA_HOME) KVPACK_TEST_LLAMA=1 $(BIN)/pytest tests/llama_integration
VLLM_PYTEST := .venv-vllm/bin/python -m pytest tests/vllm_integration/engine
# Compiling SGLang anew in each of its processes would take longer than the tests.
SGLANG_PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venv-sglang/bin/python -m pytest tests/sglang_integration/engine

.PHONY: run test test-all test-vllm test-vllm-short test-gpu gpu-budget test-package compile-kernels bench
.PHONY: lint format wheel clean emulators gpu-tools vllm test-sglang test-sglang-short sglang test-llama test-llama-short llama

run: .venv/.installed
	$(BIN)/kvpack generate $(MODEL) --kv-cache-dtype mix4 --max-new-tokens 120 \
		--prompt-file src/kvpack/measuring/texts/held_out.txt --prompt "What is the last passage about?"

test: lint emulators gpu-tools
	$(PYTEST) -m "not slow"

test-all: lint emulators gpu-tools
	$(PYTEST)

test-llama: llama
	$(LLAMA_PYTEST) -s

test-llama-short: llama
	$(LLAMA_PYTEST) -m "not slow"

test-vllm: vllm
	OMP_NUM_THREADS=1 $(VLLM_PYTEST) -s

test-vllm-short: vllm
	OMP_NUM_THREADS=1 $(VLLM_PYTEST) -m "not slow"

test-sglang: sglang
	$(SGLANG_PYTEST) -s

test-sglang-short: sglang
	$(SGLANG_PYTEST) -m "not slow"

# Uses the torch and triton that $(PYTHON) already has, and builds nothing.
test-gpu:
	$(PYTHON) scripts/gpu_report.py

gpu-budget: .venv/.installed gpu-tools
	@$(BIN)/python scripts/gpu_budget.py

gpu-tools: .venv/.tools
	@[ "$$(uname -s)" != Linux ] || $(BIN)/python scripts/gpu_tools.py

compile-kernels: .venv/.installed gpu-tools
	$(BIN)/python scripts/compile_kernels.py

bench: export KVPACK_CACHE_DIR := $(CURDIR)/build/cache
bench: llama
	$(BIN)/python benchmarks/in_llama_cpp.py
	$(BIN)/python benchmarks/decode.py --plot build/speed.png
	$(BIN)/python benchmarks/layer.py
	$(BIN)/python benchmarks/latent.py
	$(BIN)/python benchmarks/whole_model.py $(MODEL)
	$(BIN)/kvpack bench $(MODEL) --dtype float32 --threads 2 --rounds 25
	$(BIN)/kvpack bench $(MODEL) --dtype float32 --threads 2 --context 4000 --beams 4

test-package: .venv/.tools
	scripts/check_packages.sh

lint: .venv/.checked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/.tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

wheel: .venv/.installed
	rm -rf build/wheel
	$(BIN)/pip wheel --quiet --no-deps $(BUILD) --wheel-dir build/wheel .

clean:
	rm -rf build dist .venv .venv-*

emulators: .venv/.checked
	PYTHONPATH=tests $(BIN)/python -m support.replay

llama: .venv/.checked
	$(LLAMA_HOME) $(BIN)/kvpack install llama.cpp

vllm: wheel
	PYTHON=$(PYTHON) scripts/setup_vllm.sh build/wheel/*.whl

sglang: wheel
	PYTHON=$(PYTHON) scripts/setup_sglang.sh build/wheel/*.whl

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("transformers needs Python 3.11 or newer. Use: make PYTHON=python3.11 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv

.venv/.builder: requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c requirements-dev.txt torch scikit-build-core cmake ninja
	touch $@

.venv/.tools: .venv/.builder
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/.installed: .venv/.builder pyproject.toml $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet -c requirements-dev.txt $(BUILD) -e ".[transformers]"
	touch $@

# As .installed, but a compiler warning is an error.
.venv/.checked: .venv/.tools pyproject.toml $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet $(BUILD) $(WERROR) -e .
	touch .venv/.installed $@
