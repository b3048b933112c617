"""A LoRA step with peft, in the faster precision. Usage: python lora.py JOB.json. Prints JSON."""

import functools
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from stopwatch import time_calls


def main(job: dict[str, Any]) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    config = peft.LoraConfig(r=job["rank"], lora_alpha=2 * job["rank"], target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    ids = torch.randint(base.config.vocab_size, (job["batch"], job["context"]))

    def step(precision: str) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    precisions = ["float32", *["bfloat16"] * torch.cpu._is_avx512_bf16_supported()]
    found = [
        time_calls(functools.partial(step, precision), job["repeats"]) | {"precision": precision}
        for precision in precisions
    ]
    print(json.dumps(min(found, key=lambda way: statistics.median(way["seconds"]))))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
