# The environment borrows this interpreter's torch, if it has one.
PYTHON ?= python3
# Rows of the matrix and flags of its runner, as in: make test ROWS="lint sim"
ROWS ?=

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

# For compare and report: see docs/compare.md.
DEVICE ?= auto
SIMULATE ?=
FLAGS ?=
TARGET = --device "$(DEVICE)" $(if $(filter-out 0,$(SIMULATE)),--simulate) $(FLAGS)

SETUP := pyproject.toml ci/environment.py ci/conda_forge.py

.PHONY: demo test compare report
.NOTPARALLEL:

demo: .venv/ready-to-run
	.venv/bin/python -m omnihal generate "$(MODEL)" "$(PROMPT)" --temperature 0 --max-tokens 64

test: .venv/ready-to-test
	.venv/bin/python -m ci $(ROWS)

compare: .venv/ready-to-run
	@.venv/bin/python -m ci.compare model "$(MODEL)" $(TARGET)

report: .venv/ready-to-report
	@.venv/bin/python -m ci.compare device $(TARGET)

.venv/ready-to-report: .venv/ready-to-run
	.venv/bin/python -m ci.compare.environments tests
	touch $@

.venv/ready-to-%: $(SETUP)
	$(PYTHON) -m ci.environment $*
	touch $@
