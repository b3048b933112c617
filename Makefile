PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test check docs notebooks accelerator peers parity bench

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev,summarisation,vision,audio,serve]"
	touch $@

demo: install
	$(BIN)/transformer-jax demo

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site keeps the repository's layout, so that every link works in both.
docs: install
	$(BIN)/python docs/tools/reference.py
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/pages
	$(BIN)/python docs/tools/notebooks.py pages build/pages/notebooks
	sed -i.old 's/\.ipynb)/.md)/' build/pages/docs/course.md && rm build/pages/docs/course.md.old
	$(BIN)/mkdocs build --strict

# Stores the notebooks' outputs. ARGS may pick some by number.
notebooks: install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python docs/tools/notebooks.py run $(TRANSFORMER_JAX_DATA) $(ARGS)

accelerator: install
	$(BIN)/python -m benchmarks.accelerator --out accelerator.json

# PyTorch and transformers live in an environment of their own.
# JoeyNMT imports importlib-metadata without declaring it, and fails with sentencepiece 0.2.3.
peers: .venv-peers/installed

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet torch timm pillow scipy soundfile "transformers>=5" ctranslate2 peft \
		joeynmt lm-eval trl protobuf importlib-metadata sentencepiece==0.2.0
	touch $@

bench: install peers
	$(BIN)/python -m benchmarks.speed --data $(TRANSFORMER_JAX_DATA) --peer-python .venv-peers/bin/python $(ARGS)

parity: install peers
	PEER_PYTHON=.venv-peers/bin/python $(BIN)/python -m pytest -m parity -s
