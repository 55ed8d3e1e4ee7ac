PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
BIN := .venv/bin
PYTEST := pytest --numprocesses 2 --dist worksteal
GPU_TESTS := tests/engine/test_gpu_path.py tests/engine/test_generation.py tests/runs/test_on_gpu.py \
	tests/trainer/test_gradients.py tests/trainer/test_kernels.py
# The tests start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint docs bench gpu-check
.PHONY: test-browser test-public-data test-layouts test-install test-oldest test-newest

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
	$(BIN)/$(PYTEST)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python -m megatron_rl.config.reference > docs/config.md

# GSM8K names its training file as JSON Lines; without it the file comes from the hub.
bench: setup
	$(BIN)/python -m benchmarks.compare $(if $(GSM8K),--gsm8k $(GSM8K)) $(ARGS)

# Needs no network: the models and prompts are random.
gpu-check: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	TEST_ON_GPU=1 $(BIN)/pytest --numprocesses 8 --dist worksteal -k "not avx and not portable" $(GPU_TESTS)
	$(BIN)/python -m benchmarks.compare --random-model $(ARGS)

# Needs chromium and chromedriver.
test-browser: setup
	$(BIN)/pytest -m browser tests/report

# PUBLIC_DATA names a folder with gsm8k_train.jsonl, gsm8k_test.jsonl and math500_test.jsonl, and UPSTREAM_CONFIGS
# Megatron-LM's tests/functional_tests/test_cases/gpt.
test-public-data: setup
	$(BIN)/$(PYTEST) -m public_data

test-layouts: setup
	$(BIN)/$(PYTEST) -m all_layouts tests/runs

test-install: setup
	tests/install.sh

# Every lower bound in pyproject.toml, installed exactly. The Agents SDK and trl ask for newer versions than those,
# so the former is left out and the latter comes without its dependencies.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^ *"\([a-zA-Z-]*\)>=\([0-9.]*\)[^"]*",$$/\1==\2/p' pyproject.toml | sort -u > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --requirement .venv-oldest/oldest.txt --editable . accelerate build \
		hypothesis psutil pytest pytest-asyncio pytest-timeout pytest-xdist selenium "triton; sys_platform == 'linux'"
	.venv-oldest/bin/pip install --quiet --no-deps trl
	.venv-oldest/bin/$(PYTEST) --ignore tests/server/test_agents_sdk.py $(ARGS)

# The newest megatron-core needs Python 3.12.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --constraint constraints.txt --upgrade megatron-core --editable '.[test]'
	.venv-newest/bin/$(PYTEST) $(ARGS)
