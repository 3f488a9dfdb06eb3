# Each target makes its own virtual environment, and builds what this machine can run.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

driver := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]\+')
ifneq ($(driver),)
JAX ?= jax[$(shell [ $(driver) -ge 580 ] && echo cuda13 || echo cuda12)]
WORKERS ?= 4
else ifeq ($(wildcard /dev/kfd),)
export JAXKERNELS_BACKENDS ?= cpu
endif
JAX ?= jax
WORKERS ?= auto

native := CMakeLists.txt $(shell find cmake xla_ffi -type f)
configure = PATH="$(abspath $(BIN)):$$PATH" cmake -S . -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DPython_EXECUTABLE=$(abspath $(BIN))/python

.PHONY: demo test test-full bench lint cuda-check rocm-check emulator test-emulated

demo: $(VENV)/built
	$(BIN)/jaxkernels demo

test: $(VENV)/built
	$(BIN)/python -m pytest -n $(WORKERS) --maxprocesses 8

# Also the tests that need many gigabytes, and the kernels of the narrower instruction sets.
test-full: test
	$(BIN)/python -m pytest -m large
	JAXKERNELS_CPU_ISA=baseline JAX_PLATFORMS=cpu $(BIN)/python -m pytest -n $(WORKERS)
	JAXKERNELS_CPU_ISA=avx2 JAX_PLATFORMS=cpu $(BIN)/python -m pytest -n $(WORKERS)

bench: $(VENV)/built
	$(BIN)/python -m bench

lint: $(VENV)/built
	$(BIN)/pip install -q ruff==0.17.8 mypy==2.5.0 clang-format==23.1.5
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find xla_ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run -Werror

# Compiles, links and loads the CUDA back end, which needs nvcc but no GPU.
cuda-check: $(VENV)/built
	$(configure) -B build/cuda-check -DJAXKERNELS_BACKENDS=cuda -DCMAKE_CUDA_ARCHITECTURES='$(CUDA_CHECK)'
	$(BIN)/cmake --build build/cuda-check --target _cuda -j $$(nproc)
	PYTHONPATH=build/cuda-check $(BIN)/python -c 'import _cuda; print(*_cuda.ops)'
CUDA_CHECK ?= 80-real;90a-real

# The same for ROCm, which needs a HIP compiler but no GPU; then reads the code objects.
rocm-check: export HIPARCHS ?= gfx90a,gfx942
rocm-check: $(VENV)/built
	$(configure) -B build/rocm-check -DJAXKERNELS_BACKENDS=rocm
	$(BIN)/cmake --build build/rocm-check --target _rocm -j $$(nproc)
	PYTHONPATH=build/cuda-check JAX_PLATFORMS=cpu $(BIN)/python -m tests.check_rocm build/rocm-check

emulator: $(VENV)/built
	$(configure) -B build/emulator -DJAXKERNELS_BACKENDS=cpu -DJAXKERNELS_EMULATOR=ON
	$(BIN)/cmake --build build/emulator --target _emulator32 _emulator64_mutant -j $$(nproc)

# The op tests, with the GPU kernels running on the host at AMD's warp size and at NVIDIA's.
test-emulated: emulator
	JAXKERNELS_EMULATE=64 $(BIN)/python -m pytest -n $(WORKERS) $(op_tests)
	JAXKERNELS_EMULATE=32 $(BIN)/python -m pytest -n $(WORKERS) $(op_tests)
op_tests = --maxprocesses 8 --ignore tests/models --ignore tests/test_transformations.py

$(BIN)/cmake:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(JAX)' scikit-build-core nanobind ninja cmake

# Without isolation, a rebuild compiles only what has changed.
$(VENV)/built: $(BIN)/cmake pyproject.toml $(native)
	PATH="$(abspath $(BIN)):$$PATH" pip install -q --no-build-isolation -Cbuild-dir=$(VENV)/build -e '.[test]'
	touch $@
