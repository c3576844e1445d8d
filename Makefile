PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLOORS ?= $(VENV)/floors
OLD_TRANSFORMERS ?= $(VENV)/old-transformers

.PHONY: setup demo test test-floors test-gpu lint

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

DEMO := $(VENV)/demo
TWO_RANKS := $(BIN)/python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2

# Records a script on one rank, passes it on two, and then finds a bug's line. That last check must exit with 1.
demo: setup
	$(BIN)/snap record --out $(DEMO) --force --calibrate fp32 -- $(BIN)/python examples/command/train.py
	$(BIN)/snap verify $(DEMO) -- $(TWO_RANKS) examples/command/train.py
	$(BIN)/snap verify $(DEMO) --html $(DEMO).html -- $(TWO_RANKS) examples/command/train.py --scale-queries; test $$? = 1

# Compiled first, since hundreds of processes import the source, and may be told to write no bytecode.
test: setup
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m 'not gpu' --numprocesses 2 --dist loadfile

# The oldest versions that gradsnap claims to work with, laid over the main environment.
$(FLOORS)/installed: $(VENV)/installed
	rm -rf $(FLOORS)
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $(FLOORS) $$($(BIN)/python tools/floors.py)
	touch $@

# Too old for the built-in models, but commands are checked under it. The others are what its Trainer imports.
$(OLD_TRANSFORMERS)/installed: $(VENV)/installed
	rm -rf $(OLD_TRANSFORMERS)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(OLD_TRANSFORMERS) 'transformers==4.57.*' \
	  'huggingface_hub==0.36.*' 'tokenizers==0.22.*' 'datasets==4.4.*' 'peft==0.17.*' 'accelerate==1.11.*'
	touch $@

# Without the pytest plug-ins that the main environment's newer packages declare.
test-floors: $(FLOORS)/installed $(OLD_TRANSFORMERS)/installed
	PYTHONPATH=src:tools:$(FLOORS) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/on_the_floors.py
	PYTHONPATH=$(CURDIR)/src:$(abspath $(OLD_TRANSFORMERS)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/on_old_transformers.py

# In the current environment, since Transformer Engine is built for one particular torch.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(PYTHON) -m pytest -m gpu -rs tests/gpu $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-cache
