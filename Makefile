# make                 build/tenon and build/libtenon.so
# make demo            compile, run and time a small model, or MODEL=path, on the best device
# make test            every test; those that need a GPU or NVRTC are skipped without it
# make test-gpu        only the tests that need a GPU
# make conformance     whole sweeps of operators and types on DEVICE; SWEEP holds further arguments
# make hunt            random graphs on DEVICE, against ONNX Runtime; HUNT holds further arguments
# make hunt-planted    show that the hunt catches faults planted in a copy of the passes
# make test-templates  the CUDA templates' tests, under compute-sanitizer's memcheck and racecheck
# make test-sanitized  the C tests and the command's, under ASan and UBSan
# make test-threads    eight threads on one engine, and the thread pool, under TSan
# make stress          a million calls, and each allocation failing in turn, on every device
# make test-python     the Python package's, with PyTorch, Ray and pip's installs as well
# make fuzz            libFuzzer on each reader of files, with Clang; FUZZ holds further arguments
# make lint            clang-format, clang-tidy, ruff and mypy; `make format` mends the layout
# make install         into PREFIX, under DESTDIR if that is set
#
# The tests make their own .venv, unless PYTHON names an interpreter that has the packages of
# tests/requirements.txt. TESTS holds arguments for pytest, and CMAKE_FLAGS those for a new BUILD.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
MAKEFLAGS += --no-print-directory

.PHONY: all demo test test-programs test-gpu test-templates test-python test-sanitized conformance \
	test-threads stress fuzz format install clean lint lint-format lint-python lint-tidy
.NOTPARALLEL:

CONFIGURED = $(BUILD)/compile_commands.json
GENERATOR = $(if $(wildcard $(BUILD)/CMakeCache.txt),,$(if $(shell command -v ninja),-G Ninja))

all: $(CONFIGURED)
	cmake --build $(BUILD) --parallel $(JOBS)

$(CONFIGURED):
	cmake -B $(BUILD) $(GENERATOR) $(CMAKE_FLAGS)

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf $(BUILD) $(BUILD)-sanitized $(BUILD)-threads $(BUILD)-fuzz

# ---- The demo ----

ifndef MODEL
MODEL = examples/demo.onnx
DEMO_FLAGS ?= --shape tokens:4x32
endif

demo: all
	$(BUILD)/tenon build "$(MODEL)" -o $(BUILD)/demo.tenon $(DEMO_FLAGS)
	$(BUILD)/tenon run $(BUILD)/demo.tenon
	$(BUILD)/tenon bench $(BUILD)/demo.tenon

# ---- Tests ----

ifndef PYTHON
PYTHON = .venv/bin/python
PYTHON_READY = .venv/installed
# A machine with a GPU often has the packages already, and may have no network.
GPU_PYTHON = $(shell python3 -c 'import pytest, xdist, onnx, onnxruntime' 2>/dev/null && echo python3)
endif

.venv/installed: tests/requirements.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

PYTEST_FLAGS = -q -n $(JOBS) --maxprocesses 8 --dist worksteal

test-programs: $(CONFIGURED)
	@sh cmake/fetch_cmocka.sh $(BUILD)
	cmake --build $(BUILD) --parallel $(JOBS) --target test_programs

test: test-programs $(PYTHON_READY)
	TENON_BUILD=$(BUILD) $(PYTHON) -m pytest $(PYTEST_FLAGS) --junitxml $(BUILD)/junit.xml $(TESTS)

# Programs that were built elsewhere and copied here are tested as they are.
BUILT_HERE = $(shell grep -sFx 'CMAKE_HOME_DIRECTORY:INTERNAL=$(CURDIR)' $(BUILD)/CMakeCache.txt)

test-gpu:
	$(if $(wildcard $(BUILD)/tenon),$(if $(BUILT_HERE),$(MAKE) all),$(MAKE) all)
	$(if $(GPU_PYTHON),,$(if $(PYTHON_READY),$(MAKE) $(PYTHON_READY)))
	TENON_BUILD=$(BUILD) TENON_REQUIRE_GPU=1 $(or $(GPU_PYTHON),$(PYTHON)) -m pytest \
		$(PYTEST_FLAGS) -m gpu $(TESTS)

DEVICE ?= cpu

conformance: all $(PYTHON_READY)
	TENON_BUILD=$(BUILD) PYTHONPATH=tests $(PYTHON) -m conformance $(DEVICE) $(SWEEP)

.PHONY: hunt hunt-planted

hunt: all $(PYTHON_READY)
	TENON_BUILD=$(BUILD) PYTHONPATH=tests:python $(PYTHON) -m hunt $(DEVICE) $(HUNT)

hunt-planted: all $(PYTHON_READY)
	TENON_BUILD=$(BUILD) PYTHONPATH=tests:python $(PYTHON) -m hunt.planted $(HUNT)

# These packages are several gigabytes, so `make test` skips what needs them.
test-python: test-programs $(PYTHON_READY)
	$(if $(PYTHON_READY),$(PYTHON) -m pip install --quiet torch 'ray[serve,data]')
	TENON_BUILD=$(BUILD) TENON_SLOW_TESTS=1 $(PYTHON) -m pytest -q $(or $(TESTS),tests/python)

TEMPLATE_TESTS = $(addprefix tests/test_,$(addsuffix .py,\
	cuda_addends cuda_attention cuda_bundles cuda_byproducts cuda_caches cuda_channels cuda_columns \
	cuda_course cuda_crosswise cuda_depthwise cuda_floats cuda_fp8_scores cuda_gates cuda_in_place cuda_lanes \
	cuda_matmul cuda_radix cuda_regimes cuda_rehearsal cuda_replay cuda_rows cuda_streaming \
	cuda_thin_windows cuda_transposing cuda_upright cuda_volumes integer_products late_sizes \
	low_precision ordering packed_weights quantized_attention quantized_fusion recurrent scatter \
	selection))
# These tune at large sizes, which the sanitizers would take too long over.
TEMPLATE_TESTS += -k "not (ends_safely or close_sizes or sizes_that_vary or long_reduction)"
COMPUTE_SANITIZER = compute-sanitizer --error-exitcode 9 --report-api-errors no \
	--log-file $(abspath $(BUILD))/sanitizer.%p.log

test-templates:
	for tool in memcheck racecheck; do \
		TENON_TEST_WRAPPER="$(COMPUTE_SANITIZER) --tool $$tool" \
			$(MAKE) test-gpu TESTS='$(TEMPLATE_TESTS)' || exit; \
	done

# NVRTC is slow under the sanitizers, so `make test` alone compiles for sm_80 and sm_86, and all of
# sm_89's candidates.
SANITIZED_TESTS = tests/test_unit.py tests/test_cases.py tests/cli tests/test_fuzz_targets.py \
	-k "not sm_80 and not sm_86 and not (absent and sm_89)"
SANITIZED_FLAGS = -DTENON_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS=-O1

test-sanitized:
	$(MAKE) test BUILD=$(BUILD)-sanitized TESTS='$(or $(TESTS),$(SANITIZED_TESTS))' \
		CMAKE_FLAGS='$(SANITIZED_FLAGS)'

fuzz: $(PYTHON_READY)
	cmake -B $(BUILD)-fuzz $(SANITIZED_FLAGS) -DTENON_FUZZ=ON -DCMAKE_C_COMPILER=clang
	cmake --build $(BUILD)-fuzz --parallel $(JOBS) --target fuzz_targets
	TENON_BUILD=$(BUILD)-fuzz PYTHONPATH=tests $(PYTHON) -m fuzz --jobs $(JOBS) $(FUZZ)

test-threads:
	TENON_FULL_STRESS=1 $(MAKE) test BUILD=$(BUILD)-threads \
		TESTS='tests/test_stress.py tests/test_unit.py -k "threads or store"' \
		CMAKE_FLAGS='-DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS="-O1 -fsanitize=thread"'

stress:
	TENON_FULL_STRESS=1 $(MAKE) test TESTS='tests/test_stress.py -rP $(TESTS)'

# ---- Linters ----

C_FILES = $(shell find include src tests examples $(wildcard python bench) -type f \
	-regex '.*\.\(c\|h\|cc\|cpp\|hpp\|cu\|cuh\)')
TIDIED_FILES = $(shell find src python tests/unit tests/twin tests/stress tests/fuzz \
	-name '*.c' -not -path '*/templates/*')
# CMake does not build these. bench/small_calls.c is left out: it needs ONNX Runtime's headers.
LOOSE_FILES = $(wildcard examples/*.c tests/plugins/*.c) bench/fma_peak.c
LOOSE_FLAGS = -Iinclude -march=native -DDRIVER='"libcuda.so.1"'

lint: lint-format lint-python lint-tidy

lint-format:
	@echo clang-format; clang-format --dry-run --Werror $(C_FILES)

# Configuring again lists any new source among the compile commands.
lint-tidy: $(CONFIGURED)
	@cmake $(BUILD) >/dev/null
	@echo clang-tidy; echo $(TIDIED_FILES) | \
		xargs -n 4 -P $(JOBS) clang-tidy --quiet -p $(BUILD) --extra-arg=-fno-caret-diagnostics
	@clang-tidy --quiet $(LOOSE_FILES) -- $(LOOSE_FLAGS) -fno-caret-diagnostics

lint-python: $(PYTHON_READY)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy $(wildcard python) bench examples .ci/summary.py

format: $(PYTHON_READY)
	@echo clang-format; clang-format -i $(C_FILES)
	$(PYTHON) -m ruff format .
