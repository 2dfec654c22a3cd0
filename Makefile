PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The install compiles nothing, so without stored bytecode every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo study bench gpu-check test test-all test-long test-pretrained test-lmms-eval test-ecosystem kills lint

demo: $(READY)
	PYTHON=$(BIN)/python bash recipes/demo.sh out/demo

study: $(READY)
	PYTHON=$(BIN)/python bash recipes/study.sh

bench: $(READY)
	$(BIN)/python -m bench.run

# Uses .venv if it is there, and otherwise the environment of $(PYTHON) as it is. It installs and downloads nothing.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m bench.gpu_check $(FLAGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile

# The tests that `make test` leaves out: whole runs, ZeRO-2, kills, kernel compilation, packaging, and the real models.
test-all: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "(slow or pretrained) and not long"

# The tests for which CI has no time. docs/changing.md lists them.
test-long: $(READY)
	$(BIN)/python -m pytest -n 2 -m long

# Downloads SmolVLM and DINOv2, checks the adapter on them, and runs the demo at its smallest.
test-pretrained: $(READY)
	$(BIN)/python -m pytest -m pretrained

# Installs topofuse with the real lmms-eval, in an environment of their own, and runs local tasks through the plug-in.
test-lmms-eval:
	$(PYTHON) -m venv out/lmms-eval
	out/lmms-eval/bin/python -m pip install --no-compile ".[lmms-eval]" pytest
	out/lmms-eval/bin/python -m pytest -m lmms_eval tests/test_lmms_eval.py
	out/lmms-eval/bin/python -m pytest tests/test_media.py

# Installs topofuse with TRL and the server of transformers, in an environment of their own, and gives them merged models.
test-ecosystem:
	$(PYTHON) -m venv out/ecosystem
	out/ecosystem/bin/python -m pip install --no-compile ".[serve,trl]" pytest
	out/ecosystem/bin/python -m pytest -m ecosystem tests/test_ecosystem.py

# Kills every script again and again, and checks that each ends as an unbroken run does.
kills: $(READY)
	PYTHONPATH=. $(BIN)/python tests/kills.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -r requirements.txt
	touch $@
