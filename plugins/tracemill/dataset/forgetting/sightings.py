"""One table of every place where a data set has a prompt, with all that tells which source row it came from."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import journal
from tracemill.dataset.migrations.takedowns import UnmarkedPrompts
from tracemill.dataset.origins import read_origins
from tracemill.dataset.runs.folder import RUNS
from tracemill.dataset.versions.reader import Version, version_at
from tracemill.digest import digest
from tracemill.storage import Storage
from tracemill.storage.tables import read_table, values

_MOST_NAMED = 10

# `id` is a published row's or a record's. A prompt that is not `selected` was only staged. Any other column is null
# where its place doesn't tell it.
_SIGHTINGS = pa.schema(
    {
        **dict.fromkeys(("source", "source_id", "conversation", "id"), pa.string()),
        **dict.fromkeys(("row", "gist"), pa.uint64()),
        **dict.fromkeys(("texts", "turns"), pa.list_(pa.uint64())),
        "selected": pa.bool_(),
    }
)


def all_sightings(storage: Storage, versions: Sequence[Version], unmarked: UnmarkedPrompts) -> pa.Table:
    tables = [_sightings(table, selected=True) for table in read_origins(storage)]
    tables += _staged(storage, unmarked)
    with_origins = {conversation for table in tables for conversation in values(table["conversation"])}
    tables += _generated(storage, with_origins, unmarked)
    tables += _published([*versions, *_trials(storage)])
    prompts = pa.concat_tables([_SIGHTINGS.empty_table(), *tables])
    return pa.concat_tables([prompts, *_rejected(storage, prompts)])


def having(table: pa.Table, **wanted: Any) -> pa.Table:
    """The rows in which any of these columns has one of its wanted values."""
    found = pa.repeat(False, len(table))
    for name, some in wanted.items():
        found = pc.or_(found, pc.is_in(table[name], pa.array(some, table[name].type)))
    return table.filter(found)


def each_text(table: pa.Table) -> pa.Table:
    """A row for each of the rows' `texts`, which is in the column `text`."""
    texts = table["texts"].combine_chunks()
    rows = table.drop_columns(["texts", "turns"]).take(pc.list_parent_indices(texts))
    return rows.append_column("text", texts.flatten())


def distinct(table: pa.Table, column: str) -> set[Any]:
    return set(pc.unique(table[column]).drop_null().to_pylist())


def names(sightings: pa.Table) -> str:
    pairs = sightings.group_by(["conversation", "source"]).aggregate([]).sort_by("conversation")
    named = [f"{row['conversation']} (in {row['source']})" for row in pairs.slice(0, _MOST_NAMED).to_pylist()]
    more = f", and {len(pairs) - _MOST_NAMED:,} more" if len(pairs) > _MOST_NAMED else ""
    return ", ".join(named) + more


def _sightings(table: pa.Table, selected: bool) -> pa.Table:
    known = {name: table[name] for name in table.column_names} | {"selected": pa.repeat(selected, len(table))}
    return pa.table([known.get(field.name, pa.nulls(len(table), field.type)) for field in _SIGHTINGS], _SIGHTINGS)


def _staged(storage: Storage, unmarked: UnmarkedPrompts) -> Iterator[pa.Table]:
    for key in storage.list("work/staged"):
        if PurePosixPath(key).name.startswith("prompts-"):
            table = read_table(storage, key, ["source", "source_id", "id", "row", "gist", "texts"], may_lack_some=True)
            origins = unmarked.completed(table.rename_columns({"id": "conversation"}), key)
            yield _sightings(origins, selected=False)


def _rejected(storage: Storage, prompts: pa.Table) -> Iterator[pa.Table]:
    """The rejected rows whose text is staged. A digest of a row's mark stands for its conversation.

    Where a row has been mended, or has been a prompt before, its id means that prompt.
    """
    for key in storage.list("work/staged"):
        if PurePosixPath(key).name.startswith("rejected-"):
            table = read_table(storage, key, ["source", "source_id", "row"], may_lack_some=True)
            if "row" not in table.column_names:
                continue
            in_source = having(prompts, source=distinct(table, "source"))
            table = table.filter(pc.invert(pc.is_in(table["source_id"], in_source["source_id"]))).drop_null()
            stand_ins = pa.array([digest(mark) for mark in values(table["row"])], pa.string())
            yield _sightings(table.append_column("conversation", stand_ins), selected=False)


def _generated(storage: Storage, with_origins: set[str], unmarked: UnmarkedPrompts) -> Iterator[pa.Table]:
    """`with_origins`: the conversations whose origins are known. The others' are guessed from their records."""
    files_with_others = []
    for file in journal.compact(storage):
        table = journal.read_generations(storage, file).select(["source", "conversation", "id"])
        yield _sightings(table, selected=True)
        if not with_origins.issuperset(values(table["conversation"])):
            files_with_others.append(file)
    traces = (trace for file in files_with_others for trace in journal.read_traces(storage, file).values())
    others = (trace for trace in traces if trace.generation.conversation not in with_origins)
    yield _sightings(unmarked.origins_of(others), selected=True)


def _trials(storage: Storage) -> Iterator[Version]:
    prefixes = (key.removesuffix("manifest.json") for key in storage.list(RUNS) if key.endswith("/manifest.json"))
    return filter(None, (version_at(storage, prefix) for prefix in prefixes))


def _published(versions: Sequence[Version]) -> Iterator[pa.Table]:
    shards = {
        file.sha256: (version, file) for version in versions for file in version.manifest.files if file.holds_replies
    }
    for version, file in shards.values():
        with version.parquet(file) as shard:
            table = shard.read(["source", "source_id", "conversation_id", "id"], use_threads=False)
        yield _sightings(table.rename_columns({"conversation_id": "conversation"}), selected=True)
