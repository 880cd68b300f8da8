"""Time and memory for importing many old replies."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.harness import TRACEMILL, Command, Figure, Usage, scaled
from benchmarks.load import write_prompts, write_recipe
from benchmarks.replies import zipf_words

_TOKENS = 1000  # of each reply
_CORPUS_TOKENS = 1_000_000


def importing(model: Path) -> Iterator[Figure]:
    count = scaled(100_000)
    tenth, full = (_import(model, rows) for rows in (count // 10, count))
    yield Figure(
        measure=f"Memory to import {count:,} replies of {_TOKENS:,} tokens",
        result=f"{full.gigabytes:.2f} GB ({full.cpu_seconds:.0f} s of CPU time)",
        target="at most 1 GB",
        met=full.gigabytes <= 1,
    )
    growth = full.gigabytes / tenth.gigabytes
    yield Figure(
        measure="The same, against a tenth of them",
        result=f"{growth:.1f} times ({tenth.gigabytes:.2f} GB, {tenth.cpu_seconds:.0f} s)",
        target="at most 2 times",
        met=growth <= 2,
    )


def _import(model: Path, count: int) -> Usage:
    prompts = write_prompts(np.full(count, _TOKENS))
    old = prompts.with_name("old.jsonl")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    words, draws = zipf_words(tokenizer, _CORPUS_TOKENS)
    corpus = [str(words[draw][0]) for draw in draws]
    ending = tokenizer.encode("\n</think>\n\nDone.<|im_end|>").ids
    starts = np.random.default_rng(0).integers(_CORPUS_TOKENS - _TOKENS, size=count)
    with prompts.open() as rows, old.open("w") as file:
        for row, start in zip(rows, starts, strict=True):
            question = json.loads(row)["conversations"][0]["content"]
            prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n").ids
            output = ",".join([*corpus[start : start + _TOKENS - len(ending)], *map(str, ending)])
            file.write(f'{{"prompt_ids": {prompt}, "output_ids": [{output}]}}\n')
    recipe = write_recipe(prompts, model, urls=[], server={})
    command = Command([TRACEMILL, "import", recipe, old, "--sampling=recipe", "--apply"], prompts.parent)
    usage = command.run()
    if f"Took {count:,} of {count:,}" not in command.output():
        raise command.failure("did not take every reply")
    shutil.rmtree(prompts.parent)
    return usage
