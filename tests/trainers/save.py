"""Runs beside the real trainers: save untrained drafters as they do, for tiny targets.

The argument is JSON: by each target's folder, its config and speculators' command. SpecForge exports a drafter for the
first target, with the command in the second argument.
"""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from specforge import cli as specforge
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig
from speculators.train import cli
from speculators.train.config import TrainConfig
from transformers import AutoConfig

targets = json.loads(sys.argv[1])
for folder, (settings, command) in targets.items():
    config = AutoConfig.for_model(**settings)
    config.save_pretrained(folder)
    text = config.get_text_config()
    tensors = {name: torch.ones(text.vocab_size, text.hidden_size) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm"] = torch.ones(text.hidden_size)
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, f"{folder}/model.safetensors")
    cli.main(
        TrainConfig.resolve([*command[2:], "--dry-run", "--mask-token-id", "0", "--save-path", f"{folder}-drafter"])
    )

first = json.loads(Path(next(iter(targets)), "config.json").read_text())
d2t, t2d = (torch.from_numpy(np.load(next(Path().glob(f"{name}-*.npy")))) for name in ("d2t", "t2d"))
draft = first | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": len(d2t)}
Path("DRAFT_CONFIG").write_text(json.dumps(draft))
weights = AutoDraftModel.from_config(AutoDraftModelConfig.from_file("DRAFT_CONFIG")).state_dict()
Path("output/run-step1").mkdir(parents=True)
state = {"strategy": "eagle3", "draft_state_dict": weights | {"d2t": d2t, "t2d": t2d}}
torch.save(state, "output/run-step1/training_state.pt")
specforge.main(shlex.split(sys.argv[2])[1:])
print("null")
