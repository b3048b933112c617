"""Commands to try: those in each command's help, and the one that follows training."""

import shlex

EXAMPLES = {
    "train": [
        "translation --out runs/ende data.train=pairs.tsv",
        "language-model --out runs/notes data.train=notes/ train.minutes=5",
        "runs/ende/config.yaml --out runs/ende train.steps=1e4",
    ],
    "branch": ["runs/notes/checkpoints/2000 --out runs/cooled train.steps=2500"],
    "evaluate": ["runs/ende data.test=test.tsv", "runs/ende/checkpoints/800 --json"],
    "harness": ["runs/notes -- --tasks arc_easy,piqa --limit 500"],
    "predict": ['runs/ende --text "A dog runs."', "runs/ende --input news.en decode.beams=8"],
    "score": ["runs/ende --input pairs.tsv --json"],
    "chat": ['HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."'],
    "serve": ["runs/ende --port 8000"],
    "attention": ['runs/ende --text "A dog runs." --out attention.html'],
    "report": ["runs/small runs/large --out comparison.html"],
    "export": ["runs/sst2 --out exported", "runs/lora --out adapter --adapter"],
    "prepare": ["language-model data.train=corpus/ data.cache=cache"],
    "plan": ["gpt2-124m --device h100 --devices 8 train.tokens=2.5B"],
    "presets": ["", "translation > mine.yaml"],
    "demo": ["--out runs/demo"],
}
"""The arguments of each command's examples."""


def next_command(run: str) -> str:
    """The arguments that try a trained run out."""
    from transformer_jax.tasks.base import find_task
    from transformer_jax.training.run_folder import RunFolder

    task = find_task((RunFolder(run).settings() or {})["task"])
    path = shlex.quote(f"./{run}" if run.startswith("-") else run)
    if task.name == "conversation":
        return f"chat {path}"
    return f"predict {path} " + ("--input FILE" if task.takes_files else '--text "YOUR TEXT"')
