BIN := .venv/bin

.PHONY: setup demo test test-cluster lint

setup:
	@infra/setup.sh

demo: setup
	@$(BIN)/crossfuse demo

test: setup
	$(BIN)/pytest

test-cluster: setup
	infra/test-cluster.sh $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
