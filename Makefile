# make engine [MODEL=granite] [TARGET=cpu | sm86,sm89] [PRECISION=int8] [OUTPUT=folder]
# make gate   [MODEL=granite] [TEXT=file] [BASELINE=report.json] [BUDGET=file.toml] [REPORT=folder]
# make test | test-thorough | test-gpu | lint | bench
# Every target sets up .venv first.

MODEL ?= granite
PYTHON ?= python3

BIN := .venv/bin
INSTALLED := .venv/installed
FOLDERS := engines export gates pipeline runtime serving triton_ops

# Values reach the shell as environment variables, so spaces and quotes in a path stay text.
export MODEL TARGET PRECISION OUTPUT TEXT BASELINE BUDGET REPORT
BUILD = $(BIN)/moeforge build "$$MODEL" $${TARGET:+--target "$$TARGET"} $${PRECISION:+--precision "$$PRECISION"} \
	$${BUDGET:+--budget "$$BUDGET"} $${OUTPUT:+--output "$$OUTPUT"}

.PHONY: engine gate test test-thorough test-gpu lint bench

engine: $(INSTALLED)
	@$(BUILD)

# Of one target. Builds first if the bundle is missing or out of date.
gate: $(INSTALLED)
	@case "$$TARGET" in *,*) echo "make gate takes one TARGET. Run it once for each." >&2; exit 2;; esac
	@bundle=$$($(BUILD) --quiet) && \
	$(BIN)/moeforge gate "$$bundle" --report "$${REPORT:-reports}" $${TEXT:+--text "$$TEXT"} \
		$${BASELINE:+--baseline "$$BASELINE"} $${BUDGET:+--budget "$$BUDGET"}

test: $(INSTALLED)
	$(BIN)/pytest

test-thorough: $(INSTALLED)
	$(BIN)/pytest -m thorough

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu -rs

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
	@extras=$$($(BIN)/python -c 'from moeforge.engines.targets import extras; print(extras())') && \
	if [ -n "$$extras" ]; then $(BIN)/pip install --constraint constraints.txt --editable ".[$$extras]"; fi
	@touch $@
