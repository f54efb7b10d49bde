# make engine [MODEL=granite] [TARGET=cpu | sm86,sm89] [PRECISION=int8] [OUTPUT=folder] [CALIBRATION_TEXT=file] [THREADS=n]
# make gate   [MODEL=granite] [TEXT=file] [BASELINE=report.json] [BUDGET=file.toml] [REPORT=folder]
# make test | test-thorough | test-gpu | lint
# make bench  [MODEL=granite] [PRECISION=int8,int4] [LLAMA_CPP=folder] [TEXT=file] [CALIBRATION_TEXT=file] [CHART=file.svg]
# make bench-gpu [LAYERS=16] [MINUTES=7.5]
# Every target sets up .venv first. But given a PYTHON, test-gpu, bench-gpu and TARGET=triton use it as it is.

MODEL ?= granite
PYTHON ?= python3

BIN := .venv/bin
INSTALLED := .venv/installed
FOLDERS := engines export gates pipeline runtime serving triton_ops

# Values reach the shell as environment variables, so spaces and quotes in a path stay text.
export MODEL TARGET PRECISION OUTPUT TEXT BASELINE BUDGET REPORT LAYERS MINUTES CALIBRATION_TEXT LLAMA_CPP CHART THREADS
CALIBRATION = $${CALIBRATION_TEXT:+--calibration-text "$$CALIBRATION_TEXT"}
BUILD = $(MOEFORGE) build "$$MODEL" $${TARGET:+--target "$$TARGET"} $${PRECISION:+--precision "$$PRECISION"} \
	$${BUDGET:+--budget "$$BUDGET"} $${OUTPUT:+--output "$$OUTPUT"} $${THREADS:+--threads "$$THREADS"} $(CALIBRATION)

ifeq ($(origin PYTHON),file)
GPU_SETUP := $(INSTALLED)
GPU_PYTHON := $(BIN)/python
else
GPU_SETUP := links
GPU_PYTHON := PYTHONPATH="$$PWD/build/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
endif
ifeq ($(GPU_SETUP) $(value TARGET),links triton)
SETUP := links
MOEFORGE := $(GPU_PYTHON) -c 'from moeforge.pipeline.cli import main; main()'
else
SETUP := $(INSTALLED)
MOEFORGE := $(BIN)/moeforge
endif
# By name, since collecting the other tests would import what a GPU machine may lack.
GPU_TESTS := tests/triton_ops tests/engines/test_triton_target.py tests/test_gpu_benchmark.py tests/runtime/test_gpu.py

.PHONY: engine gate test test-thorough test-gpu lint bench bench-gpu links

engine: $(SETUP)
	@$(BUILD)

# Gates once: as part of the build if the bundle is missing or out of date, and else by itself.
gate: $(SETUP)
	@$(BUILD) --report "$${REPORT:-reports}" $${TEXT:+--text "$$TEXT"} $${BASELINE:+--baseline "$$BASELINE"}

# One thread for each worker: two programs that each take every core slow each other tenfold.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-thorough: $(INSTALLED)
	$(BIN)/pytest -m thorough

test-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m pytest -m 'gpu and not thorough' -rs $(GPU_TESTS)

bench-gpu: $(GPU_SETUP)
	@$(GPU_PYTHON) -m benchmarks.gpu $${LAYERS:+--layers "$$LAYERS"} $${MINUTES:+--minutes "$$MINUTES"}

# Puts each folder at the path that it is imported by, for mypy and for running from a checkout.
links:
	@mkdir -p build/src/moeforge
	@$(foreach folder,$(FOLDERS),ln -sfn ../../../$(folder) build/src/moeforge/$(folder);)

lint: $(INSTALLED) links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/src $(BIN)/mypy -p moeforge -p benchmarks
	PYTHONPATH=build/src $(BIN)/lint-imports --no-logo --no-cache

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks.cpu "$$MODEL" $${PRECISION:+--precision "$$PRECISION"} $(CALIBRATION) \
		$${LLAMA_CPP:+--llama-cpp "$$LLAMA_CPP"} $${TEXT:+--text "$$TEXT"} $${CHART:+--chart "$$CHART"}

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@extras=$$($(BIN)/python -c 'from moeforge.engines.targets import extras; print(extras())') && \
	if [ -n "$$extras" ]; then $(BIN)/pip install --constraint constraints.txt --editable ".[$$extras]"; fi
	@touch $@
