# Needs only Python 3.11+ and make. uv is installed into .tools, and everything else into .venv.
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
UV_VERSION := 0.13.15
UV := .tools/uv/bin/uv
BIN := .venv/bin
# Tests spend much of their time waiting for servers, so two cores keep three workers busy.
WORKERS ?= 3
IN_PARALLEL := -n $(WORKERS) --dist loadgroup

.PHONY: setup demo example test test-slow test-interruptions test-fleet test-drafter test-compose test-variants lint bench

setup: .venv/.installed

demo: setup
	@$(BIN)/tracemill demo

example: setup
	@$(BIN)/tracemill demo smollm3-gsm8k

# CI runs these two tiers. pyproject.toml says what the markers mean.
test: setup
	$(BIN)/pytest -m "not slow and not lengthy" $(IN_PARALLEL)

test-slow: setup
	$(BIN)/pytest -m "slow and not lengthy" $(IN_PARALLEL)

# Together, these five run each of the lengthy tests once.
test-interruptions: setup
	$(BIN)/pytest -m lengthy tests/e2e

test-fleet: setup
	$(BIN)/pytest -m lengthy tests/launch/reach

test-drafter: setup
	$(BIN)/pytest -m lengthy tests/trainers/test_drafter.py -s

test-compose: setup
	$(BIN)/pytest -m lengthy tests/deployment/test_containers.py

test-variants: setup
	$(BIN)/pytest -m lengthy $(IN_PARALLEL) \
		--ignore tests/e2e --ignore tests/launch/reach --ignore tests/trainers/test_drafter.py \
		--ignore tests/deployment/test_containers.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The default set takes under 30 minutes. ONLY="slots parsing" runs some.
bench: setup
	@$(BIN)/python -m benchmarks $(ONLY)

# Random secrets for docker-compose.yml.
.env:
	@umask 077 && $(PYTHON) -c 'import base64, os, secrets; \
		names = "ADMIN_PASSWORD API_SECRET JWT_SECRET POSTGRES_PASSWORD REDIS_PASSWORD S3_SECRET".split(); \
		print(*(f"{name}={secrets.token_hex(32)}" for name in names), sep="\n"); \
		print("FERNET_KEY=" + base64.urlsafe_b64encode(os.urandom(32)).decode())' > $@
	@echo "Wrote .env. Log in to Airflow as admin, with its ADMIN_PASSWORD."

.venv/.installed: pyproject.toml uv.lock | $(UV)
	$(UV) sync --frozen --python $(PYTHON)
	@touch $@

# Some systems' Python comes without venv's pip, and others' without pip itself.
$(UV):
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed. Install it, or set PYTHON."; exit 1; }
	@echo "Installing uv into .tools"
	@{ $(PYTHON) -m venv .tools/uv >/dev/null && .tools/uv/bin/python -m pip install -q uv==$(UV_VERSION); } || \
	 { rm -rf .tools/uv && $(PYTHON) -m pip install -q --target .tools/uv uv==$(UV_VERSION); } || \
	 { command -v uv >/dev/null && mkdir -p .tools/uv/bin && ln -sf "$$(command -v uv)" $@; } || \
	 { echo "Cannot install uv. Check the network, and that Python has venv or pip (Debian: python3-venv)."; exit 1; }
