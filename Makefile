PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-vllm test-fastdeploy lint bench install

run: install
	@exec $(BIN)/python launch.py $(ARGS)

# A file's tests share deployments, so they stay together and in order. ARGS makes it one plain run.
test: .venv/installed-dev
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest -m 'not alone' -n 2 --dist loadfile
	$(BIN)/python -m pytest -m alone
endif

# The suite that `test` runs on llama-server. ENGINE_BIN names the program, if that is not on PATH.
test-vllm test-fastdeploy: .venv/installed-dev
	TEST_ENGINE=$(@:test-%=%) TEST_ENGINE_BIN=$(ENGINE_BIN) $(BIN)/python -m pytest tests/external/test_real_engines.py $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.peers $(ARGS); peers=$$?; $(BIN)/python -m benchmarks.gateway && exit $$peers

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
