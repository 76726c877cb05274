# Every target sets up what it needs, in .venv and .tools.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# ALL=1 adds the tests that need the programs which .ci/run installs.
SELECT = -m "not slow$(if $(ALL),, and not tools)"
# Every command would compile its modules again. Compiling all at install takes longer than the demo.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow model-servers lint tools emulators chaos bench generate constraints

demo: .venv/installed
	@$(BIN)/inferlog demo

# In the order of the files, since xdist's own would start the few long chaos tests last.
test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 3 --dist loadgroup --no-loadscope-reorder $(SELECT) $(ARGS)

slow: .venv/installed-dev tools
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow $(ARGS)

model-servers: .venv/installed-dev
	$(BIN)/python -m pytest -q tests/model_servers/large_servers.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

chaos: .venv/installed-dev tools
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/installed-dev tools
	$(BIN)/python -m benchmarks $(ARGS)

tools: .tools/complete

emulators: .tools/bin/azurite-blob .tools/bin/fake-gcs-server

generate: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. inferlog/schemas/*/*.proto
	$(BIN)/python -m inferlog.schemas.messages.json_schema docs/schemas
	$(BIN)/python -m inferlog.pipeline.cli.reference docs

constraints: $(BIN)/uv
	$(INSTALL) --upgrade -e '.[dev]' -e client
	{ head -n 1 constraints.txt; $(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable; } > constraints.new
	mv constraints.new constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -c constraints.txt -e '.[tables]'
	@touch $@

.venv/installed-dev: pyproject.toml client/pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -c constraints.txt -e '.[dev]' -e client
	@touch $@ .venv/installed

.tools/complete:
	@command -v micromamba > /dev/null || { echo "This needs micromamba, to install S3 servers and other tools from conda-forge."; exit 1; }
	rm -rf .tools
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --override-channels -c conda-forge \
		minio-server 'seaweedfs>=4.18' prometheus kustomize docker-compose
	@touch $@

.tools/bin/azurite-blob: | .tools/complete
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix .tools/azurite azurite@3.37.0
	ln -sf ../azurite/node_modules/.bin/azurite-blob $@

# Not optimised, which shortens the build.
.tools/bin/fake-gcs-server: | .tools/complete
	GOBIN=$(CURDIR)/.tools/bin CGO_ENABLED=0 GOGC=400 go install -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' \
		github.com/fsouza/fake-gcs-server@v1.56.1
