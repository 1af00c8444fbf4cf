BIN := .venv/bin

.PHONY: setup demo test test-cluster test-replay lint

setup:
	@infra/setup.sh

demo: setup
	@$(BIN)/crossfuse demo

test: setup
	$(BIN)/pytest

test-cluster: setup
	infra/test-cluster.sh $(ARGS)

test-replay: setup
	$(BIN)/pytest tests/replay $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
