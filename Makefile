BIN := .venv/bin
# Two files at a time. Threads that spin while they wait would slow the other file.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile

.PHONY: setup demo test test-long test-cluster test-replay test-gpu test-null-gpu lint

setup:
	@infra/setup.sh

demo: setup
	@$(BIN)/crossfuse demo

# For the kernels' tests alone: beside a CPU build of torch, it would only slow every import.
.venv/triton: | setup
	$(BIN)/python -m pip install -q --no-deps --target $@ triton==3.7.1

test: setup
	$(PYTEST)

test-long: setup .venv/triton
	$(PYTEST) --no-loadscope-reorder $(ARGS) tests/long

test-cluster: setup
	infra/test-cluster.sh $(ARGS)

test-replay: setup
	$(BIN)/pytest tests/replay $(ARGS)

test-gpu:
	infra/test-gpu.sh $(ARGS)

test-null-gpu: setup
	$(BIN)/python tests/null_gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
