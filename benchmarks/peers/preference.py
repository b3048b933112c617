"""TRL's DPO loss of an adapter on one batch. Usage: python preference.py JOB. Prints JSON."""

import json
import sys
import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


def dpo_loss(adapter: str, rows: list[dict[str, Any]], beta: float) -> float:
    """Each row has `prompt`, `chosen` and `rejected`, as lists of turns."""
    with tempfile.TemporaryDirectory() as folder:
        options = trl.DPOConfig(folder, beta=beta, use_cpu=True, bf16=False, report_to="none")
        trainer = trl.DPOTrainer(
            peft.AutoPeftModelForCausalLM.from_pretrained(
                adapter, dtype=torch.float32
            ).merge_and_unload(),
            transformers.AutoModelForCausalLM.from_pretrained(
                peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path,
                dtype=torch.float32,
            ),
            options,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(adapter),
        )
    batch = trainer.data_collator(list(trainer.train_dataset))
    with torch.no_grad():
        return float(trainer.compute_loss(trainer.model.eval(), batch))


def logits(adapter: str, ids: list[int]) -> list[float]:
    """Those of the last token, with the adapter unmerged."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    with torch.no_grad():
        return list(model(torch.tensor([ids])).logits[0, -1].tolist())


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    loss = dpo_loss(job["adapter"], job["rows"], job["beta"])
    print(json.dumps({"loss": loss, "logits": logits(job["adapter"], job["ids"])}))
