PYTHON ?= python3
BIN := .venv/bin
PROTO := proto/kvtide_proto/v1/coordinator.proto

.PHONY: install demo test lint proto

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/kvtide demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Stubs demand a protobuf as new as their generator's, so the generator is the oldest that kvtide supports.
.venv-proto/installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install grpcio-tools==1.66.2
	touch $@

proto: .venv-proto/installed
	.venv-proto/bin/python -m grpc_tools.protoc -I proto --python_out=proto --pyi_out=proto --grpc_python_out=proto $(PROTO)
