"""A write job: the chosen records as Parquet shards of bounded size, each with its part of the exports."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracemill import scratch
from tracemill.dataset.records import DATA, LIST_END, QUARANTINE, Trace
from tracemill.dataset.versions.manifest import QUARANTINED
from tracemill.dataset.versions.reader import read_version
from tracemill.dataset.versions.ready import ReadyFiles, ReadyShard
from tracemill.errors import Stopped
from tracemill.model.chat import Chat
from tracemill.model.messages import openai_message
from tracemill.model.spec import mode_name
from tracemill.quality.checker import read_reply
from tracemill.steps.publish.jobs import Jobs, NewShard
from tracemill.steps.publish.layout import content_of
from tracemill.steps.publish.parcels import received
from tracemill.steps.run import Run
from tracemill.storage import Missing
from tracemill.storage.tables import id_lists, read_table, values, write_shard

_ROWS_AS_OBJECTS = 500


def ready_files(run: Run, jobs: Jobs) -> ReadyFiles:
    base = read_version(run.storage, jobs.base) if jobs.base else None
    if jobs.base and not base:
        raise Missing(f"Version {jobs.base} was removed while the next was being written. Try again.")
    exports = run.recipe.output.exports
    return ReadyFiles(run.storage, jobs.folder, base=base, exports=exports, vocab_size=run.settings.model.vocab_size)


def write_job(run: Run, jobs: Jobs, number: int) -> list[ReadyShard]:
    """Returns the job's new shards, which have yet to be numbered. What an earlier attempt has written stands."""
    job = jobs.writes[number]
    ready = ready_files(run, jobs)
    for file in job.kept:
        ready.kept(file)
    verdicts = cache(partial(read_table, run.storage, jobs.write_input(number)))
    traces = cache(partial(received, run, jobs, number))
    shards: list[ReadyShard] = []
    start = 0
    for shard in job.new:
        if found := ready.find(shard.content):
            shards += map(ready.completed, found)
        else:
            shards += _write(run, ready, shard, verdicts().slice(start, shard.rows), traces() if shard.rows else {})
        start += shard.rows
    return shards


def _write(
    run: Run, ready: ReadyFiles, shard: NewShard, verdicts: pa.Table, traces: dict[str, Trace]
) -> list[ReadyShard]:
    """One file, or several if the rows take more room than was foreseen."""
    tables = []
    for start in range(0, len(verdicts), _ROWS_AS_OBJECTS):
        if run.stop.is_set():
            raise Stopped
        tables.append(_build(run.chat, verdicts.slice(start, _ROWS_AS_OBJECTS), traces))
    table = pa.concat_tables(tables or [QUARANTINE.empty_table()])
    if shard.stem != QUARANTINED:
        table = table.select(DATA.names)
    marks = verdicts["mark"].to_numpy()
    written = []
    with scratch.file_to_fill() as file:
        for rows in _within(run.recipe.output.shard_bytes, table, file):
            own, marks = np.split(marks, [len(rows)])
            written.append((ready.store(f"{shard.stem}-00000.parquet", file, len(rows), content_of(own)), rows))
    rows_of = {stored.key: rows for stored, rows in written}
    standing = ready.note(shard.content, [stored for stored, _ in written])
    return [ready.completed(stored, rows_of.get(stored.key)) for stored in standing]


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
