"""Published rows in the layout that each trainer reads."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemill.trainers import commands as trainers
from tracemill.trainers.commands import Command, Outcome, Training
from tracemill.trainers.torch_file import save_tensors
from tracemill.trainers.vocabulary import DraftVocabulary

Rows = Callable[[pa.RecordBatch], Iterator[dict[str, Any]]]


REVISION = 2  # raise it when an export's rows change, so that none is taken over from an earlier version
_IGNORED = -100  # a label that transformers computes no loss for


@dataclass(frozen=True)
class Export:
    rows: Rows
    commands: Callable[[Training], list[Command]] = lambda _: []
    vocabulary: Callable[[DraftVocabulary, Path], None] | None = None  # writes it into a folder
    stem: str = "{split}"
    server: Callable[[Training], Command] = lambda _: []  # that has to be up while the commands run
    outcome: Outcome | None = None

    def path(self, split: str, part: int | None = None) -> str:
        stem = self.stem.format(split=split)
        return f"{stem}.jsonl" if part is None else f"{stem}-{part:05d}.jsonl"

    def append(self, path: Path, table: pa.Table) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        encoder = msgspec.json.Encoder()
        with path.open("ab") as file:
            for batch in table.to_batches(100):
                labels = batch.select(["id", "source"]).to_pylist()
                rows = (label | row for label, row in zip(labels, self.rows(batch), strict=True))
                file.write(encoder.encode_lines(rows))

    def close(self, folder: Path, vocabulary: DraftVocabulary) -> None:
        if self.vocabulary:
            self.vocabulary(vocabulary, folder)

    def script(self, training: Training) -> str:
        return "\n".join(map(shlex.join, self.commands(training)))


def _tokens(batch: pa.RecordBatch) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int8]]]:
    for ids, mask in zip(batch["input_ids"], batch["loss_mask"], strict=True):
        yield ids.values.to_numpy(), mask.values.to_numpy()


def _token_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    return ({"input_ids": ids.tolist(), "loss_mask": mask.tolist()} for ids, mask in _tokens(batch))


def _labelled_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    for ids, mask in _tokens(batch):
        labels = np.where(mask, ids, _IGNORED).tolist()
        yield {"input_ids": ids.tolist(), "labels": labels, "attention_mask": [1] * len(ids)}


def _message_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """An assistant turn has weight 1 if this row supervises it, and 0 if it is only context."""
    for row, mask in zip(batch.select(["messages", "tools"]).to_pylist(), batch["loss_mask"], strict=True):
        messages = [{key: value for key, value in message.items() if value is not None} for message in row["messages"]]
        # Each supervised turn is one run of ones in the mask, and they are the last turns.
        supervised = int((np.diff(mask.values.to_numpy()) == 1).sum())
        for back, reply in enumerate(message for message in reversed(messages) if message["role"] == "assistant"):
            reply["weight"] = int(back < supervised)
        tools = {"tools": msgspec.json.decode(row["tools"])} if row["tools"] else {}
        yield {"messages": messages, **tools}


def _specforge_vocabulary(vocabulary: DraftVocabulary, folder: Path) -> None:
    save_tensors({"d2t": vocabulary.d2t(), "t2d": vocabulary.t2d()}, folder / "vocab_mapping.pt")


def _speculators_vocabulary(vocabulary: DraftVocabulary, folder: Path) -> None:
    np.save(folder / f"d2t-{len(vocabulary.ids)}.npy", vocabulary.d2t())
    np.save(folder / f"t2d-{len(vocabulary.ids)}.npy", vocabulary.t2d())


EXPORTS = {
    "specforge": Export(
        _token_rows, commands=trainers.specforge, vocabulary=_specforge_vocabulary, outcome=trainers.SPECFORGE_OUTCOME
    ),
    "speculators": Export(
        _token_rows,
        commands=trainers.speculators,
        vocabulary=_speculators_vocabulary,
        stem="{split}/rows",  # speculators loads every JSON file below the folder that it is given
        server=trainers.hidden_state_server,
        outcome=trainers.SPECULATORS_OUTCOME,
    ),
    "sft": Export(_labelled_rows),
    "messages": Export(_message_rows),
}
