import http.server
import json
import shutil
import threading

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests import tiny
from tests.parity import compare
from tests.parity.compare import FIXTURES
from transformer_jax.pretrained import export, tensors
from transformer_jax.pretrained.family import FAMILIES


@pytest.fixture
def changed(tmp_path):
    """A copy of a fixture, with other settings or tensors. None removes a tensor."""

    def copy(name, config=None, weights=None, generation=None):
        folder = shutil.copytree(FIXTURES / name, tmp_path / name)
        for file, changes in (("config.json", config), ("generation_config.json", generation)):
            if changes:
                (folder / file).write_text(
                    json.dumps(json.loads((folder / file).read_text()) | changes)
                )
        if weights:
            old = safetensors.numpy.load_file(folder / "model.safetensors")
            new = {key: x for key, x in (old | weights(old)).items() if x is not None}
            safetensors.numpy.save_file(new, folder / "model.safetensors")
        return folder

    return copy


def test_a_checkpoints_own_output_layer_wins_over_a_tied_config(changed):
    folder = changed(
        "gpt2", weights=lambda old: {"lm_head.weight": 2 * old["transformer.wte.weight"]}
    )
    job, expected = compare.stored("gpt2")
    compare.assert_same_logits(tj.load(folder), job, expected | {"logits": 2 * expected["logits"]})


def test_a_model_runs_in_the_type_that_it_was_stored_in(changed, tmp_path):
    folder = changed(
        "gpt2", weights=lambda old: {k: x.astype(ml_dtypes.bfloat16) for k, x in old.items()}
    )
    narrow, wide = tj.load(folder), tj.load(folder, {"precision": "float32"})
    assert [m.model.embedding.table.dtype for m in (narrow, wide)] == [jnp.bfloat16, jnp.float32]
    ids = tiny.ids(1, 1)
    np.testing.assert_allclose(
        compare.run(narrow.model, ids), compare.run(wide.model, ids), atol=0.1
    )
    narrow.export(tmp_path / "out")
    assert tj.load(tmp_path / "out").config.precision == "bfloat16"


def test_a_checkpoints_generation_settings_are_the_defaults(changed):
    settings = {"do_sample": True, "top_p": 0.9, "eos_token_id": [2, 7], "max_length": 30}
    decode = tj.load(
        changed("gpt2", generation=settings), {"decode.max_new_tokens": 3}
    ).config.decode
    assert (decode.temperature, decode.top_k, decode.top_p) == (1, 50, 0.9)
    assert (decode.end_tokens, decode.limit(5, default=99)) == ((2, 7), 3)


def test_weights_are_split_over_files_past_a_limit(tmp_path):
    arrays = {name: tiny.normal(5, 5, seed=seed) for seed, name in enumerate("abc")}
    tensors.write(tmp_path, arrays.items(), limit=200)
    assert len(tensors.files_in(tmp_path)) == 2
    stored = tensors.Tensors(tmp_path, "model", base="")
    assert all(np.array_equal(stored.read(name), x) for name, x in arrays.items())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"config": {"model_type": "mamba"}}, "type mamba"),
        ("gpt2", {"config": {"architectures": ["GPT2DoubleHeadsModel"]}}, "GPT2DoubleHeadsModel"),
        ("gpt2", {"config": {"activation_function": "mish"}}, "activation_function=mish"),
        ("gpt2", {"config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ("bert-words", {"config": {"position_embedding_type": "relative_key"}}, "relative_key"),
        ("llama-linear", {"config": {"rope_parameters": {"rope_type": "dynamic"}}}, "=dynamic"),
        ("qwen2", {"config": {"rope_scaling": {"truncate": False}}}, "truncate=False"),
        ("qwen3", {"config": {"layer_types": ["chunked_attention"] * 3}}, "chunked_attention"),
        ("qwen3", {"config": {"rope_scaling": {"partial_rotary_factor": 0.5}}}, "partial_rotary"),
        ("gemma3", {"config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ("gemma3", {"config": {"attn_logit_softcapping": 50}}, "attn_logit_softcapping"),
        ("modernbert-words", {"config": {"classifier_activation": "silu"}}, "classifier_act"),
        ("marian", {"config": {"share_encoder_decoder_embeddings": False}}, "share_encoder"),
        ("marian", {"generation": {"bad_words_ids": [[4, 5]]}}, "bad_words_ids of several"),
        (
            "marian",
            {"weights": lambda _: {"model.encoder.embed_positions.weight": tiny.normal(64, 15)}},
            "no sinusoids",
        ),
        ("bert-classes", {"config": {"problem_type": "regression"}}, "several outputs"),
        ("m2m-100", {"config": {"pad_token_id": 0}}, "pad_token_id=0"),
        ("bart-classes", {"config": {"decoder_start_token_id": 0}}, "decoder_start_token_id"),
        ("bart", {"config": {"decoder_ffn_dim": 8}}, "decoder_ffn_dim"),
        ("gpt2", {"generation": {"typical_p": 0.5}}, "typical_p"),
        ("gpt2", {"config": {"n_layer": 1}}, r"has a tensor, h\.1\."),
        ("gpt2", {"config": {"n_inner": 8}}, "has the shape"),
        (
            "gpt2",
            {"weights": lambda _: {"transformer.ln_f.bias": None}},
            "lacks the tensor ln_f.bias",
        ),
    ],
)
def test_what_is_unsupported_or_broken_is_refused_by_name(changed, name, changes, message):
    with pytest.raises(tj.UserError, match=message):
        tj.load(changed(name, **changes))


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("bert-words", "classification", "Fine-tune it for this task"),
        ("bert-classes", "tagging", "Fine-tune it for this task"),
        ("gpt2", "translation", "needs another kind"),
    ],
)
def test_a_task_never_runs_on_a_random_or_foreign_head(name, task, message):
    with pytest.raises(tj.UserError, match=message):
        tj.load(FIXTURES / name, {"task": task})


def test_a_loaded_model_refuses_a_setting_that_it_would_ignore():
    with pytest.raises(tj.UserError, match=r"model\.pooling would have no effect"):
        tj.load(FIXTURES / "gpt2", {"model.pooling": "first"})


def test_pickles_and_damaged_files_get_their_own_messages(changed):
    folder = changed("gpt2")
    (folder / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(tj.UserError, match="damaged"):
        tj.load(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(tj.UserError, match="pickle"):
        tj.load(folder)


class NothingHere(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


ASK_THE_HUB = """
import transformer_jax as tj
for name in ("someone/unknown", "someone/downloaded"):
    try:
        print(tj.load(name).task.name)
    except tj.UserError as error:
        print(error)
"""


def test_an_unknown_name_and_no_network_differ_and_a_download_works_offline(tmp_path):
    cached = tmp_path / "models--someone--downloaded"
    shutil.copytree(FIXTURES / "llama-3", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    with http.server.HTTPServer(("127.0.0.1", 0), NothingHere) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            online = tiny.finish(tiny.start("-c", ASK_THE_HUB, env=env))[0].splitlines()
        finally:
            hub.shutdown()
    offline = tiny.finish(tiny.start("-c", ASK_THE_HUB, env=env))[0].splitlines()
    assert "Check the spelling" in online[0]
    assert "network" in offline[0]
    assert offline[1] == "language-model"


def test_a_run_that_matches_no_family_is_told_what_is_in_the_way(language_run, tmp_path):
    with pytest.raises(tj.UserError, match=r"model.gated=False \(\w+ has True\)"):
        tj.export(language_run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_encoder_that_matches_no_family_is_told_its_own_setting():
    model = tj.ModelConfig(vocabulary=9, activation="squared_relu", **FAMILIES["esm"].fixed)
    with pytest.raises(tj.UserError, match=r"model.activation=squared_relu \(esm has gelu\)"):
        export.find_family(model, "masked-lm", tj.TextEncoder)


@pytest.mark.parametrize("setting", ["logit_cap", "embedding_skip", "value_embeddings"])
def test_a_setting_that_llama_lacks_is_named_on_export(setting):
    model = tj.ModelConfig(vocabulary=9, gated=True, scale_embeddings=False, **{setting: 1})
    with pytest.raises(tj.UserError, match=rf"nearest: model\.{setting}=\S+ \(llama has \w+\)\."):
        export.find_family(model, "language-model", tj.LanguageModel)


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(tj.UserError, match="in use"):
        tj.export(FIXTURES / "gpt2", tmp_path)


SHARDED = """
import transformer_jax as tj
from tests.parity import compare
loaded = tj.load(compare.FIXTURES / "llama-3", {"mesh.fsdp": 4, "mesh.tensor": 2})
print(loaded.model.decoder.blocks[0].mixer.query.kernel[...].addressable_shards[0].data.shape)
print(loaded(["we go", "no"], max_new_tokens=5, beams=2))
"""


def test_a_checkpoint_loads_onto_a_mesh():
    shape, texts = tiny.finish(tiny.start("-c", SHARDED, devices=8))[0].splitlines()
    assert shape == "(16, 4)"
    assert texts == str(tj.load(FIXTURES / "llama-3")(["we go", "no"], max_new_tokens=5, beams=2))


@pytest.mark.hub
def test_a_published_classifier_reads_headlines():
    classify = tj.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    found = classify(["Profits soar to a record high", "Shares collapse after a dismal quarter"])
    assert [result["label"] for result in found] == ["POSITIVE", "NEGATIVE"]


@pytest.mark.hub
def test_t5_translates():
    translate = tj.load("google-t5/t5-small")
    assert (
        translate("translate English to German: The house is wonderful.")
        == "Das Haus ist wunderbar."
    )
