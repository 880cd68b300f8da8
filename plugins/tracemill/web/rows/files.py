"""A file of rows, however it is stored. Shards, journal files and rejected rows are seen through the same columns."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import pyarrow as pa

from tracemill.dataset.records import LISTING
from tracemill.errors import TracemillError
from tracemill.storage import Storage
from tracemill.storage.tables import read_table, values
from tracemill.web.rows.filters import Filter

COLUMNS = pa.schema(
    [
        *(column for column in LISTING if column.name not in ("tokens", "text", "labels")),
        ("kind", pa.string()),
        ("split", pa.string()),
        ("reply", pa.string()),
        ("kept", pa.list_(pa.string())),  # the checks that it fails, and is kept for
        ("place", pa.string()),  # in its source's files, of a row that never became a prompt
        ("change", pa.string()),  # from one version to another
        ("changed_in", pa.string()),
    ]
)
LOW_SCORE_REASON = "low_score"  # the one reason of a row that `keep_replies` leaves out
_HAS_LINES = re.compile(r"\.(jsonl|ndjson|csv|tsv|txt)\b", re.IGNORECASE)


@dataclass(frozen=True)
class RowContent:
    """What one row holds beyond COLUMNS. Its ids or its messages may be left out, where they weren't asked for."""

    ids: Sequence[int] = ()
    spans: Sequence[int] = ()  # start, end, start, end ... of the generated ids
    reasoning_tokens: int = 0  # in the last span, or 0 if that is not known
    messages: Sequence[dict[str, Any]] = ()
    error: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # further stored values, by column


class RowFile(Protocol):
    @property
    def name(self) -> str:
        """Tells it from the other files of its version or run."""

    @property
    def identity(self) -> str:
        """Differs whenever the rows do."""

    def may_match(self, wanted: Filter) -> bool:
        """False if no row can match. Reads nothing."""

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """All the file's rows, in order, with at least these of COLUMNS."""

    def contents(self, numbers: Sequence[int], *, with_ids: bool) -> Iterator[RowContent]:
        """The rows with these ascending numbers, with their ids or else with their messages."""


def with_columns(table: pa.Table, columns: Sequence[str], **constants: object) -> pa.Table:
    """Adds the columns that the table lacks, each filled with its constant, or with nulls or empty lists."""
    for name in set(columns) - set(table.column_names):
        kind = COLUMNS.field(name).type
        value = pa.scalar(constants.get(name, [] if pa.types.is_list(kind) else None), kind)
        table = table.append_column(name, pa.repeat(value, len(table)))
    return table


@dataclass(frozen=True)
class LeftOutFile:
    """Source rows that never became prompts. The cause is their title."""

    name: str
    identity: str
    kind: Literal["rejected", "duplicate"]
    read: Callable[[], pa.Table]
    texts: Callable[[], list[str] | None] = lambda: None  # what each row says, where that is stored

    def may_match(self, wanted: Filter) -> bool:
        return wanted.kind in (None, self.kind) and not (wanted.split or wanted.reason or wanted.conversation)

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        rows = self.read()
        sources = values(rows["source"])
        causes = values(rows["reason"])
        places = list(map(_place, values(rows["file"]), values(rows["position"])))
        texts = {
            "id": [f"{source}: {place}" for source, place in zip(sources, places, strict=True)],
            "source": sources,
            "source_id": values(rows["source_id"]) if "source_id" in rows.column_names else places,
            "place": places,
            "title": causes,
        }
        if "prompt" in columns:
            said = self.texts() or [""] * len(rows)
            texts["prompt"] = ["\n".join(parts) for parts in zip(places, causes, said, strict=True)]
        table = pa.table({name: pa.array(column, pa.string()) for name, column in texts.items()})
        yield with_columns(table, columns, kind=self.kind)

    def contents(self, numbers: Sequence[int], *, with_ids: bool) -> Iterator[RowContent]:
        return (RowContent() for _ in numbers)


def staged_column(storage: Storage, key: str | None, name: str) -> list[Any] | None:
    """Of a staged file of rejected rows. None if the file is gone, or has no such column."""
    if key:
        with suppress(TracemillError):
            return list(read_table(storage, key, [name])[name].to_pylist())
    return None


def _place(file: str, position: int) -> str:
    unit = "line" if _HAS_LINES.search(file) else "row"
    return f"{file}, {unit} {position}"
