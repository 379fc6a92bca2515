PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install run test unit lock systemd-vm

install: .venv/installed

.venv/installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.lock
	$(BIN)/pip install --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q daemon  # The sandbox cannot write bytecode.
	touch $@

run: install
	$(BIN)/onnxd run --example

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 3 --dist loadfile

unit: install
	$(BIN)/pytest tests/unit

# Follow docs/service.md in an emulated Debian, as root.
systemd-vm: install
	bash scripts/systemd_vm.sh /var/tmp/onnxd-vm

# Pin what .venv holds. Run it on Linux x86-64, where the most packages apply.
lock:
	$(BIN)/python scripts/lock.py > requirements.lock
