import gc
import importlib.metadata
import logging
import os
import tempfile
from pathlib import Path

# These are set before JAX starts, and inherited by the commands that tests run.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
_xla_flags = ["--xla_cpu_collective_call_terminate_timeout_seconds=600"]
if "TRANSFORMER_JAX_DATA" not in os.environ:  # Tiny models spend their time compiling.
    _xla_flags += ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on an unknown flag.
        _xla_flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(_xla_flags)
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Only profilers read these.
_cache = tempfile.TemporaryDirectory(prefix="transformer-jax-tests-", ignore_cleanup_errors=True)
os.environ["TRANSFORMER_JAX_CACHE"] = _cache.name
if "PYTEST_XDIST_WORKER" not in os.environ:  # The workers share their parent's compiled programs.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/compiled"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
gc.set_threshold(100_000, 50, 100)  # Tracing makes millions of objects, and few of them are cycles.

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from tests import tiny  # noqa: E402
from transformer_jax.demo.grammar import sentence_pairs  # noqa: E402
from transformer_jax.hardware import process  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")
logging.getLogger("transformer_jax").addHandler(logging.NullHandler())  # so that caplog sees it
process.keep_memory()


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(autouse=True)
def _messages(caplog):
    caplog.set_level(logging.INFO, "transformer_jax")


@pytest.fixture(autouse=True, scope="module")
def _few_compiled_programs():
    """Each compiled kernel takes memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "pairs.tsv"
    path.write_text("".join(f"{a}\t{b}\n" for a, b in sentence_pairs(300)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def documents_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "documents.jsonl"
    path.write_text("".join(f'{{"text": "{a}"}}\n' for a, _ in sentence_pairs(300)))
    return path


@pytest.fixture(scope="session")
def translation_run(tmp_path_factory, pairs_file):
    return tiny.train("translation", tmp_path_factory.mktemp("runs") / "translation", pairs_file)


@pytest.fixture(scope="session")
def language_run(tmp_path_factory, documents_file):
    return tiny.train("language-model", tmp_path_factory.mktemp("runs") / "lm", documents_file)


@pytest.fixture
def real_data():
    if "TRANSFORMER_JAX_DATA" not in os.environ:
        pytest.skip("TRANSFORMER_JAX_DATA does not name the folder of real data")
    return Path(os.environ["TRANSFORMER_JAX_DATA"])
