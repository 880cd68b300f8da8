"""Stand-ins for drafters. A scripted server that is launched with one behaves as its config says."""

import json
import random
from pathlib import Path


def scripted_drafter(folder, model, drafts=0.5, megabytes=0, **behaviour):
    """A small whole model, which SGLang takes as STANDALONE. `drafts` is a chance, or the behaviour of that name."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": json.loads(Path(model, "config.json").read_text())["vocab_size"],
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "hidden_size": 1024,
        "scripted": {"drafts": drafts if isinstance(drafts, dict) else {"": drafts}, **behaviour},
    }
    (folder / "config.json").write_text(json.dumps(config))
    data = random.Random(str(config)).randbytes(int(megabytes * 2**20) + 8)
    header = json.dumps({"w": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    return folder


def speculating(path, drafts):
    """The behaviour of an attached server that has loaded a drafter."""
    flags = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": path, "speculative_num_steps": 3}
    return {"flags": flags, "drafts": drafts if isinstance(drafts, dict) else {"": drafts}}


def true_length(chance):
    """The acceptance length of three drafts, each of which has this chance."""
    return 1 + chance + chance**2 + chance**3
