PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint test-oldest test-public-data bench gpu-check

setup: .venv/.test-installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.test-installed: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

demo: .venv/.installed
	$(BIN)/python train_rl.py examples/demo.yaml output_dir=runs/demo-$$(date +%Y%m%d-%H%M%S)

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every lower bound in pyproject.toml, installed exactly. The Agents SDK and trl ask for newer versions than those,
# so the former is left out and the latter comes without its dependencies.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^ *"\([a-zA-Z-]*\)>=\([0-9.]*\)[^"]*",$$/\1==\2/p' pyproject.toml | sort -u > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --requirement .venv-oldest/oldest.txt --editable . \
		accelerate hypothesis psutil pytest pytest-asyncio pytest-timeout "triton; sys_platform == 'linux'"
	.venv-oldest/bin/pip install --quiet --no-deps trl
	.venv-oldest/bin/pytest --ignore tests/server/test_agents_sdk.py $(ARGS)

# PUBLIC_DATA names a folder with gsm8k_train.jsonl, gsm8k_test.jsonl and math500_test.jsonl.
test-public-data: setup
	$(BIN)/pytest -m public_data

# GSM8K names its training file as JSON Lines; without it the file comes from the hub.
bench: setup
	$(BIN)/python -m benchmarks.compare $(if $(GSM8K),--gsm8k $(GSM8K)) $(ARGS)

# Needs no network: the models and prompts are random.
gpu-check: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(BIN)/pytest tests/engine/test_gpu_path.py tests/runs/test_on_gpu.py
	$(BIN)/python -m benchmarks.compare --random-model $(ARGS)
