"""Published rows in the layout that each trainer reads, and the commands that train on them."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tracemill.dataset.versions.manifest import Manifest
from tracemill.dataset.versions.torch_file import save_tensors
from tracemill.dataset.versions.vocabulary import DraftVocabulary
from tracemill.model import families

Rows = Callable[[pa.RecordBatch], Iterator[dict[str, Any]]]


@dataclass(frozen=True)
class Export:
    rows: Rows
    commands: Callable[[Manifest, str], list[list[str]]]
    vocabulary: Callable[[DraftVocabulary, Path], None] | None = None
    layout: str = "{split}.jsonl"

    def append(self, folder: Path, split: str, table: pa.Table) -> None:
        path = folder / self.layout.format(split=split)
        path.parent.mkdir(parents=True, exist_ok=True)
        encoder = msgspec.json.Encoder()
        with path.open("ab") as file:
            for batch in table.to_batches(100):
                file.write(encoder.encode_lines(self.rows(batch)))

    def close(self, folder: Path, vocabulary: DraftVocabulary) -> None:
        if self.vocabulary:
            self.vocabulary(vocabulary, folder)

    def script(self, manifest: Manifest, folder: str) -> str:
        """The shell commands that train on a copy of this export in `folder`."""
        return "\n".join(map(shlex.join, self.commands(manifest, folder)))


def _token_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    for ids, mask in zip(batch["input_ids"], batch["loss_mask"], strict=True):
        yield {"input_ids": ids.values.to_numpy().tolist(), "loss_mask": mask.values.to_numpy().tolist()}


def _message_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """An assistant turn has weight 1 if this row supervises it, and 0 if it is only context."""
    for row, mask in zip(batch.select(["id", "messages", "tools"]).to_pylist(), batch["loss_mask"], strict=True):
        messages = [{key: value for key, value in message.items() if value is not None} for message in row["messages"]]
        supervised = int((np.diff(mask.values.to_numpy()) == 1).sum())
        for back, reply in enumerate(message for message in reversed(messages) if message["role"] == "assistant"):
            reply["weight"] = int(back < supervised)
        tools = {"tools": msgspec.json.decode(row["tools"])} if row["tools"] else {}
        yield {"id": row["id"], "messages": messages, **tools}


def _specforge_vocabulary(vocabulary: DraftVocabulary, folder: Path) -> None:
    save_tensors({"d2t": vocabulary.d2t(), "t2d": vocabulary.t2d()}, folder / "vocab_mapping.pt")


def _speculators_vocabulary(vocabulary: DraftVocabulary, folder: Path) -> None:
    np.save(folder / f"d2t-{len(vocabulary.ids)}.npy", vocabulary.d2t())
    np.save(folder / f"t2d-{len(vocabulary.ids)}.npy", vocabulary.t2d())


def _tensors(manifest: Manifest) -> tuple[str, ...]:
    """The embedding's and the output head's names, unless the embedding has the name that SpecForge assumes."""
    names = tuple(manifest.model.get("tensors") or families.named(manifest.model["family"]).tensors or ())
    return () if names[:1] == ("model.embed_tokens.weight",) else names


def _specforge_commands(manifest: Manifest, folder: str) -> list[list[str]]:
    overrides = {
        "model.target_model_path": manifest.model["path"],
        **({"model.trust_remote_code": "true"} if manifest.model["trust_remote_code"] else {}),
        **dict(zip(("model.embedding_key", "model.lm_head_key"), _tensors(manifest), strict=False)),
        "model.vocab_mapping_path": f"{folder}/vocab_mapping.pt",
        "data.train_data_path": "",
        "data.prompts_path": f"{folder}/train.jsonl",
        "data.max_length": manifest.statistics.longest_row,  # the default of 2048 cuts rows silently
    }
    return [["specforge", "train", "--config", "eagle3-online.yaml", *(f"{k}={v}" for k, v in overrides.items())]]


def _speculators_commands(manifest: Manifest, folder: str) -> list[list[str]]:
    model, length = manifest.model["path"], str(manifest.statistics.longest_row)
    size, prepared = manifest.draft_vocab.size, f"{folder}-prepared"
    trust = ["--trust-remote-code"] * manifest.model["trust_remote_code"]
    prepare = ["--model", model, "--data", f"{folder}/train", "--output", prepared, "--seq-length", length]
    train = [
        *("--speculator-type", "eagle3", "--verifier-name-or-path", model, "--data-path", prepared),
        *("--total-seq-len", length, "--draft-vocab-size", str(size)),
        *("--d2t-path", f"{folder}/d2t-{size}.npy", "--t2d-path", f"{folder}/t2d-{size}.npy"),
    ]
    return [["speculators", "prepare-data", *prepare, *trust], ["speculators", "train", *train, *trust]]


EXPORTS = {
    "specforge": Export(_token_rows, _specforge_commands, _specforge_vocabulary),
    # It loads every JSON file below the folder that it is given, so each split has its own.
    "speculators": Export(_token_rows, _speculators_commands, _speculators_vocabulary, "{split}/rows.jsonl"),
    "messages": Export(_message_rows, lambda *_: []),
}
