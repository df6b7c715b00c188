PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow test-all test-schedules test-vllm test-fastdeploy test-agents test-skyrl test-gpu lint bench install

run: install
	@exec $(BIN)/python launch.py $(ARGS)

# A file's tests share deployments, so they stay together. tests/conftest.py orders the files.
# Tests often wait for a timeout, so it takes four workers to keep two cores busy.
PARALLEL := -n 4 --dist loadfile --no-loadscope-reorder

# ARGS makes it one plain run of pytest with those arguments.
test: .venv/installed-dev
	$(BIN)/python -m pytest $(or $(ARGS),-m 'not slow and not alone' $(PARALLEL))

test-slow: SELECTED := slow and not alone
test-all: SELECTED := not alone
test-slow test-all: .venv/installed-dev
	$(BIN)/python -m pytest -m '$(SELECTED)' $(PARALLEL)
	$(BIN)/python -m pytest -m alone

# `test` always simulates the same schedules of faults. These are new ones at each run.
SCHEDULES ?= 10000
test-schedules: .venv/installed-dev
	NEW_SCHEDULES=$(SCHEDULES) $(BIN)/python -m pytest --timeout 0 tests/simulation/test_schedules.py

# The tests that `test-all` runs on llama-server, and more. ENGINE_BIN names the program. Without it, `test-vllm`
# installs vLLM's CPU build in build/vllm.
test-vllm: ENGINE_BIN ?= build/vllm/bin/vllm
test-vllm: $(if $(ENGINE_BIN),,build/vllm/installed)
test-vllm test-fastdeploy: .venv/installed-dev
	TEST_ENGINE=$(@:test-%=%) TEST_ENGINE_BIN=$(ENGINE_BIN) $(BIN)/python -m pytest tests/external/real $(ARGS)

build/vllm/installed: tests/external/real/vllm_on_cpu/install.py
	$(PYTHON) -m venv build/vllm
	build/vllm/bin/python $<
	touch $@

# The real coding agents, in a network namespace that has only loopback. It needs npm, root and llama-server.
AGENTS := @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4 opencode-ai@1.19.5
test-agents: .venv/installed-dev
	npm install --prefix build/agents --save-exact --no-package-lock --no-audit --no-fund $(AGENTS)
	$(BIN)/python -m pytest tests/agents/real_agents.py $(ARGS)

# SkyRL's real client, which needs Python 3.12. With ENGINE_BIN, it also runs against that vLLM.
PYTHON_3_12 ?= python3.12
test-skyrl: .venv/installed-dev build/skyrl/installed
	TEST_VLLM=$(ENGINE_BIN) $(BIN)/python -m pytest tests/weights/real_skyrl.py $(ARGS)

build/skyrl/installed:
	$(PYTHON_3_12) -m venv build/skyrl
	build/skyrl/bin/pip install --quiet skyrl==0.4.0 torch aiohttp loguru orjson pybase64
	touch $@

# It installs nothing, so it needs no network. Without a .venv, PYTHON must have our dependencies but for Paddle.
TORCH_PYTHON ?= $(PYTHON)
test-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu.check --torch-python $(TORCH_PYTHON) $(ARGS)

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

.venv/installed: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
