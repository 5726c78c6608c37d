PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLOORS ?= .venv-floors
TORCH := torch==2.13.0

.PHONY: serve test test-floors lint

# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 8001"
serve: $(VENV)/.installed
	$(BIN)/inkstream serve $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The tests, on the lowest release that pyproject.toml allows of each run-time dependency.
test-floors: $(FLOORS)/.installed
	$(FLOORS)/bin/pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml clients/python/pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e '.[dev]' -e clients/python
	touch $@ $(VENV)/.installed

$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python -c "import tomllib; \
	needs = tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies']; \
	print(*(need.split(',')[0].replace('>=', '==') for need in needs), sep='\n')" \
		> $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install -r $(FLOORS)/floors.txt -e '.[dev]' -e clients/python
	touch $@
