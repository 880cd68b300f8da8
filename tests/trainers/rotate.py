"""Runs beside speculators and SGLang: print as JSON how far their rotary embeddings of each drafter are apart.

For each argument NAME, SGLang reads the config in NAME-served, and speculators the checkpoint in NAME-drafter.
"""

import json
import sys

import torch
from sglang.srt.hf_transformers.config import get_config
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler
from speculators import SpeculatorModel

POSITIONS = torch.tensor([0, 1, 7, 100, 1000])

set_global_server_args_for_scheduler(ServerArgs(model_path="dummy", device="cpu"))
distances = {}
for name in sys.argv[1:]:
    config = get_config(f"{name}-served", trust_remote_code=False)
    rope, width = config.rope_parameters, int(config.head_dim * (getattr(config, "partial_rotary_factor", None) or 1))
    served = get_rope(config.head_dim, width, config.max_position_embeddings, rope["rope_theta"], rope_scaling=rope)
    cos, sin = SpeculatorModel.from_pretrained(f"{name}-drafter").rotary_emb(torch.ones(1), POSITIONS[None])
    trained = torch.cat([part[0].chunk(2, -1)[0] for part in (cos, sin)], -1)
    distances[name] = (served.cos_sin_cache[POSITIONS] - trained).abs().max().item()
assert get_config("dspark-drafter", trust_remote_code=False).target_layer_ids == [1, 5, 8]  # SGLang's own conversion
print(json.dumps(distances))
