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
# Without LLVM's optimisations of XLA's own code, the suite takes about half the time.
test test-core test-flax: export JAX_DISABLE_MOST_OPTIMIZATIONS ?= 1
endif
JAX ?= jax
WORKERS ?= auto
# OLDEST=1 installs the oldest libraries that the flax and models extras allow.
minimums = $(shell sed -n '/^flax = /,/^test = /p' pyproject.toml | grep -o '[a-z0-9_]*>=[0-9.]*')
pins = $(if $(OLDEST),$(subst >=,==,$(minimums)))

native := CMakeLists.txt $(shell find cmake xla_ffi -type f)
configure = PATH="$(abspath $(BIN)):$$PATH" cmake -S . -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DPython_EXECUTABLE=$(abspath $(BIN))/python

pytest = $(BIN)/python -m pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal
# Runs that differ only in their kernels share XLA's programs, which need not be fast.
cached = JAX_PLATFORMS=cpu JAX_COMPILATION_CACHE_DIR=$(abspath $(VENV))/programs$(programs) \
  JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 JAX_DISABLE_MOST_OPTIMIZATIONS=1
fuzz_tests = tests/ops/test_odd_shapes.py tests/ops/test_handlers.py tests/ops/test_hostile_values.py \
  tests/ops/test_attention_properties.py
# The tests of kernels, without those of the Python around them.
op_tests = tests/ops

.PHONY: demo test test-core test-flax bench lint wheel cuda-check rocm-check emulator test-emulated

demo: $(VENV)/built
	$(BIN)/jaxkernels demo

test: $(VENV)/built
	$(pytest)

# The two halves of the suite: the tests that need no Flax, and those that do.
flax_tests = tests/models tests/project/test_bench.py tests/project/test_package.py
flax_cases = in_an_nnx_layer or adding-a-model.md or attention.md or experts.md or flax.md or recurrent.md
test-core: $(VENV)/built
	$(pytest) $(addprefix --ignore ,$(flax_tests)) -k 'not ($(flax_cases))'

test-flax: $(VENV)/built
	$(pytest) $(flax_tests)
	$(pytest) $(addprefix --ignore ,$(flax_tests)) -k '$(flax_cases)'

bench: $(VENV)/built
	$(BIN)/python -m bench

lint: $(VENV)/built
	$(BIN)/pip install -q ruff==0.17.8 mypy==2.5.0 clang-format==23.1.5
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find xla_ffi tests -name '*.h' -o -name '*.cc' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run -Werror

# One wheel in dist/, for every supported Python and NVIDIA GPU. It needs nvcc and micromamba.
# sm_80's code runs on every sm_8x, and sm_100's on sm_103. Blackwell's is assembled from the PTX
# that later GPUs compile for themselves, which has FP8 conversions and none of Hopper's own kernels.
tools := $(abspath build/wheel/tools)
wheel: export JAXKERNELS_BACKENDS = cpu,cuda
wheel: export CUDAARCHS = 80-real;90a-real
wheel: export CUDAFLAGS = -gencode=arch=compute_90,code=[compute_90,sm_100,sm_120]
# With an old glibc and its own libstdc++, the wheel asks no more of a system than jaxlib does.
wheel: export CXX = $(tools)/bin/x86_64-conda-linux-gnu-g++
wheel: export CUDAHOSTCXX = $(CXX)
wheel: export LDFLAGS = -static-libstdc++ -Wl,--exclude-libs,ALL
wheel: $(tools)/bin/auditwheel
	rm -rf build/wheel/raw build/wheel/repaired
	PATH="$(tools)/bin:$$PATH" pip wheel -v --no-deps --no-build-isolation \
	  -Cbuild-dir=build/wheel/objects -w build/wheel/raw .
	PATH="$(tools)/bin:$$PATH" cuobjdump -sass -arch sm_90a build/wheel/objects/_cuda*.so > $(sass)
	grep -q LDGSTS $(sass) && ! grep -m1 '$(miscompiled_copy)' $(sass)
	rm $(sass)
	PATH="$(tools)/bin:$$PATH" auditwheel repair -w build/wheel/repaired build/wheel/raw/*.whl
	@size=$$(cat build/wheel/repaired/*.whl | wc -c); [ $$size -lt $(WHEEL_LIMIT) ] || \
	  { echo "The wheel has $$size bytes, and must have under $(WHEEL_LIMIT)"; exit 1; }
	mkdir -p dist && mv -v build/wheel/repaired/*.whl dist
WHEEL_LIMIT = 100000000
# See CopyReadOnceAsync in xla_ffi/gpu/async_copy.h.
miscompiled_copy = desc\[UR[0-9]*[13579]\]
sass = build/wheel/hopper.sass

$(tools)/bin/auditwheel: pyproject.toml | $(tools)
	$(tools)/bin/pip install -q $(shell grep -o 'jaxlib==[0-9.]*' pyproject.toml) \
	  scikit-build-core ninja cmake patchelf auditwheel
	touch $@

# The specs would make each module look for libraries in this folder.
$(tools):
	@command -v micromamba >/dev/null || { echo "wheel needs micromamba, for its C++ compiler"; exit 1; }
	micromamba create -y -q -p $@ -c conda-forge python=3.11 pip gxx_impl_linux-64=12 sysroot_linux-64=2.28 \
	  cuda-cuobjdump cuda-nvdisasm
	rm $@/lib/gcc/*/*/specs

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
test-emulated: programs = -emulated
test-emulated: emulator
	JAXKERNELS_EMULATE=64 JAXKERNELS_FIRST_SEED=3 $(cached) $(pytest) $(emulated_tests)
	JAXKERNELS_EMULATE=32 JAXKERNELS_FIRST_SEED=6 $(cached) $(pytest) $(emulated_tests)
emulated_tests = $(op_tests) tests/emulator tests/core/test_backends.py tests/core/test_sharding.py \
  tests/models/test_exact.py

# The slow checks. Each is a target of its own.
slow := test-large test-deep test-isas test-sanitized test-neon test-installs
.PHONY: test-full test-slow $(slow) test-cuda-sanitized proxy
.NOTPARALLEL:
test-full: test test-slow
test-slow: $(slow) $(if $(driver),test-cuda-sanitized)

need = @command -v $(1) >/dev/null || { echo "$@ needs $(1): install $(2)"; exit 1; }
ask = $$($(BIN)/python -c 'from jaxkernels._core import backends as b; print($(1))')

# Those that need many gigabytes, or download a model.
test-large: $(VENV)/built
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -m large

# The instruction sets narrower than the one that `make test` uses.
test-isas: $(VENV)/built
	for isa in $(call ask,*b.instruction_sets()[:-1]); do \
	  JAXKERNELS_CPU_ISA=$$isa $(cached) $(pytest) $(op_tests) || exit; done

# These three run the kernels in a process of their own: see tests/remote.
SANITIZE ?= address,undefined,float-cast-overflow
ISA ?= $(call ask,b.instruction_sets()[-1])
comma := ,
sanitized = build/$(subst $(comma),+,$(SANITIZE))
define run_sanitized
	$(configure) -B $(sanitized) $(remote) -DJAXKERNELS_SANITIZE=$(SANITIZE)
	$(BIN)/cmake --build $(sanitized) --target runner_$(ISA) -j $$(nproc)
	JAXKERNELS_RUNNER=$(sanitized)/runner_$(ISA) $(cached) $(pytest)
endef

test-sanitized: proxy
	$(run_sanitized) tests/remote $(op_tests)

# Five times as many random shapes, and new ones each time. A failure names its seed.
test-deep: export JAXKERNELS_SEEDS = 15
test-deep: export JAXKERNELS_FIRST_SEED ?= $(shell date +%s)
test-deep: proxy
	$(run_sanitized) $(fuzz_tests)

test-neon: proxy
	$(call need,aarch64-linux-gnu-g++,g++-aarch64-linux-gnu)
	$(call need,qemu-aarch64,qemu-user)
	$(configure) -B build/neon $(remote) -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	  -DCMAKE_EXE_LINKER_FLAGS=-static
	$(BIN)/cmake --build build/neon --target runner_baseline -j $$(nproc)
	JAXKERNELS_RUNNER='qemu-aarch64 build/neon/runner_baseline' $(cached) $(pytest) $(op_tests)

remote = -DJAXKERNELS_BACKENDS=cpu -DJAXKERNELS_REMOTE=ON
proxy: $(VENV)/built
	$(configure) -B build/proxy $(remote)
	$(BIN)/cmake --build build/proxy --target _proxy -j $$(nproc)

# An op or so to a process, as compute-sanitizer itself may crash in a long one. Without XLA's own
# allocator, every argument and result is an allocation whose bounds it knows.
sanitizer = XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --kernel-name kns=N2jk \
  --target-processes application-only --report-api-errors no --error-exitcode 1
define run_in_sanitizer
	$(BIN)/python -m pytest -q --collect-only $(2) > $(VENV)/sanitized-tests
	grep :: $(VENV)/sanitized-tests | sort -t[ -k2 | xargs -d '\n' -n 4 -P $$(nproc) sh -c \
	  '$(sanitizer) --tool $(1) $(BIN)/python -m pytest -q "$$@" || { echo "FAILED ($$?): $$*"; exit 1; }' sh
endef
test-cuda-sanitized: $(VENV)/built
	$(call need,compute-sanitizer,the CUDA toolkit)
	$(call run_in_sanitizer,memcheck,$(fuzz_tests))
	$(call run_in_sanitizer,racecheck,tests/ops/test_attention_properties.py -k test_the_kernels)

# From the sdist, a wheel and the last commit, each into a clean environment.
test-installs:
	$(PYTHON) tests/check_installs.py

# Flax's limit applies from the start: a downgrade would leave the build and a GPU plugin too new.
$(BIN)/cmake:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(JAX)' $(shell grep -o '"jax<[0-9.]*"' pyproject.toml) \
	  scikit-build-core ninja cmake

# Without isolation, a rebuild compiles only what has changed.
$(VENV)/built: $(BIN)/cmake pyproject.toml $(native)
	PATH="$(abspath $(BIN)):$$PATH" pip install -q --no-build-isolation -Cbuild-dir=$(VENV)/build -e '.[test]' $(pins)
	touch $@
