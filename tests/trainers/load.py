"""Runs beside the real trainers: read an export as the given training command would, and print it as JSON."""

import json
import sys
from types import SimpleNamespace

import torch


def speculators(arguments):
    from speculators.train.cli import parse_vocab_mappings
    from speculators.train.config import TrainConfig
    from speculators.train.data import ArrowDataset
    from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

    config = TrainConfig.resolve(arguments)
    d2t, t2d, size = parse_vocab_mappings(config.draft)
    counted = torch.load(f"{config.data.data_path}-train/token_freq.pt")
    own = build_vocab_mappings_from_distribution(counted, size, len(t2d))
    assert torch.equal(own[0], d2t) and torch.equal(own[1], t2d), "speculators counts another vocabulary"
    data = config.data
    splits = {
        name: ArrowDataset(data.total_seq_len, data.data_path, train_ratio=data.train_data_ratio, split=split).data
        for name, split in (("train", "train"), ("validation", "val"))
    }
    assert max(len(row["input_ids"]) for rows in splits.values() for row in rows) <= data.total_seq_len
    return splits, d2t, t2d


def specforge(arguments):
    from specforge.config import Config, apply_overrides
    from specforge.data.prompt_builder import prepare_prompt_tasks
    from specforge.modeling.draft.base import Eagle3DraftModel

    base = Config.model_validate(
        {
            "model": {"target_model_path": "another/model"},
            "data": {"train_data_path": "text.jsonl"},
            "training": {"max_steps": 1},
            "deployment": {
                "mode": "disaggregated",
                "disaggregated": {
                    "control_dir": "control",
                    "backend": "mooncake",
                    "server_urls": ["http://127.0.0.1:9"],
                },
            },
        }
    )
    config = apply_overrides(base, arguments[2:])
    unused = dict.fromkeys(("chat_template", "cache_dir", "cache_key", "num_proc"))
    unused |= {"is_preformatted": False, "train_only_last_turn": False}
    tasks = prepare_prompt_tasks(config.data.prompts_path, None, max_length=config.data.max_length, **unused)
    saved = torch.load(config.model.vocab_mapping_path, weights_only=True)
    assert (saved["d2t"].dtype, saved["t2d"].dtype) == (torch.int64, torch.bool)
    drafter = SimpleNamespace(d2t=torch.zeros_like(saved["d2t"]), t2d=torch.zeros_like(saved["t2d"]))
    Eagle3DraftModel.load_vocab_mapping(drafter, config.model.vocab_mapping_path)
    return {"train": [task["payload"] for task in tasks]}, drafter.d2t, drafter.t2d


splits, d2t, t2d = {"speculators": speculators, "specforge": specforge}[sys.argv[1]](sys.argv[3:])
pairs = {
    split: [[list(map(int, row[name])) for name in ("input_ids", "loss_mask")] for row in rows]
    for split, rows in splits.items()
}
print(json.dumps({"rows": pairs, "d2t": d2t.tolist(), "t2d": t2d.tolist()}))
