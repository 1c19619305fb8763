PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-marked lint

# mmcv-lite and mmengine ask for the OpenCV build that needs libGL; the headless one replaces it.
define pip_install
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable "$(1)"
	$(BIN)/python -m pip uninstall --quiet --yes opencv-python
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@
endef

.venv/installed: setup.py requirements/runtime.txt
	@echo "Installing into .venv. The first time takes a few minutes."
	$(call pip_install,.)

.venv/installed-for-tests: setup.py $(wildcard requirements/*.txt)
	@echo "Installing into .venv, with every extra. The first time takes a few minutes."
	$(call pip_install,.[tests])
	touch .venv/installed

install: .venv/installed

demo: .venv/installed
	$(BIN)/dbnet-mm demo

test: .venv/installed-for-tests
	$(BIN)/python -m pytest -m "not pretrained and not browser"

# These download weights from Hugging Face, or need Chromium.
test-marked: .venv/installed-for-tests
	$(BIN)/python -m pytest -m "pretrained or browser"

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
