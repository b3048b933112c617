"""Writes the tiny random checkpoints of tests/pretrained/fixtures, with transformers' outputs.

Run it in the peers' environment: .venv-peers/bin/python tests/parity/make_fixtures.py [NAME]
"""

import json
import shutil
import string
import sys
from pathlib import Path

import numpy as np
import reference
import tokenizers
import torch
import transformers

FIXTURES = Path(__file__).parent.parent / "pretrained" / "fixtures"
LETTERS = string.ascii_lowercase
TEXTS = ["the cat sat on a mat", "no", "we go on"]
SEARCHES = [
    {"max_new_tokens": 12},
    {"max_new_tokens": 12, "num_beams": 3},
    {"max_new_tokens": 12, "repetition_penalty": 1.5, "min_new_tokens": 5},
    {"max_new_tokens": 12, "no_repeat_ngram_size": 2, "eos_token_id": [2, 9, 20, 31]},
    {"max_new_tokens": 12, "num_beams": 3, "eos_token_id": [2, 9, 20, 31], "early_stopping": True},
    {"max_new_tokens": 12, "num_beams": 3, "eos_token_id": [2, 9, 20, 31], "length_penalty": 2.0},
    {"max_length": 28, "min_length": 25, "num_beams": 2, "repetition_penalty": 1.2},
]

BERT = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
BERT |= {"intermediate_size": 24, "max_position_embeddings": 64}
DISTIL = {"n_layers": 2, "dim": 16, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 64}
ROBERTA = BERT | {"type_vocab_size": 1}
ENDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
LLAMA = BERT | ENDS | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 48, "rope_theta": 100.0}
T5 = {"num_layers": 2, "d_model": 16, "num_heads": 2, "d_kv": 4, "d_ff": 24}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
T5 |= {"decoder_start_token_id": 0, "eos_token_id": 1}
BART = {"d_model": 16, "max_position_embeddings": 64, "encoder_layers": 2, "decoder_layers": 1}
BART |= {
    f"{side}coder_{key}": n
    for side in ("en", "de")
    for key, n in (("attention_heads", 2), ("ffn_dim", 24))
}
ESM = {"position_embedding_type": "rotary", "token_dropout": True, "emb_layer_norm_before": False}
ESM |= {"pad_token_id": 1, "mask_token_id": 24}
PROTEINS = ["MKTAYIAKQRQISFVKSH", "GA", "MALWMRLL"]
TAGS = {"id2label": dict(enumerate(["O", "B-X", "I-X"]))}

# Odd shapes, and windows that are shorter than the texts.
ODD = ENDS | {"num_hidden_layers": 3, "hidden_size": 12, "intermediate_size": 14}
ODD |= {"num_attention_heads": 3, "max_position_embeddings": 64}
DECODER = ODD | {
    "num_key_value_heads": 1,
    "head_dim": 10,
    "sliding_window": 5,
    "rms_norm_eps": 0.01,
}
QWEN = DECODER | {"use_sliding_window": True, "max_window_layers": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN |= {"rope_theta": 30.0, "beta_fast": 2.0, "beta_slow": 0.25}
GEMMA = DECODER | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}
TWO_BASES = {"rope_theta": 500.0, "rope_local_base_freq": 20.0, "sliding_window_pattern": 3}
TWO_BASES |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
EXPERTS = DECODER | {"num_hidden_layers": 2, "num_local_experts": 5, "num_experts_per_tok": 3}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 0.7}
GRANITE |= {"attention_multiplier": 0.6, "tie_word_embeddings": True, "sliding_window": None}
MODERN = ODD | {"local_attention": 6, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
MODERN |= {"cls_token_id": 0, "sep_token_id": 2, "global_attn_every_n_layers": 2}
BIASES = ("norm_bias", "attention_bias", "mlp_bias", "classifier_bias")
SEVERAL = {"problem_type": "multi_label_classification", "id2label": dict(enumerate("abcd"))}
TRANSLATOR = BART | {"d_model": 15, "encoder_attention_heads": 3, "decoder_attention_heads": 3}
TRANSLATOR |= ENDS | {"encoder_layers": 1, "decoder_layers": 2, "scale_embedding": True}

MODELS = {
    "bert-words": ("BertForMaskedLM", BERT),
    "bert-classes": ("BertForSequenceClassification", BERT | {"num_labels": 3}),
    "bert-tags": ("BertForTokenClassification", BERT | TAGS),
    "bert-vectors": ("BertModel", BERT),
    "distilbert-words": ("DistilBertForMaskedLM", DISTIL),
    "distilbert-classes": (
        "DistilBertForSequenceClassification",
        DISTIL | {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}},
    ),
    "distilbert-spans": ("DistilBertForQuestionAnswering", DISTIL),
    "roberta-words": ("RobertaForMaskedLM", ROBERTA),
    "xlm-roberta-classes": ("XLMRobertaForSequenceClassification", ROBERTA),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 64} | ENDS,
    ),
    "llama-linear": (
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "llama-3": (
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
    ),
    "t5": ("T5ForConditionalGeneration", T5),
    "flan-t5": (
        "T5ForConditionalGeneration",
        T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "esm-words": ("EsmForMaskedLM", BERT | ESM),
    "bart": ("BartForConditionalGeneration", BART),
    "bart-classes": (
        "BartForSequenceClassification",
        BART | {"encoder_layers": 1, "num_labels": 3},
    ),
    "gpt2-classes": (
        "GPT2ForSequenceClassification",
        {"n_layer": 1, "n_embd": 12, "n_head": 3, "n_positions": 64, "num_labels": 3} | ENDS,
    ),
    "mistral": ("MistralForCausalLM", DECODER | {"num_hidden_layers": 2}),
    "qwen2": ("Qwen2ForCausalLM", QWEN | {"rope_parameters": YARN}),
    "qwen3": ("Qwen3ForCausalLM", QWEN | {"attention_bias": True, "tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | TWO_BASES | {"num_hidden_layers": 4}),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        EXPERTS | {"moe_intermediate_size": 7, "use_sliding_window": True},
    ),
    "granite-moe": ("GraniteMoeForCausalLM", EXPERTS | GRANITE),
    "modernbert-words": ("ModernBertForMaskedLM", MODERN),
    "modernbert-classes": (
        "ModernBertForSequenceClassification",
        MODERN | SEVERAL | {"classifier_pooling": "mean", "num_hidden_layers": 2},
    ),
    "modernbert-spans": (
        "ModernBertForQuestionAnswering",
        MODERN | {"num_hidden_layers": 1} | dict.fromkeys(BIASES, True),
    ),
    "marian": (
        "MarianMTModel",
        TRANSLATOR
        | {"activation_function": "swish", "decoder_start_token_id": 1, "forced_eos_token_id": 2},
    ),
    "m2m-100": ("M2M100ForConditionalGeneration", TRANSLATOR),
    "mt5": ("MT5ForConditionalGeneration", T5 | {"num_heads": 3, "num_layers": 1}),
}
BAD_WORDS = [[2], *([i] for i in range(1, 60, 2) if i not in (9, 31))]  # SEARCHES end on 9 and 31.
GENERATION = {
    "bart": {"forced_bos_token_id": 0, "no_repeat_ngram_size": 3},
    # With so many bad words, sharing out their probability changes which beam wins.
    "marian": {"bad_words_ids": BAD_WORDS, "renormalize_logits": True},
    "m2m-100": {"forced_bos_token_id": 40, "suppress_tokens": [1]},
}
FRAMES = dict.fromkeys(("gpt2", "qwen", "gran"), "$A")
FRAMES |= dict.fromkeys(("llam", "mist", "mixt", "gemm"), "<s> $A")
FRAMES |= dict.fromkeys(("xlm-", "mode"), "<s> $A </s>")
CHAT = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}<s>bot "


def write_tokenizer(name, folder):
    """In the three forms that checkpoints have."""
    if name.startswith("esm"):
        pieces = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWC", "<mask>"]
        (folder / "vocab.txt").write_text("\n".join(pieces))
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "EsmTokenizer"}')
        return
    if name.startswith(("bert", "distilbert")):
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "."]
        pieces += [*LETTERS, *(f"##{letter}" for letter in LETTERS)]
        (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
        return
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if name == "qwen2":  # transformers reads these files with Qwen's own class.
        special = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
    if name.startswith(("roberta", "bart", "qwen2")):
        pieces = [*special, "Ġ", *LETTERS, *(f"Ġ{letter}" for letter in LETTERS)]
        (folder / "vocab.json").write_text(json.dumps({p: i for i, p in enumerate(pieces)}))
        (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"Ġ {c}\n" for c in LETTERS))
        return
    special[:3] = ["<pad>", "</s>", "<s>"] if "t5" in name else special[:3]
    pieces = [*special, "▁", *LETTERS, *(f"▁{letter}" for letter in LETTERS), "\n"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 3))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    single = FRAMES.get(name[:4], "$A </s>")
    ids = [(token, pieces.index(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=single, pair=f"{single} </s> $B </s>", special_tokens=ids
    )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    settings |= {"eos_token": "</s>"} | ({"chat_template": CHAT} if name == "llama-3" else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def randomise(model, spread=0.4):
    is_marian = model.config.model_type == "marian"
    for key, tensor in model.state_dict().items():
        if "inv_freq" in key:
            tensor.mul_(0.9)
        elif model.config.model_type.startswith("gemma") and "norm" in key:
            # The model adds 1 to these. At 16 bits, as they are published, that loses nothing.
            tensor.copy_((spread * torch.randn_like(tensor)).bfloat16())
        elif tensor.is_floating_point() and not (is_marian and "embed_positions" in key):
            is_scale = tensor.dim() == 1 and key.endswith(("weight", "running_var"))
            tensor.copy_(spread * torch.randn_like(tensor) + is_scale)


def main():
    for name in sys.argv[1:] or MODELS:
        architecture, settings = MODELS[name]
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        torch.manual_seed(0)
        kind, folder = getattr(transformers, architecture), FIXTURES / name
        model = kind(kind.config_class(vocab_size=60, **settings))
        if name in ("flan-t5", "mt5"):
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        randomise(model)
        if name in GENERATION:
            model.generation_config.update(**GENERATION[name])
        model.save_pretrained(folder, max_shard_size="12KB" if name == "llama-3" else "1GB")
        write_tokenizer(name, folder)
        job = {"texts": TEXTS, "searches": SEARCHES if model.can_generate() else []}
        takes_pairs = name.endswith(("classes", "spans")) and not name.startswith("gpt2")
        job["seconds"] = TEXTS[::-1] if takes_pairs else None
        if name.startswith("esm"):
            job["texts"] = PROTEINS
            np.save(folder / "contacts.npy", np.float32(reference.contacts(folder, PROTEINS[0])))
        (folder / "job.json").write_text(json.dumps(job))
        np.savez_compressed(folder / "expected.npz", **reference.outputs(folder, **job))


if __name__ == "__main__":
    main()
