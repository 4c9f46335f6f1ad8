# `make demo` and `make test` do all of their own set-up, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
SYSTEM := scripts/install-system-packages.sh
CXX_FILES = $(shell find include src python/binding tests bench examples -name '*.h' -o -name '*.cpp' \
	-o -name '*.cu')
INSTALL := $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=build/python \
	-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON --editable

.PHONY: demo bench compare test test-oldest test-gpu sanitize lint format install install-dev

demo: install
	$(BIN)/splitcore demo

bench: install-dev
	$(BIN)/splitcore bench

# make compare REF=<commit> [ARGS="prefill decode --rounds 9"]
compare: install-dev
	$(BIN)/python bench/compare $(REF) $(ARGS)

test: install-dev test-release
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-oldest: install-dev
	OMP_WAIT_POLICY=passive scripts/test-oldest.sh

sanitize: test-sanitize

test-gpu:
	PYTHON=$(PYTHON) scripts/test-gpu.sh $(STEPS)

TEST_PACKAGES := g++ libgtest-dev libboost-context-dev
test-arm: TEST_PACKAGES := g++-aarch64-linux-gnu googletest qemu-user
test-arm: export CTEST_PARALLEL_LEVEL ?= $(shell nproc)
test-%:
	$(SYSTEM) cmake ninja-build $(TEST_PACKAGES)
	cmake --preset $*
	cmake --build build/$*
	ctest --test-dir build/$* --output-on-failure

lint: install-dev
	$(SYSTEM) clang-format clang-tidy libomp-dev libgtest-dev libboost-context-dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake --preset release
	run-clang-tidy -quiet -p build/release
	run-clang-tidy -quiet -p build/python python/binding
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
