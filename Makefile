# `make bench`, `make imdb` and `make test` set up all that they need, in .venv.
PYTHON ?= python3
# Without a GPU, pip takes a CPU build of this version wherever it is offered one.
TORCH ?= torch==2.13.0
# Test processes: a number, 0 for pytest's own, or `logical` for one a core. At most four start.
JOBS ?= logical
BIN := .venv/bin
COMMA := ,
INSTALL := $(BIN)/python -m pip install --quiet $(INSTALL_FLAGS)
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU' | grep -v '^0$$')

.PHONY: bench imdb test test-all lint sanitize

bench: .venv/.base
	$(BIN)/python -m bayes_kernels build $(if $(HAS_GPU),|| true)
	$(BIN)/python -m bayes_kernels bench --suite attention sinkhorn plans assignment layer gpu \
		--seconds 1 $(ARGS)

imdb: .venv/.imdb
	$(BIN)/python benchmarks/benchmark_transformer_comparison.py \
		$(if $(HAS_GPU),--device cuda) $(if $(DATA),--data "$(DATA)") $(ARGS)

test: SELECTION := -m "not slow" --cov
test test-all: .venv/.dev
	-$(BIN)/python -m bayes_kernels build
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -p no:benchmark \
		--numprocesses $(JOBS) --maxprocesses 4 --dist worksteal $(SELECTION) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache

# The wide baseline has AVX-512's tile shapes, so that they are tested on any CPU.
# The CUDA source has its sanitizer run in `make test-all`, beside its planted bugs.
sanitize:
	cmake -S . -B build/sanitize -DBK_SANITIZE=ON -DBK_WIDE_BASELINE=ON -DBK_CUDA=OFF
	cmake --build build/sanitize --parallel 2
	cd build/sanitize && ctest --output-on-failure --parallel 2

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml setup.py $(wildcard python/*.dist-info/entry_points.txt) | $(BIN)/python
	@echo "Installing PyTorch and bayes-kernels into .venv"
	$(INSTALL) "$(TORCH)"
ifneq ($(HAS_GPU),)
	@# A local version such as +cpu would win over the CUDA build; === matches the plain one alone.
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.version.cuda)" || \
		$(INSTALL) "$(subst ==,===,$(TORCH))"
endif
	$(INSTALL) --editable . scipy
	@touch $@

.venv/.imdb: .venv/.base
	$(INSTALL) --editable ".[imdb]"
	@touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --editable ".[dev,imdb$(if $(filter Linux,$(shell uname)),$(COMMA)triton)]"
	@touch $@
