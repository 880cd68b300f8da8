"""Divides the writing of a version into jobs, which any number of processes can share.

The journal has the replies in the order in which they were made, and a shard has a random draw of them. So each
*shuffle job* reads some journal files and leaves a *parcel* of records for each *write job*, which then builds a few
shards from its parcels. The jobs depend only on the rows, and never on who does them.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from tracemill.dataset.versions.manifest import File
from tracemill.dataset.versions.reader import Version
from tracemill.dataset.versions.ready import export_content
from tracemill.digest import digest
from tracemill.steps.publish.layout import Layout, content_of
from tracemill.storage import Storage
from tracemill.storage.scatter import groups
from tracemill.storage.tables import to_parquet

# A job ends once its rows take so many bytes in a shard, or once it has so many files.
_WRITE_BYTES, _WRITE_SHARDS = 128 << 20, 16
_SHUFFLE_BYTES, _SHUFFLE_FILES = 768 << 20, 32  # it holds only the ids, which are a third of that


class NewShard(msgspec.Struct, frozen=True):
    stem: str
    rows: int
    content: str


class WriteJob(msgspec.Struct, frozen=True):
    new: list[NewShard] = []
    kept: list[File] = []  # shards of the base version that lack an export


class Jobs(msgspec.Struct, frozen=True):
    folder: str  # for all that they write
    name: str  # a digest of all that decides their inputs and parcels
    base: str | None  # the version whose files are taken over
    shuffles: int
    writes: list[WriteJob]

    def shuffle_input(self, job: int) -> str:
        """A table of each `record` to send, its journal `file`, and the write `job` that needs it."""
        return f"{self.folder}/{self.name}/shuffle-{job:05d}.parquet"

    def write_input(self, job: int) -> str:
        """The verdicts of the job's rows, in their order, each with its `mark`."""
        return f"{self.folder}/{self.name}/write-{job:05d}.parquet"

    def parcel(self, shuffle: int, write: int) -> str:
        return f"{self.folder}/{self.name}/parcels/{shuffle:05d}/{write:05d}"

    def shuffled(self, job: int) -> str:
        """An empty file, which is written after the job's parcels."""
        return f"{self.folder}/{self.name}/parcels/{job:05d}/done"


class Division:
    """The shards that stay, the jobs for the others, and the rows of the verdicts that each job has."""

    def __init__(
        self, verdicts: pa.Table, layout: Layout, *, base: Version | None, exports: list[str], folder: str
    ) -> None:
        self._verdicts = verdicts
        self._marks = layout.marks
        self.kept = layout.kept
        writes: list[WriteJob] = []
        self._write_rows = []
        self._write_job = np.full(len(verdicts), -1, np.int32)  # of each row
        for span in _spans([layout.sizes[cut.rows].sum() for cut in layout.fresh], _WRITE_BYTES, _WRITE_SHARDS):
            cuts = layout.fresh[span]
            self._write_rows.append(np.concatenate([cut.rows for cut in cuts]))
            self._write_job[self._write_rows[-1]] = len(writes)
            writes.append(WriteJob([NewShard(c.stem, len(c.rows), content_of(layout.marks[c.rows])) for c in cuts]))

        fresh = np.flatnonzero(self._write_job >= 0)
        files = verdicts["file"].combine_chunks().dictionary_encode()
        by_file = [fresh[among] for _, among in groups(files.indices.to_numpy()[fresh])] if len(fresh) else []
        spans = _spans([layout.sizes[rows].sum() for rows in by_file], _SHUFFLE_BYTES, _SHUFFLE_FILES)
        self._shuffle_rows = [np.concatenate(by_file[span]) for span in spans]

        read = [files.take(rows).unique().to_pylist() for rows in self._shuffle_rows]
        name = digest([[shard.content for shard in job.new] for job in writes], read)
        lacking = _lacking_exports(layout.kept, base, exports) if base else []
        spans = _spans([2 * file.bytes for file in lacking], _WRITE_BYTES, _WRITE_SHARDS)
        writes += [WriteJob(kept=lacking[span]) for span in spans]
        self.jobs = Jobs(folder, name, base.name if base else None, len(self._shuffle_rows), writes)

    def store_inputs(self, storage: Storage) -> None:
        """Each job has its own, so that none reads the verdicts of all."""
        for job, rows in enumerate(self._shuffle_rows):
            table = self._verdicts.select(["file", "record"]).take(rows)
            table = table.append_column("job", pa.array(self._write_job[rows]))
            storage.put(self.jobs.shuffle_input(job), to_parquet(table))
        for job, rows in enumerate(self._write_rows):
            table = self._verdicts.take(rows).append_column("mark", pa.array(self._marks[rows]))
            storage.put(self.jobs.write_input(job), to_parquet(table))


def _lacking_exports(kept: list[File], base: Version, exports: list[str]) -> list[File]:
    made = {file.content for file in base.files("exports/")}
    return [file for file in kept if file.split and not made >= {export_content(file, name) for name in exports}]


def _spans(sizes: Sequence[int], enough: int, most: int) -> Iterator[slice]:
    """Cuts a list wherever the sizes since the last cut add up to `enough`, or there are `most` of them."""
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= enough or end - start == most or end == len(sizes):
            yield slice(start, end)
            start = end
            total = 0
