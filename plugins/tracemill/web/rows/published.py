"""The rows of a version."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tracemill.dataset.records import LISTING
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.versions.kept_faults import kept_checks, read_kept_faults
from tracemill.dataset.versions.listing import listing
from tracemill.dataset.versions.manifest import DUPLICATED, LOW_SCORE, QUARANTINED, File
from tracemill.dataset.versions.reader import Version
from tracemill.digest import digest
from tracemill.errors import TracemillError
from tracemill.storage.tables import values
from tracemill.web.rows.files import LOW_SCORE_REASON, LeftOutFile, RowContent, RowFile, staged_column, with_columns
from tracemill.web.rows.filters import Filter
from tracemill.wording import counted

_FACTS = ("finish_reason", "prompt_tokens", "reasoning_tokens", "reference", "metadata", "origin")
_BATCH_ROWS = 16  # few, since a row may hold 100,000 ids


class VersionRows:
    """A version's rows, with what `work/` knows of them. That is read once for all the version's files."""

    def __init__(self, version: Version) -> None:
        self.version = version

    @property
    def files(self) -> list[RowFile]:
        """Those with replies first."""
        shards: list[RowFile] = []
        rejected: list[RowFile] = []
        duplicates: list[RowFile] = []
        for file in self.version.manifest.files:
            if not file.rows:
                continue
            read = partial(self.version.table, file)
            if file.holds_replies:
                shards.append(Shard(self, file))
            elif file.path.startswith("rejected/"):
                identity = f"{file.sha256} {self.version.name}"
                texts = partial(self._staged_column, file.number, "text")
                rejected.append(LeftOutFile(file.path, identity, kind="rejected", read=read, texts=texts))
            elif file.stem == DUPLICATED:
                duplicates.append(LeftOutFile(file.path, file.sha256, kind="duplicate", read=read))
        return shards + rejected + duplicates

    @cached_property
    def kept(self) -> pa.Table:
        return read_kept_faults(self.version).combine_chunks()

    @cached_property
    def kept_identity(self) -> str:
        return digest(values(self.kept["id"]), values(self.kept["kept"])) if len(self.kept) else ""

    @property
    def reasons(self) -> list[str]:
        """All for which some row can be found."""
        statistics = self.version.manifest.statistics
        found = [*statistics.faults, *pc.unique(pc.list_flatten(self.kept["kept"])).to_pylist()]
        if statistics.low_score:
            found.append(LOW_SCORE_REASON)
        return list(dict.fromkeys(found))

    def blind_spots(self, wanted: Filter) -> list[str]:
        """A sentence on each kind of row that the filter would find, if more were stored of it."""
        manifest = self.version.manifest
        found = []
        if wanted.reason in kept_checks(manifest) and not len(self.kept):
            found.append(
                f"Some rows fail {wanted.reason} and are kept, but their list is not stored. If this is the latest "
                "version, run its recipe again, which needs no new reply."
            )
        may_be_rejected = manifest.counts.rejected and wanted.kind in (None, "rejected")
        if wanted.text and may_be_rejected:
            marks = [self._staged_column(number, "row") for number in range(len(self._staged_parts))]
            if not marks or None in marks:
                found.append("The text of this version's rejected rows is not stored, so it was not searched.")
            elif unread := sum(part.count(None) for part in marks if part):
                rows = counted(unread, "rejected row")
                found.append(f"The text of {rows} was not searched: it could not be parsed, or is too long.")
        return found

    @cached_property
    def _staged_parts(self) -> list[str]:
        """What the version's files of rejected rows were made from, in their order."""
        manifest = self.version.manifest
        run = RunFolder(self.version.storage, manifest.run)
        with suppress(TracemillError):
            sources = [run.require(f"staged/{source.name}.json", Staged) for source in manifest.sources]
            return [] if manifest.amends else [part for staged in sources for part in staged.rejected_parts]
        return []

    def _staged_column(self, number: int, name: str) -> list[Any] | None:
        return staged_column(self.version.storage, dict(enumerate(self._staged_parts)).get(number), name)


@dataclass(frozen=True)
class Shard:
    rows: VersionRows
    file: File

    @property
    def name(self) -> str:
        return self.file.path

    @property
    def identity(self) -> str:
        return f"{self.file.stem} {self.file.sha256} {self.rows.kept_identity}"

    @property
    def _constants(self) -> dict[str, object]:
        """The columns that follow from the shard's folder."""
        if self.file.stem == QUARANTINED:
            return {"kind": "quarantined", "split": None}
        if self.file.stem == LOW_SCORE:
            return {"kind": "low_score", "split": None, "reasons": [LOW_SCORE_REASON]}
        return {"kind": "passed", "split": self.file.split, "reasons": []}

    def may_match(self, wanted: Filter) -> bool:
        kind = self._constants["kind"]
        if wanted.reason and kind == "passed" and not len(self.rows.kept):
            return False
        return wanted.kind in (None, kind) and wanted.split in (None, self.file.split)

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        stored = {name for name in columns if name in (*LISTING.names, "reply") and name not in self._constants}
        kept = self.rows.kept
        needs_kept = "kept" in columns and len(kept) > 0
        if needs_kept:
            stored.add("id")
        if not stored:  # the manifest's count of rows is enough
            yield with_columns(pa.table({"nothing": pa.nulls(self.file.rows)}), columns, **self._constants)
            return
        for table in listing(self.rows.version, self.file, sorted(stored)):
            if needs_kept:
                table = table.append_column("kept", kept["kept"].take(pc.index_in(table["id"], kept["id"])))
            yield with_columns(table, columns, **self._constants)

    def contents(self, numbers: Sequence[int], *, with_ids: bool) -> Iterator[RowContent]:
        wanted = [*_FACTS, "error"]
        wanted += ["input_ids", "loss_mask"] if with_ids else ["messages"]
        with self.rows.version.parquet(self.file) as shard:
            columns = [name for name in shard.schema_arrow.names if name in wanted]
            rows = list(_read_rows(shard, numbers, columns))
        return map(_content, rows)


def _read_rows(shard: pq.ParquetFile, numbers: Sequence[int], columns: list[str]) -> Iterator[dict[str, Any]]:
    """Reads only the row groups that hold these rows, each as far as the last of them."""
    group_end = 0
    for group in range(shard.num_row_groups):
        start = group_end
        group_end += shard.metadata.row_group(group).num_rows
        in_group = [number for number in numbers if start <= number < group_end]
        if not in_group:
            continue
        for batch in shard.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
            for number in in_group:
                if start <= number < start + len(batch):
                    yield from batch.slice(number - start, 1).to_pylist()
            start += len(batch)
            if start > in_group[-1]:
                break


def _content(row: dict[str, Any]) -> RowContent:
    spans = np.flatnonzero(np.diff([0, *row.get("loss_mask", ()), 0])).tolist()  # where the mask changes
    one_turn = len(spans) == 2
    return RowContent(
        ids=row.get("input_ids", ()),
        spans=spans,
        reasoning_tokens=row["reasoning_tokens"] if one_turn else 0,  # of several turns, only the sum is stored
        messages=row.get("messages", ()),
        error=row.get("error"),
        facts={name: row.get(name) for name in _FACTS},
    )
