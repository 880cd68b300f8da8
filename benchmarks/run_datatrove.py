"""datatrove's inference runner on a file of prompts. It runs in the peers' environment."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
from datatrove.pipeline.writers import JsonlWriter

_MAX_TOKENS = int(os.environ.get("MAX_TOKENS") or 16384)
_moments: list[float] = []  # at which requests began and ended


async def rollout(document: Document, generate: Any) -> Any:
    _moments.append(time.monotonic())
    reply = await generate({"messages": [{"role": "user", "content": document.text}], "max_tokens": _MAX_TOKENS})
    _moments.append(time.monotonic())
    return reply


def main(prompts: str, model: str, url: str, concurrency: str, checkpoints: str | None = None) -> None:
    rows = map(json.loads, Path(prompts).read_text().splitlines())
    documents = [Document(row["conversations"][0]["content"], row["id"]) for row in rows]
    config = InferenceConfig(
        server_type="endpoint", endpoint_url=url, model_name_or_path=model, max_concurrent_generations=int(concurrency)
    )
    names = {"output_filename": "${rank}_${chunk_index}.jsonl"} if checkpoints else {}
    writer = JsonlWriter("out", compression=None, **names)
    runner = InferenceRunner(rollout, config, writer, checkpoints_local_dir=checkpoints)
    LocalPipelineExecutor([documents, runner], logging_dir="logs").run()
    if _moments:
        print(f"Generated for {_moments[-1] - _moments[0]} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
