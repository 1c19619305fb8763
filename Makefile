PYTHON ?= python3
BIN := .venv/bin

.PHONY: install link-mim demo test test-marked gpu-check lint

# mmcv-lite and mmengine ask for the OpenCV build that needs libGL; the headless one replaces it.
define pip_install
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable "$(1)"
	$(BIN)/python -m pip uninstall --quiet --yes opencv-python
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-python-headless
	$(MAKE) --no-print-directory link-mim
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

# mim looks for .mim/ in the package's folder, which it takes from the first line of top_level.txt.
# An editable install has no such folder in site-packages, so that line must lead to the checkout.
link-mim:
	@mkdir -p dbnet_mm/.mim
	@ln -sf ../../configs ../../tools ../../model-index.yml dbnet_mm/.mim/
	@for info in .venv/lib/python*/site-packages/dbnet_mm-*.dist-info; do \
		printf '%s\n' "$$PWD/dbnet_mm" dbnet_mm > "$$info/top_level.txt"; \
	done

demo: .venv/installed
	$(BIN)/dbnet-mm demo

test: .venv/installed-for-tests
	$(BIN)/python -m pytest -m "not pretrained and not browser"

# These download weights from Hugging Face, or need Chromium.
test-marked: .venv/installed-for-tests
	$(BIN)/python -m pytest -m "pretrained or browser"

# Without a GPU, it rehearses on the CPU at a small size.
gpu-check: .venv/installed-for-tests
	$(BIN)/python benchmarks/gpu_check.py

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
