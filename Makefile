PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: demo test test-gpu lint notebooks

demo: .venv/installed
	$(BIN)/python -m cpo demo

test: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(PYTEST)

test-gpu: .venv/installed-for-tests
	$(BIN)/python -m pytest -m slow -rs tests/test_gpu.py $(PYTEST)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The server starts in the project's folder, so that the notebooks' links to the docs and the code open.
notebooks: .venv/installed
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks

.venv/installed: requirements.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

# Tests compare two of controlnet_aux's networks with ours. Its own requirements would bring a second OpenCV.
.venv/installed-for-tests: .venv/installed Makefile
	$(BIN)/python -m pip install ruff==0.17.9 mypy==2.5.0 einops hatchling
	$(BIN)/python -m pip install --no-deps controlnet_aux
	touch $@
