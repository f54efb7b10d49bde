# make engine [MODEL=granite] [TARGET=cpu] [PRECISION=int8] [OUTPUT=folder]
# make test | lint | bench
# Every target sets up .venv first.

MODEL ?= granite
PYTHON ?= python3

BIN := .venv/bin
INSTALLED := .venv/installed
FOLDERS := engines export gates pipeline runtime

# Values reach the shell as environment variables, so spaces and quotes in a path stay text.
export MODEL TARGET PRECISION OUTPUT

.PHONY: engine test lint bench

engine: $(INSTALLED)
	@$(BIN)/moeforge build "$$MODEL" $${TARGET:+--target "$$TARGET"} \
		$${PRECISION:+--precision "$$PRECISION"} $${OUTPUT:+--output "$$OUTPUT"}

test: $(INSTALLED)
	$(BIN)/pytest

# mypy needs each folder at the path that it is imported by.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/src/moeforge
	@$(foreach folder,$(FOLDERS),ln -sfn ../../../$(folder) build/src/moeforge/$(folder);)
	MYPYPATH=build/src $(BIN)/mypy -p moeforge -p benchmarks

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks.against_transformers "$$MODEL" $${PRECISION:+--precision "$$PRECISION"}

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@
