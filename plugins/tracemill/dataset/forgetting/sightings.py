"""One table of every place where a data set has a prompt, with all that tells which source row it came from."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import journal
from tracemill.dataset.migrations.takedowns import UnmarkedPrompts
from tracemill.dataset.origins import read_origins
from tracemill.dataset.versions.load import stored_trials
from tracemill.dataset.versions.reader import Version
from tracemill.digest import digest
from tracemill.storage import Storage
from tracemill.storage.tables import read_table, values, without

_MOST_NAMED = 10
_NAMED_CHARS = 160  # of a rejected row's listing

# `id` is a published row's or a record's. A prompt that is not `selected` was only staged. Any other column is null
# where its place doesn't tell it. Only a rejected row has a `listing`.
_SIGHTINGS = pa.schema(
    {
        **dict.fromkeys(("source", "source_id", "conversation", "id", "listing"), pa.string()),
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
    published = [*versions, *stored_trials(storage)]
    tables += _published(published)
    tables += _rejected(storage, published)
    return pa.concat_tables([_SIGHTINGS.empty_table(), *tables])


def with_listings(rejected: pa.Table) -> pa.Table:
    """Adds the column `listing`, which is all that tells a version's rejected rows apart."""
    rows = zip(*(values(rejected[name]) for name in ("source", "file", "position", "reason")), strict=True)
    listings = [f"{source}: {file}, row {position}: {reason}" for source, file, position, reason in rows]
    return rejected.append_column("listing", pa.array(listings, pa.string()))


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
    pairs = sightings.group_by(["conversation", "source"]).aggregate([("listing", "max")]).sort_by("conversation")
    named = []
    for row in pairs.slice(0, _MOST_NAMED).to_pylist():
        place = f"rejected in {row['listing_max'][:_NAMED_CHARS]}" if row["listing_max"] else f"in {row['source']}"
        named.append(f"{row['conversation']} ({place})")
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


def _rejected(storage: Storage, versions: Sequence[Version]) -> Iterator[pa.Table]:
    """A digest stands for a rejected row's conversation: that of its mark, or if none is stored, of its listing."""
    columns = ["source", "file", "position", "reason", "source_id", "row", "texts"]
    keys = (key for key in storage.list("work/staged") if PurePosixPath(key).name.startswith("rejected-"))
    tables = [with_listings(read_table(storage, key, columns, may_lack_some=True)) for key in keys]
    staged = {listing for table in tables for listing in values(table["listing"])}
    files = {file.sha256: (version, file) for version in versions for file in version.files("rejected/") if file.rows}
    tables += [without(with_listings(version.table(file)), "listing", staged) for version, file in files.values()]
    for table in tables:
        rows = _sightings(table, selected=False)
        marks = zip(rows["row"].to_pylist(), values(rows["listing"]), strict=True)
        stand_ins = pa.array([digest(mark or listing) for mark, listing in marks], pa.string())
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


def _published(versions: Sequence[Version]) -> Iterator[pa.Table]:
    shards = {
        file.sha256: (version, file) for version in versions for file in version.manifest.files if file.holds_replies
    }
    for version, file in shards.values():
        with version.parquet(file) as shard:
            table = shard.read(["source", "source_id", "conversation_id", "id"], use_threads=False)
        yield _sightings(table.rename_columns({"conversation_id": "conversation"}), selected=True)
