"""Does a drafter learn more from the model's own replies than from the source's answers to the same prompts?

    python -m benchmarks.drafters GSM8K_TRAIN_JSONL FOLDER

All runs on the CPU. Another run in the same folder goes on after the last stage that was finished.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tokenizers import Tokenizer

from benchmarks.harness import TRACEMILL
from benchmarks.load import SMOL
from tests.trainers.on_cpu import Trainers
from tracemill import pull
from tracemill.model import files
from tracemill.trainers.exports import EXPORTS
from tracemill.trainers.vocabulary import commonest

_PROMPTS = 600
_DRAFT_VOCABULARY = 2000
_EPOCHS = 4
_RECIPE = {
    "name": "gsm8k",
    "model": {"path": SMOL},
    "sources": [{"path": "gsm8k.jsonl", "prompt_column": "question"}],
    "server": {"launch": {"device": "cpu", "args": {"max_running_requests": 96, "max_total_tokens": 32768}}},
    "sampling": {"temperature": 0, "max_new_tokens": 96},
    "validate": {"max_truncated": 1, "checks": {"truncated": "keep"}},
    "output": {
        "uri": "data",
        "exports": ["speculators"],
        "validation_share": 0.1,
        "draft_vocab_size": _DRAFT_VOCABULARY,
    },
}


def main(gsm8k: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "gsm8k.jsonl").write_text("".join(gsm8k.read_text().splitlines(keepends=True)[:_PROMPTS]))
    recipe = folder / "gsm8k.yaml"
    recipe.write_text(yaml.safe_dump(_RECIPE))
    subprocess.run([TRACEMILL, "run", recipe], check=True)
    for replies in ("own", "source"):
        if not (folder / replies).exists():
            _train(folder, replies)
    drafters = ("--drafter", folder / "own", "--against", folder / "source")
    subprocess.run([TRACEMILL, "evaluate", recipe, *drafters, "--rows", str(_PROMPTS), "--seconds", "0"], check=True)


def _train(folder: Path, replies: str) -> None:
    work = folder / f"training-{replies}"
    shutil.rmtree(work, ignore_errors=True)
    pulled = pull(str(folder / "data/gsm8k"), work / "traces", "speculators")
    _rewrite(work / "traces", _lines(folder / "gsm8k.jsonl"), replies)
    last = Trainers(work).train(pulled, f"--epochs {_EPOCHS} --lr 1e-3 --total-seq-len 512")[-1]
    print(f"{replies}: {last['steps']} steps, next-token accuracy {last['full_acc_0_epoch']:.1%}", flush=True)
    (work / f"output/checkpoints/{_EPOCHS - 1}").rename(folder / replies)
    shutil.rmtree(work)


def _rewrite(export: Path, problems: list[dict[str, Any]], replies: str) -> None:
    """Give the training rows these replies, each cut to the shorter of the two, and count their draft vocabulary."""
    tokenizer = Tokenizer.from_file(str(files.resolve(SMOL, None).folder / "tokenizer.json"))

    def sources_answer(prompt: list[int]) -> list[int]:
        asked = tokenizer.decode(prompt)
        (answer,) = (problem["answer"] for problem in problems if problem["question"].strip() in asked)
        answer = re.sub(r"<<.*?>>", "", answer)  # without the notes for a calculator
        return list(tokenizer.encode(f"{answer}<|im_end|>", add_special_tokens=False).ids)

    rows = _lines(export / "train/rows.jsonl")
    counts = np.zeros(tokenizer.get_vocab_size(), np.int64)
    for row in rows:
        given = row["loss_mask"].index(1)
        prompt = row["input_ids"][:given]
        both = {"own": row["input_ids"][given:], "source": sources_answer(prompt)}
        reply = both[replies][: min(map(len, both.values()))]
        row.update(input_ids=prompt + reply, loss_mask=[0] * given + [1] * len(reply))
        np.add.at(counts, reply, 1)
    (export / "train/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    vocabulary = commonest(counts, _DRAFT_VOCABULARY, version="")
    EXPORTS["speculators"].close(export, vocabulary)

    held_out = [row["input_ids"][row["loss_mask"].index(1) :] for row in _lines(export / "validation/rows.jsonl")]
    coverage = vocabulary.coverage(np.bincount(np.concatenate(held_out), minlength=len(counts)))
    print(f"{replies}: {len(rows)} rows with {counts.sum():,} tokens of replies", flush=True)
    print(f"{replies}: the draft vocabulary has {coverage:.1%} of the tokens of {len(held_out)} held-out replies")


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute())
