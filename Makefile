PYTHON ?= python3
VENV := .venv
PEERS := .venv-peers
INSTALL_INPUTS := pyproject.toml setup.py $(wildcard formats/native/* formats/native/jpeg/*)

.PHONY: example test check docs api api-frameworks golden fuzz bench soak wheel test-core test-floors \
	test-frameworks test-tensorflow clean

example: $(VENV)/.package
	$(VENV)/bin/python examples/train_and_resume.py $(ARGS)

test: $(VENV)/.tools
	$(VENV)/bin/pytest -n 2 $(ARGS)

# mypy does not follow pyproject.toml's folder mapping, so it reads links laid out as installed.
check: $(VENV)/.tools
	$(VENV)/bin/ruff check . .ci/check-wheel .ci/test-core
	$(VENV)/bin/ruff format --check . .ci/check-wheel .ci/test-core
	rm -rf build/typed && mkdir -p build/typed/feedline
	ln -s $(CURDIR)/dataset/* $(CURDIR)/formats $(CURDIR)/iterators build/typed/feedline/
	cd build/typed && $(CURDIR)/$(VENV)/bin/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache --strict -p feedline

# A broken link is a warning, and every warning fails the build.
docs: $(VENV)/.docs
	$(VENV)/bin/python -m sphinx --quiet --fail-on-warning --fresh-env docs build/site
	@echo "Open build/site/index.html"

api: $(VENV)/.tools
	$(VENV)/bin/python tests/support/public_api.py > tests/api.txt

api-frameworks: $(VENV)/.frameworks
	KERAS_BACKEND=torch $(VENV)/bin/python tests/support/public_api.py --integrations > tests/frameworks/api.txt

golden: $(VENV)/.tools
	$(VENV)/bin/python tests/golden/make.py

fuzz: $(VENV)/.tools
	$(VENV)/bin/python tests/fuzz/run.py $(ARGS)

bench: $(PEERS)/.package
	$(PEERS)/bin/python benchmarks/run.py $(ARGS)

soak: $(VENV)/.package
	$(VENV)/bin/python benchmarks/soak.py $(ARGS)

wheel:
	$(PYTHON) .ci/check-wheel $(ARGS)

test-core:
	$(PYTHON) .ci/test-core $(ARGS)

test-floors:
	$(PYTHON) .ci/test-core --floors $(ARGS)

# By file, so that each set of ranks imports only the frameworks of its own files.
test-frameworks: $(VENV)/.frameworks
	$(VENV)/bin/pytest -n 2 --dist loadfile tests/frameworks tests/test_private_names.py $(ARGS)

test-tensorflow: $(PEERS)/.package
	$(PEERS)/bin/pytest tests/tensorflow $(ARGS)

clean:
	rm -rf $(VENV) $(PEERS) .venv-core-* .venv-floors-* build dist *.egg-info formats/*.so

$(VENV)/.package: $(INSTALL_INPUTS)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.package $(wildcard tests/requirements/*.txt)
	$(VENV)/bin/pip install --quiet --editable ".[test,check]" $(addprefix --requirement ,$(wildcard tests/requirements/*.txt))
	touch $@

$(VENV)/.docs: $(VENV)/.package
	$(VENV)/bin/pip install --quiet --editable ".[docs]"
	touch $@

$(VENV)/.frameworks: $(VENV)/.tools tests/frameworks/requirements.txt
	$(VENV)/bin/pip install --quiet --requirement tests/frameworks/requirements.txt
	touch $@

$(PEERS)/.package: $(INSTALL_INPUTS) benchmarks/requirements.txt
	test -d $(PEERS) || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement benchmarks/requirements.txt --editable ".[test]"
	touch $@
