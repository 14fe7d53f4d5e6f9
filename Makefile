# Each target sets up its own virtual environment under .venv, and again when pyproject.toml changes.
PYTHON ?= python$(shell cat .python-version)

.PHONY: demo test test-peers test-cuda-emulated gpu lint bench

demo: .venv/demo/ready
	.venv/demo/bin/python -m recipes.lenet --sample

test: .venv/test/ready
	.venv/test/bin/python -m pytest

test-peers: .venv/peers/ready
	.venv/peers/bin/python -m pytest tests/peers

test-cuda-emulated: .venv/cuda/ready
	CI=true .venv/cuda/bin/python -m pytest tests/emulator/prove_*.py tests/flowcore/test_cuda*.py

# On a real GPU, with the Python that is installed. PART is checks, suite, small, resnet or cifar.
PART ?= checks
gpu:
	python3 -m benchmarks.gpu $(PART)

lint: .venv/test/ready
	.venv/test/bin/ruff check
	.venv/test/bin/ruff format --check
	.venv/test/bin/mypy

bench: .venv/peers/ready
	.venv/peers/bin/python -m benchmarks $(CASE)

# The demo gets the CuPy that fits the NVIDIA driver, if there is one.
.venv/demo/ready: EXTRAS = $(shell $(PYTHON) flowcore/backends/cuda/install.py)
.venv/test/ready: EXTRAS = [test,lint]
.venv/cuda/ready: EXTRAS = [test,test-cuda]
.venv/peers/ready: EXTRAS = [test,peers]

.venv/%/ready: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv/$*
	.venv/$*/bin/python -m pip install --quiet --editable ".$(EXTRAS)"
	touch $@
