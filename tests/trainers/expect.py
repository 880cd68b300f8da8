"""Runs beside speculators: print as JSON, by source, how many drafts each round should accept in greedy replies.

speculators' own model drafts from every place in each reply. A server drafts only where its last round ended, which is
more often a hard place, so the rounds are played through. The same is done with the layer after each right one.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch
from speculators.models.eagle3 import Eagle3DraftModel
from transformers import AutoModelForCausalLM

STEPS = 3

checkpoint, rows = sys.argv[1], map(json.loads, Path(sys.argv[2]).read_text().splitlines())
config = Eagle3DraftModel.config_class.from_pretrained(checkpoint)
config.transformer_layer_config._attn_implementation = "sdpa"
drafter = Eagle3DraftModel.from_pretrained(checkpoint, config=config).float().eval()
target = AutoModelForCausalLM.from_pretrained(config.speculators_config.verifier.name_or_path, dtype=torch.float32)


def drafts_after_each_token(ids, states):
    given = ids[None, 1:]
    steps = drafter(torch.cat(states, -1)[:, :-1], given, document_ids=torch.zeros_like(given), ttt_steps=STEPS)
    drafts = torch.cat(steps).T
    return [None, *(drafts + drafter.d2t[drafts]).tolist()]


def rounds(ids, drafts, place):
    """The number of drafts that each round accepts. `place` is that of the reply's first token, which has no round."""
    while place < len(ids) - 1:
        accepted = 0
        for draft, token in zip(drafts[place], ids[place + 1 :], strict=False):
            if draft != token:
                break
            accepted += 1
        yield accepted
        place += accepted + 1


counts = {"right": defaultdict(list), "next_layers": defaultdict(list)}
with torch.no_grad():
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        states = target.model(ids[None], output_hidden_states=True).hidden_states
        for name, shift in (("right", 0), ("next_layers", 1)):
            drafts = drafts_after_each_token(ids, [states[layer + shift] for layer in drafter.target_layer_ids])
            counts[name][row["source"]] += rounds(row["input_ids"], drafts, row["loss_mask"].index(1))
print(json.dumps(counts))
