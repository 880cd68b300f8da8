"""The replies that a run has generated so far, read from its journal while that is being written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import PurePosixPath
from typing import Literal

import msgspec
import pyarrow as pa

from tracemill.dataset.journal.files import ROOT, peek, traces_in
from tracemill.dataset.records import JOURNAL, REJECTED, Trace
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Plan, Staged
from tracemill.dataset.runs.settings import Settings
from tracemill.dataset.token_texts import TokenTexts, read_token_texts
from tracemill.dataset.versions.listing import TITLE_LENGTH
from tracemill.model.messages import Message, openai_message
from tracemill.quality.checks import CHECKS
from tracemill.quality.judge import Judgement, judgements_of_chunk
from tracemill.recipe import Recipe
from tracemill.storage.tables import ids_in, read_table, values
from tracemill.web.rows.files import COLUMNS, LeftOutFile, RowContent, RowFile, staged_column, with_columns
from tracemill.web.rows.filters import Filter

_ALWAYS_READ = ("id", "conversation", "source", "sample", "output_tokens", "score", "faults")
_FACTS = ("finish_reason", "prompt_tokens", "reasoning_tokens", "session")


def files_of_run(folder: RunFolder, settings: Settings) -> list[RowFile]:
    """The run's files that hold rows, those with replies first."""
    storage = folder.storage
    run = _Run(folder, settings)

    def left_out(key: str, kind: Literal["rejected", "duplicate"]) -> LeftOutFile:
        read = partial(read_table, storage, key, REJECTED.names, may_lack_some=True)
        texts = partial(staged_column, storage, key, "text")
        return LeftOutFile(name=key, identity=f"{storage.uri}/{key}", kind=kind, read=read, texts=texts)

    journal_keys = [key for key in storage.list(f"{ROOT}/{folder.id}") if key.endswith((".seg", ".parquet"))]
    files: list[RowFile] = [_JournalFile(run, key) for key in journal_keys]
    for staged in folder.read_all("staged", Staged):
        files += [left_out(key, "rejected") for key in staged.rejected_parts]
    if run.plan:
        files += [left_out(key, "duplicate") for key in run.plan.duplicates]
    return files


def content_of(trace: Trace) -> RowContent:
    record = trace.generation
    ids = [*trace.prompt_ids.tolist(), *trace.output_ids.tolist()]
    return RowContent(
        ids=ids,
        spans=(record.prompt_tokens, len(ids)),
        reasoning_tokens=record.reasoning_tokens,
        messages=[openai_message(message) for message in trace.messages],
        error=record.error,
        facts={name: getattr(record, name) for name in _FACTS},
    )


def title_of(messages: Sequence[Message]) -> str:
    """The start of the last user turn, as in a version's listing."""
    for message in reversed(messages):
        if message.role == "user":
            return message.content[:TITLE_LENGTH]
    return ""


class _Run:
    """What a run's journal files have in common, so that it is read once for all of them."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.storage = folder.storage
        self.plan = folder.read("plan.json", Plan)
        self.validation = Recipe.model_validate(settings.recipe).validation
        self.judgements = cache(partial(judgements_of_chunk, folder.storage))  # by chunk folder
        self.source_ids = lru_cache(maxsize=8)(self._read_source_ids)
        self._model = settings.model

    @cached_property
    def token_texts(self) -> TokenTexts | None:
        return read_token_texts(self.storage, self._model.parts)

    def _read_source_ids(self, chunk: int) -> dict[tuple[str, str], str]:
        """Each prompt's id in its source, by source and conversation."""
        if self.plan is None:
            return {}
        prompts = read_table(self.storage, self.plan.chunks[chunk].prompts, ["source", "id", "source_id"])
        return {(row["source"], row["id"]): row["source_id"] for row in prompts.to_pylist()}


@dataclass(frozen=True)
class _JournalFile:
    run: _Run
    name: str  # its key, below work/journal/<run>/<chunk>

    @property
    def identity(self) -> str:
        return f"{self.run.storage.uri}/{self.name}#{len(self._judgements)}"

    def may_match(self, wanted: Filter) -> bool:
        return wanted.kind in (None, "passed", "quarantined") and not wanted.split

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        needs_messages = any(name in columns for name in ("title", "turn", "prompt", "reply"))
        stored = list(_ALWAYS_READ)
        if needs_messages:
            stored += ["messages", "parent"]
        if "reply" in columns:
            stored.append("output_ids")
        records = peek(self.run.storage, self.name, stored)

        derived = self._verdicts(records)
        if "source_id" in columns:
            derived["source_id"] = self._source_ids(records)
        if needs_messages:
            conversations = [msgspec.json.decode(text, type=list[Message]) for text in values(records["messages"])]
            derived["title"] = list(map(title_of, conversations))
            derived["turn"] = list(map(_turn, conversations, values(records["parent"])))
            derived["prompt"] = list(map(_prompt_text, conversations))
            if "reply" in columns:
                derived["reply"] = list(map(_reply_text, conversations, self._outputs(records)))

        table = records.drop_columns("score").rename_columns({"conversation": "conversation_id"})
        for name, column in derived.items():
            table = table.append_column(name, pa.array(column, COLUMNS.field(name).type))
        yield with_columns(table, columns)

    def contents(self, numbers: Sequence[int], *, with_ids: bool) -> Iterator[RowContent]:
        records = peek(self.run.storage, self.name, JOURNAL.names)
        for number in numbers:
            traces = list(traces_in(records.slice(number, 1), self.name).values())
            yield content_of(traces[0]) if traces else RowContent()  # the file may have been compacted away

    @property
    def _chunk_folder(self) -> PurePosixPath:
        return PurePosixPath(*PurePosixPath(self.name).parts[:4])

    @property
    def _judgements(self) -> dict[str, Judgement]:
        return self.run.judgements(str(self._chunk_folder))

    def _verdicts(self, records: pa.Table) -> dict[str, Sequence[object]]:
        """The columns kind, reasons, kept and score, with what has been found since a record was stored."""
        judgements = self._judgements
        faults = values(records["faults"])
        scores = values(records["score"])
        for number, record_id in enumerate(values(records["id"])):
            if judgement := judgements.get(record_id):
                built_in = [fault for fault in faults[number] if fault in CHECKS]
                faults[number] = [*built_in, *judgement.faults]
                scores[number] = judgement.score
        policy = self.run.validation.policy
        reasons = [[fault for fault in found if policy(fault) != "keep"] for found in faults]
        kinds = ["quarantined" if found else "passed" for found in reasons]
        kept = [[fault for fault in found if policy(fault) == "keep"] for found in faults]
        return {"kind": kinds, "reasons": reasons, "kept": kept, "score": scores}

    def _source_ids(self, records: pa.Table) -> list[str | None]:
        known = self.run.source_ids(int(self._chunk_folder.name))
        prompts = zip(values(records["source"]), values(records["conversation"]), strict=True)
        return [known.get(prompt) for prompt in prompts]

    def _outputs(self, records: pa.Table) -> list[str]:
        texts = self.run.token_texts
        if texts is None:
            return [""] * len(records)
        return [texts.decode(ids.tolist()) for ids in ids_in(records["output_ids"])]


def _turn(messages: Sequence[Message], parent: str | None) -> int:
    """The assistant's messages before a first reply are the source's, and no turns of the model."""
    return sum(message.role == "assistant" for message in messages) if parent else 0


def _prompt_text(messages: Sequence[Message]) -> str:
    return "\n".join(message.content for message in messages if message.role != "assistant")


def _reply_text(messages: Sequence[Message], output: str) -> str:
    """With the assistant's earlier turns, as a version's rows have it."""
    texts = []
    for message in messages:
        if message.role == "assistant":
            texts += [message.reasoning_content or "", message.content]
            texts += [call.arguments for call in message.tool_calls]
    return "\n".join([*texts, output])
