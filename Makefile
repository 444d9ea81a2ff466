PYTHON_VERSION := $(shell cat .python-version)
# The Python of the GPU hosts on which the benchmark and `run --tiles` must work from a checkout.
MINIMAL_PYTHON_VERSION := 3.12
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

# $(call select_python,VERSION,CANDIDATES) is the path of the first candidate that is that version
# and not a free-threaded build. It runs each one, since a pyenv shim can exist and still fail.
select_python = $(shell for candidate in $2; do "$$candidate" -c 'import sys; \
	"%d.%d" % sys.version_info[:2] == "$1" and "t" not in sys.abiflags or sys.exit(1); \
	print(sys.executable)' 2>/dev/null && break; done)
# $(call find_python,VERSION) searches `make PYTHON=...`, then PATH, uv and pyenv.
find_python = $(call select_python,$1,"$(PYTHON)" python$1 python3 \
	"$$(uv python find --system $1 2>/dev/null)" \
	"$$(pyenv root 2>/dev/null)"/versions/$1*/bin/python)
# $(call force_if_stale,DIRECTORY,VERSION) rebuilds an environment that does not run that version.
force_if_stale = $(if $(call select_python,$2,$1/bin/python),,FORCE)
# $(call require_python,VERSION) is `find_python`, or stops with installation instructions.
require_python = $(or $(call find_python,$1),$(error Python $1 was not found. Install it with \
	`uv python install $1` or `pyenv install $1`; or run `make PYTHON=/path/to/python$1`))

.PHONY: demo test lint minimal-environment FORCE

demo: .venv/runtime-installed
	$(BIN)/dcmil demo --out=out/demo

test: .venv/dev-installed
	$(BIN)/pytest -q --numprocesses=2 --dist=loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds .venv-minimal, without which `make test` skips its Python 3.12 tests.
minimal-environment:
	@$(if $(call find_python,$(MINIMAL_PYTHON_VERSION)), \
		$(MAKE) --no-print-directory .venv-minimal/installed, \
		echo "Python $(MINIMAL_PYTHON_VERSION) was not found, so its tests will be skipped.")

.venv/pyvenv.cfg: $(call force_if_stale,.venv,$(PYTHON_VERSION))
	"$(call require_python,$(PYTHON_VERSION))" -m venv --clear --without-pip .venv

# A separate step, since an environment that uv created has no pip either.
$(BIN)/pip3: .venv/pyvenv.cfg
	$(BIN)/python -m ensurepip --default-pip >/dev/null
	@touch $@

.venv/runtime-installed: setup.cfg requirements.txt $(BIN)/pip3
	$(BIN)/python $(PIP_INSTALL) --constraint requirements.txt --editable .
	@touch $@

.venv/dev-installed: setup.cfg requirements.txt $(BIN)/pip3
	$(BIN)/python $(PIP_INSTALL) --constraint requirements.txt --editable ".[dev]"
	@touch .venv/runtime-installed $@

.venv-minimal/installed: .ci/requirements-minimal.txt \
		$(call force_if_stale,.venv-minimal,$(MINIMAL_PYTHON_VERSION))
	"$(call require_python,$(MINIMAL_PYTHON_VERSION))" -m venv --clear .venv-minimal
	.venv-minimal/bin/python $(PIP_INSTALL) --no-deps --no-compile --requirement $<
	.venv-minimal/bin/python -m pip check
	@touch $@
