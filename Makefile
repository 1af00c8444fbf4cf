BIN := .venv/bin

.PHONY: setup demo test lint

setup:
	@infra/setup.sh

demo: setup
	@$(BIN)/crossfuse demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
