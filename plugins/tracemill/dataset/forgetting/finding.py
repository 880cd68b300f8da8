"""From what a person asks to have forgotten to all the conversations that hold it."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracemill.dataset import journal
from tracemill.dataset.forgetting.tombstones import Forgotten, beginnings
from tracemill.dataset.storage import Storage
from tracemill.dataset.storage.tables import values
from tracemill.dataset.versions.reader import Version
from tracemill.dataset.versions.search import ID_COLUMNS
from tracemill.errors import UsageError, suggestion
from tracemill.model.digest import digest


def add_rows(forgotten: Forgotten, versions: Sequence[Version], source: str | None, ids: Sequence[str]) -> None:
    """Each id is a row's, a conversation's, or a source's own for its row."""
    named: dict[str, list[dict[str, Any]]] = {id_: [] for id_ in ids}
    for row in _rows(versions, with_text=True):
        for id_ in named.keys() & {row[name] for name in ID_COLUMNS} if source in (None, row["source"]) else ():
            named[id_].append(row)
    for id_, rows in named.items():
        if not rows and digest(source, id_) not in forgotten.requests:
            raise UsageError(f"No version has a row with the id {id_!r}. `tracemill show URI --text WORDS` finds ids.")
        if len({row["conversation_id"] for row in rows}) > 1:
            meant = sorted({f"{row['conversation_id']} (in {row['source']})" for row in rows})
            raise UsageError(f"{id_!r} names several prompts. Give one of these as --id: {', '.join(meant[:10])}.")
        forgotten.requests.add(digest(source, id_))
        for row in rows:
            forgotten.conversations.add(row["conversation_id"])
            forgotten.beginnings.update(list(beginnings(_said(row)))[-1:])


def add_source(
    forgotten: Forgotten, storage: Storage, versions: Sequence[Version], listed: list[str], name: str
) -> None:
    known = {*listed, *forgotten.sources, *(each.name for version in versions for each in version.manifest.sources)}
    for file in journal.compact(storage):
        table = journal.read_generations(storage, file)
        for source, conversation in zip(values(table["source"]), values(table["conversation"]), strict=True):
            known.add(source)
            forgotten.conversations.update([conversation] * (source == name))
    if name not in known:
        raise UsageError(f"This data set has never had a source {name!r}. {suggestion(name, sorted(known))}")
    forgotten.sources.add(name)


def add_related(forgotten: Forgotten, storage: Storage, versions: Sequence[Version]) -> None:
    """Conversations that begin with a forgotten row, and those that a forgotten source has a row of."""
    for row in _rows(versions, with_text=bool(forgotten.beginnings)):
        if row["source"] in forgotten.sources or forgotten.covers(row["conversation_id"], _said(row)):
            forgotten.conversations.add(row["conversation_id"])
            forgotten.origins.add(digest(row["source"], row["source_id"]))
    for file in journal.compact(storage) if forgotten.beginnings else ():
        for trace in journal.read_traces(storage, file).values():
            if forgotten.covers(trace.generation.conversation, ((m.role, m.content) for m in trace.messages)):
                forgotten.conversations.add(trace.generation.conversation)


def _rows(versions: Sequence[Version], with_text: bool) -> Iterator[dict[str, Any]]:
    shards = {
        file.sha256: (version, file) for version in versions for file in version.manifest.files if file.holds_replies
    }
    for version, file in shards.values():
        with version.parquet(file) as shard:
            for batch in shard.iter_batches(
                500, columns=["source", *ID_COLUMNS, *["messages"] * with_text], use_threads=False
            ):
                yield from batch.to_pylist()


def _said(row: dict[str, Any]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in row.get("messages", ())]
