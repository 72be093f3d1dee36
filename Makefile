# Each target does its own set-up. Override these on the command line:
#
#   make train TEXT=book.txt ARGS="--steps 500"       your own text; options for the script, or for pytest
#   make train TORCH="torch==2.13.0 torch-npu"        other packages in place of the default torch
#   make train VENV=$HOME/envs/ascend                 an environment of yours, which keeps the torch it has
#   PYTHONPATH=tests/virtual_npu make train           on a virtual NPU, which needs no hardware
PYTHON = python3
VENV = .venv
TORCH =
TEXT =
ARGS =

DEFAULT_TORCH = torch==2.13.0
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip --disable-pip-version-check
# Another TORCH, or another clone that uses the same environment, installs again.
STAMP := $(VENV)/.hsdp-$(firstword $(shell echo '$(CURDIR) $(TORCH)' | cksum))

# Trainers on Ascend pin torch 2.10, the one release on which compat/dtensor_subclass.py patches DTensor.
OLDEST_VENV = .venv-2.10
OLDEST_PACKAGES = torch==2.10.0 transformers==4.57.1 pytest pytest-mock pytest-xdist
OLDEST_TESTS = \
	$(patsubst %,tests/tensor/test_%.py,operators reads writes conversions state_dicts stock_optimizers tensor_habits) \
	$(patsubst %,tests/runtime/test_%.py,torch_internals owners device_path overlap) \
	tests/runtime/test_setup.py::test_auto_finds_blocks_inside_torch_compile \
	tests/runtime/test_loops.py::test_on_two_ranks \
	$(patsubst %,tests/optim/test_optimizer_%.py,kernels main_params) \
	tests/optim/test_optimizer_training.py::test_each_elementwise_optimizer_matches_and_shows_dtensor_state

# Other people's programs, beside FSDP2. tests/programs/environments.py installs them with uv.
PROGRAMS_IN_CI = tests/programs/test_hugging_face.py \
	'tests/programs/test_llamafactory.py::test_a_job_gives_the_figures_and_weights_of_fsdp2[classic-lora]'

.PHONY: train test test-slow test-oldest test-programs test-programs-ci lint install install-dev

train: install
	$(BIN)/python examples/train.py $(if $(TEXT),--text "$(TEXT)") $(ARGS)

test: install-dev
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: install-dev
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

test-oldest:
	$(MAKE) install VENV=$(OLDEST_VENV) TORCH="$(OLDEST_PACKAGES)"
	$(OLDEST_VENV)/bin/python -m pytest -n 2 -m "not slow" $(OLDEST_TESTS) $(ARGS)

test-programs: install-dev
	$(BIN)/python -m pytest tests/programs $(ARGS)

test-programs-ci: install-dev
	$(BIN)/python -m pytest $(PROGRAMS_IN_CI) $(ARGS)

lint: install-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

install: $(STAMP)
install-dev: $(STAMP)-dev

# torch goes first, or pip would take the newest release to satisfy the package.
$(STAMP): pyproject.toml setup.py $(wildcard csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.hsdp-*
	$(if $(TORCH),$(PIP) install -q $(TORCH),$(PIP) show -q torch 2>/dev/null || $(PIP) install -q $(DEFAULT_TORCH))
	$(PIP) install -q -e .
	touch $@

$(STAMP)-dev: $(STAMP)
	$(PIP) install -q -e '.[dev]' uv
	$(PIP) install -q --no-deps liger-kernel  # its chunked losses run without triton, which is large
	touch $@
