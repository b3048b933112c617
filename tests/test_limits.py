"""Input past a limit is refused within caps on memory and processor time."""

import struct
import subprocess
import zlib

import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES

CAPPED = """
import resource, sys
import transformer_jax as tj
from transformer_jax.data.formats import pictures, sound
from transformer_jax.data.io import files
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)
readers = {"yaml": tj.load_config, "png": pictures.open_picture, "wav": sound.open_sound}
readers["txt"] = lambda path: list(files.find(path)[0].lines("utf-8"))
for path in sys.argv[1:]:
    try:
        readers[path.rpartition(".")[2]](path)
    except tj.UserError as error:
        print(error)
"""


def png(side):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks
    )


def wav(rate, size):
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    return (
        struct.pack("<4sI4s", b"RIFF", size - 8, b"WAVE")
        + form
        + b"data"
        + struct.pack("<I", size - 44)
    )


def test_each_kind_of_file_is_refused_past_its_limit(tmp_path):
    doubling = "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
    )
    cases = {
        "line.txt": (b"first\n", 3 * 10**9, "line 2: over 268,435,456 characters"),
        "large.yaml": (b"task: translation\n", 3 * 10**9, "over 100,000 bytes"),
        "deep.yaml": (b"[" * 50_000, None, "recursion"),
        "doubling.yaml": (doubling.encode(), None, "line 7: not valid YAML (over 10 aliases"),
        "circle.yaml": (b"model: &m {width: *m}", None, "inside its own anchor"),
        "wide.png": (png(50_000), 3 * 10**9, "exceeds limit of 178956970 pixels"),
        "long.wav": (wav(16_000, 3 * 10**9), 3 * 10**9, "over 6 hours"),
        "fine.wav": (wav(10**9 + 7, 1000), 1000, "over 768,000 samples a second"),
    }
    for name, (start, size, _) in cases.items():
        with open(tmp_path / name, "wb") as file:
            file.write(start)
            file.truncate(size)  # The rest is a hole, which takes no room on the disk.
    out, _ = tiny.finish(tiny.start("-c", CAPPED, *(tmp_path / name for name in cases)))
    for line, (name, (*_, message)) in zip(out.splitlines(), cases.items(), strict=True):
        assert name in line
        assert message in line


def test_a_text_past_the_limit_is_refused():
    classify = tj.load(FIXTURES / "distilbert-classes")
    with pytest.raises(tj.UserError, match="Input 2 has over 10,000,000 characters"):
        classify.predict(["fine", ("a" * 10**7, "a")])


def test_a_model_that_does_not_fit_gets_advice_before_it_is_read(monkeypatch):
    monkeypatch.setattr("transformer_jax.hardware.devices.running_memory", lambda: 1000)
    with pytest.raises(tj.UserError, match=r"weights take .* precision=int8"):
        tj.load(FIXTURES / "gpt2")


def test_predict_answers_endless_input_and_ends_quietly_with_its_reader():
    with subprocess.Popen(["yes", "we go"], stdout=subprocess.PIPE) as endless:
        model = FIXTURES / "distilbert-classes"
        process = tiny.start("-m", "transformer_jax", "predict", model, stdin=endless.stdout)
        endless.stdout.close()
        first = process.stdout.readline()
        process.stdout.close()
        log = process.stderr.read()
    assert first.count("\t") == 1
    assert process.wait() == 1
    assert "Error" not in log
