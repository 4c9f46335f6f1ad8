# `make demo` and `make test` do all of their own set-up, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
SYSTEM := scripts/install-system-packages.sh
CXX_FILES = $(shell find include src python/binding tests bench examples -name '*.h' -o -name '*.cpp' \
	-o -name '*.cu')
INSTALL := $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/python --editable
PYTEST := $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile
TEST_PACKAGES := g++ libgtest-dev libboost-context-dev libbenchmark-dev
export CTEST_PARALLEL_LEVEL ?= $(shell nproc)

.PHONY: demo bench bench-kernels compare check test test-oldest test-vllm test-gpu sanitize lint format install install-dev

demo: install
	$(BIN)/splitcore demo

bench: install-dev
	$(BIN)/splitcore bench

# make bench-kernels [FILTER=avx2/decode]
bench-kernels:
	$(SYSTEM) cmake ninja-build $(TEST_PACKAGES)
	cmake --preset release
	cmake --build build/release --target kernel_bench
	build/release/bench/kernel_bench --benchmark_filter='$(FILTER)' --benchmark_counters_tabular \
		--benchmark_min_time=0.1

# make compare REF=<commit> [ARGS="prefill decode --rounds 9"]
compare: install-dev
	$(BIN)/python bench/compare $(or $(REF),$(error REF is missing; expected REF=<commit>)) $(ARGS)

# The quick loop: an incremental build, the C++ tests and the Python tests that need only NumPy.
check: install-dev test-release
	$(PYTEST) tests/python/core

test: install-dev test-release
	$(PYTEST)

test-oldest: install-dev
	scripts/test-oldest.sh

test-vllm: install-dev
	scripts/test-vllm.sh

sanitize: test-sanitize

test-gpu:
	PYTHON=$(PYTHON) scripts/test-gpu.sh $(STEPS)

# test-release, test-sanitize and test-arm build and run the C++ tests with the preset of that name.
test-arm: TEST_PACKAGES := g++-aarch64-linux-gnu googletest qemu-user
test-%:
	$(SYSTEM) cmake ninja-build $(TEST_PACKAGES)
	cmake --preset $*
	cmake --build build/$*
	ctest --test-dir build/$* --output-on-failure

lint: install-dev
	$(SYSTEM) clang-format clang-tidy libomp-dev $(TEST_PACKAGES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake --preset lint
	run-clang-tidy -quiet -p build/lint '^(?!.*/nanobind/)'
	clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -Iinclude

format: install-dev
	$(BIN)/ruff format
	clang-format -i $(CXX_FILES)

install: .venv/ready
	$(INSTALL) .

install-dev: .venv/ready
	$(SYSTEM) git qemu-user
	$(INSTALL) '.[dev]'

.venv/ready:
	$(SYSTEM) g++ cmake ninja-build python3-dev python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip scikit-build-core 'nanobind>=2.12,<4'
	touch $@
