PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(PYTHON_VERSION)
BIN := .venv/bin
INSTALLED := .venv/.installed
LOCAL_UV := .tools/uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))

.PHONY: install demo test lint constraints

install: $(INSTALLED)

# Any python3 can install uv. It runs outside the checkout, where pyenv ignores .python-version.
$(LOCAL_UV):
	@cd / && python3 -m venv "$(CURDIR)/.tools/uv" && "$(CURDIR)/.tools/uv/bin/pip" install --quiet uv \
		|| { echo "Install uv (https://docs.astral.sh/uv/), then run make again." >&2; exit 1; }

# uv finds the interpreter or downloads it. An environment of another Python version is replaced.
$(BIN)/python$(PYTHON_VERSION): | $(UV)
	@"$(UV)" venv --quiet --seed --clear --python "$(PYTHON)" .venv \
		|| { echo "Install Python $(PYTHON_VERSION), or give its path: make PYTHON=PATH." >&2; exit 1; }

# Without bytecode, the first search would spend most of its --time on compiling its imports.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python$(PYTHON_VERSION) $(UV)
	"$(UV)" pip install --quiet --python .venv --only-binary :all: --no-binary automed \
		--constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j0 -x '/(tests?|rllib|moto|cfnlint)/' .venv/lib automed
	touch $@

demo: $(INSTALLED)
	$(BIN)/automed search --time 1m
	$(BIN)/automed export best

test: $(INSTALLED)
	$(BIN)/python -m compileall -q automed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins the latest release of every dependency. torch selects its CUDA packages, which differ by platform.
constraints: | $(UV)
	pins=$$("$(UV)" pip compile pyproject.toml --extra dev --python-version $(PYTHON_VERSION) \
		--only-binary :all: --no-header --no-annotate) \
		&& echo "$$pins" | grep -vE '^(setuptools|triton|nvidia-.*|cuda-.*)==' > constraints.txt
