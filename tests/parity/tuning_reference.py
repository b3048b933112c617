"""What peft and TRL give. It runs in the peers' environment, and never imports our package.

Usage: python -m tests.parity.tuning_reference JOB.json OUT.npz.
"""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from benchmarks.peers.preference import dpo_loss


def logits(model, ids):
    ids = torch.tensor(ids)
    targets = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=ids, **targets).logits.numpy()


def base_model(place):
    kind = transformers.AutoConfig.from_pretrained(place).architectures[0]
    return getattr(transformers, kind).from_pretrained(place, dtype=torch.float32)


def outputs(base, ours, theirs, ids, rows=None):
    """The logits of our adapter, and of a random one of peft's, which is saved as `theirs`."""
    found = {"ours": logits(peft.PeftModel.from_pretrained(base_model(base), ours), ids)}
    config = peft.LoraConfig(
        r=3, lora_alpha=2, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(base_model(base), config)
    model.save_pretrained(theirs)
    return found | {"theirs": logits(model, ids), "loss": dpo_loss(ours, rows, 0.1) if rows else 0}


if __name__ == "__main__":
    torch.manual_seed(0)
    np.savez(sys.argv[2], **outputs(**json.loads(Path(sys.argv[1]).read_text())))
