"""The chosen records as Parquet shards: shuffled, of bounded size, and built in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset import journal
from tracemill.dataset.records import DATA, LIST_END, QUARANTINE, REJECTED, Trace, seeded_order
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.versions.manifest import QUARANTINED
from tracemill.model.chat import Chat
from tracemill.model.messages import openai_message
from tracemill.model.spec import mode_name
from tracemill.quality.checker import read_reply
from tracemill.steps.publish.layout import Layout
from tracemill.storage import Storage
from tracemill.storage.scatter import Scatter, groups
from tracemill.storage.tables import hashes, id_lists, read_table, to_parquet, values, write_shard

_BUCKETS = 4  # in a shard, since sorting one takes three times its size


@dataclass(frozen=True)
class Shard:
    stem: str
    number: int
    rows: pa.Table
    parquet: bytes | Path  # a file lasts until the next shard is made

    @property
    def path(self) -> str:
        return f"{self.stem}-{self.number:05d}.parquet"


def new_shards(
    storage: Storage,
    chat: Callable[[], Chat],
    verdicts: pa.Table,
    layout: Layout,
    *,
    seed: int,
    limit: int,
    scratch: Path,
) -> Iterator[Shard]:
    """The shards of the rows that the layout has none for.

    The rows are built one journal file at a time and dealt to buckets on disk. A shard is then read from its buckets.
    """
    ranks = np.argsort(np.argsort(seeded_order(hashes(verdicts["id"]), seed)))
    buckets = np.zeros(len(verdicts), np.int64)
    stems: list[str] = []  # of each new shard
    for stem, members in layout.fresh.items():
        rows = members[np.argsort(ranks[members])]
        shards, parts = np.divmod(np.cumsum(layout.sizes[rows]) * _BUCKETS // limit, _BUCKETS)
        used, numbers = np.unique(shards, return_inverse=True)
        buckets[rows] = (len(stems) + numbers) * _BUCKETS + parts
        stems += [stem] * len(used)
        if stem == QUARANTINED and not len(used) and layout.first_number(stem) == 0:
            stems.append(stem)  # an empty file, so that a reader's glob finds one

    scatter = Scatter(scratch, QUARANTINE)
    fresh = np.concatenate(list(layout.fresh.values()))
    files = verdicts["file"].combine_chunks().dictionary_encode()
    for number, among in groups(files.indices.to_numpy()[fresh]):
        traces = journal.read_traces(storage, files.dictionary[number].as_py())
        rows = fresh[among]
        scatter.add(_build(chat(), verdicts.take(rows), traces), buckets[rows], ranks[rows])
    del verdicts

    numbering = {stem: count(layout.first_number(stem)) for stem in stems}
    file = scratch / "shard.parquet"
    for number, stem in enumerate(stems):
        table = pa.concat_tables(scatter.take(number * _BUCKETS + part) for part in range(_BUCKETS))
        for part in _within(limit, table if stem == QUARANTINED else table.select(DATA.names), file):
            yield Shard(stem, next(numbering[stem]), part, file)
        del table, part  # before the next is loaded


def rejected_shards(storage: Storage, sources: list[Staged]) -> Iterator[Shard]:
    parts = [part for staged in sources for part in staged.rejected_parts]
    tables = (read_table(storage, part) for part in parts) if parts else [REJECTED.empty_table()]
    for number, table in enumerate(tables):
        yield Shard("rejected/part", number, table, to_parquet(table))


def _within(limit: int, table: pa.Table, path: Path) -> Iterator[pa.Table]:
    """The table, halved until each part is within the limit or holds one row. `path` holds the part just yielded."""
    write_shard(table, path)
    if path.stat().st_size <= limit or len(table) <= 1:
        yield table
    else:
        yield from _within(limit, table.slice(0, len(table) // 2), path)
        yield from _within(limit, table.slice(len(table) // 2), path)


def _build(chat: Chat, verdicts: pa.Table, traces: dict[str, Trace]) -> pa.Table:
    """The published rows for these verdicts, with the columns of quarantine."""
    ids = []
    masks = []
    texts: dict[str, list[Any]] = {name: [] for name in ("reasoning", "content", "messages", "tools", "error")}
    chosen = (values(verdicts[name]) for name in ("source", "arguments", "record", "spans"))
    for source, arguments, record, spans in zip(*chosen, strict=True):
        trace = _as_chosen(traces[record], length=spans[-1] - spans[-2])
        ids.append(np.concatenate([trace.prompt_ids, trace.output_ids]))
        masks.append(np.zeros(len(ids[-1]), np.int8))
        for start, end in zip(spans[::2], spans[1::2], strict=True):
            masks[-1][start:end] = 1
        reading = read_reply(chat.of(mode_name(source, arguments)), trace)
        reply = reading.message()
        said = (*reading.asked, reply) if len(trace.output_ids) else reading.asked
        texts["reasoning"].append(reply.reasoning_content or "")
        texts["content"].append(reply.content)
        texts["messages"].append([openai_message(message) for message in said])
        texts["tools"].append(msgspec.json.encode(trace.tools).decode() if trace.tools else None)
        texts["error"].append(trace.generation.error)
    columns = texts | {"input_ids": id_lists(ids, np.int32), "loss_mask": id_lists(masks, np.int8)}
    columns["reference"] = pc.utf8_rtrim(verdicts["reference"], LIST_END)
    return pa.table(
        [columns[name] if name in columns else verdicts[name] for name in QUARANTINE.names], schema=QUARANTINE
    )


def _as_chosen(trace: Trace, length: int) -> Trace:
    """A reply that is over a since-lowered max_total_tokens ends where that limit would have ended it."""
    if length == len(trace.output_ids):
        return trace
    generation = msgspec.structs.replace(trace.generation, finish_reason="length")
    return msgspec.structs.replace(trace, generation=generation, output_ids=trace.output_ids[:length], parsed=None)
