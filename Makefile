PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
PACKAGES := fonts-noto-core fonts-noto-cjk libfribidi0 \
	$(addprefix tesseract-ocr-,ara ben hin kor rus tha) tesseract-ocr
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq
TEST_WORKERS ?= 2
# One thread per process: under load, OpenMP's busy-waiting makes training five times slower.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(TEST_WORKERS)

.PHONY: install languages browser quickstart test test-all lint lock

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	@echo "Installing stedit into .venv; PyTorch makes this a few minutes."
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q stedit benchmarks
	@touch $@

# Fonts, text shaping and recognisers for the scripts other than Latin; and for the page's tests.
browser: PACKAGES := chromium
languages browser:
ifeq ($(shell command -v apt-get),)
	@echo "Install your system's equivalents of: $(PACKAGES)"
else
	@[ "$$(dpkg-query -W -f '$${db:Status-Status}\n' $(PACKAGES) 2>&1 | sort -u)" = installed ] || { \
		echo "Installing $(PACKAGES)"; \
		$(APT) update && $(APT) install --yes --no-install-recommends $(PACKAGES) > /dev/null; }
endif

quickstart: install
	$(BIN)/stedit quickstart
	@echo "To get the stedit command in this shell: source $(BIN)/activate"

test: install languages browser
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Records the versions in .venv, after you have upgraded some and the tests pass.
lock:
	echo '# The versions that the tests pass with. `make lock` writes this file.' > constraints.txt
	$(BIN)/pip list --format=freeze --exclude stedit --exclude pip --exclude setuptools >> constraints.txt
