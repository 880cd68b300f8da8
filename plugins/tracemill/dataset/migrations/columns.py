"""Columns that are newer than a stored table."""

from collections.abc import Sequence

import msgspec
import pyarrow as pa

from tracemill.dataset.records import DATA, JOURNAL, JSON_COLUMNS, Generation, Trace

_JOURNAL_DEFAULTS = {
    field.name: msgspec.json.encode(field.default).decode() if field.name in JSON_COLUMNS else field.default
    for field in (*msgspec.structs.fields(Generation), *msgspec.structs.fields(Trace))
    if not field.required
}


def journal_columns(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """The named columns of a journal file. A column that the file lacks holds its field's default."""
    for name in set(names) - set(table.column_names):
        default = pa.scalar(_JOURNAL_DEFAULTS[name], JOURNAL.field(name).type)
        table = table.append_column(name, pa.repeat(default, len(table)))
    return table.select(names)


def with_shard_columns(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Rows of a published shard, with the columns that earlier releases did not have."""
    for name in ("metadata", "reference", "score"):
        if name not in rows.schema.names:
            rows = rows.append_column(name, pa.nulls(len(rows), DATA.field(name).type))
    if "origin" not in rows.schema.names:
        rows = rows.append_column("origin", pa.repeat("generated", len(rows)))
    return rows
