# The environment borrows this interpreter's torch, if it has one.
PYTHON ?= python3
# Jobs of the matrix and flags of its runner, as in: make test ROWS="lint sim"
ROWS ?=
# A plugin's folder. Once it is installed, the matrix has its jobs.
PLUGIN ?=

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

# For compare and report: see docs/porting/compare.md.
DEVICE ?= auto
SIMULATE ?=
FLAGS ?=
TARGET = --device "$(DEVICE)" $(if $(filter-out 0,$(SIMULATE)),--simulate) $(FLAGS)

SETUP := pyproject.toml ci/venv.sh ci/install.sh

.PHONY: demo test test-all plugin compare report
.NOTPARALLEL:

demo: .venv/ready-to-run
	.venv/bin/python -m omnihal generate "$(MODEL)" "$(PROMPT)" --temperature 0 --max-tokens 64

test: plugin
	.venv/bin/python -m ci --quick $(ROWS)

test-all: plugin
	.venv/bin/python -m ci $(ROWS)

plugin: .venv/ready-to-test
	$(if $(PLUGIN),.venv/bin/pip install --quiet --editable "$(PLUGIN)")

compare: .venv/ready-to-run
	@.venv/bin/python -m ci.compare model "$(MODEL)" $(TARGET)

report: .venv/ready-to-report
	@.venv/bin/python -m ci.compare device $(TARGET)

.venv/ready-to-run: $(SETUP)
	sh ci/venv.sh "$(PYTHON)" .venv
	sh ci/install.sh .venv
	touch $@

.venv/ready-to-report: $(SETUP)
	sh ci/venv.sh "$(PYTHON)" .venv
	sh ci/install.sh .venv 'test|serve'
	touch $@

.venv/ready-to-test: $(SETUP)
	sh ci/venv.sh "$(PYTHON)" .venv
	sh ci/install.sh .venv 'test|serve|ray'
	.venv/bin/python -c 'import triton' 2>/dev/null \
		|| .venv/bin/pip install --quiet --only-binary=:all: --no-deps triton==3.6.0 \
		|| echo "Triton cannot be installed here, so the interpreter job will not run"
	touch $@
