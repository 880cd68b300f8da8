"""Sends each chosen record from its journal file to the write job that needs it, by way of storage."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset.journal.files import as_segment, decode_segment, read_records, traces_in
from tracemill.dataset.records import JOURNAL, Trace
from tracemill.errors import Stopped
from tracemill.steps.publish.jobs import Jobs
from tracemill.steps.run import Run
from tracemill.storage import Missing
from tracemill.storage.scatter import groups
from tracemill.storage.tables import read_table

_REQUESTS = 8  # to storage at once


def shuffle_job(run: Run, jobs: Jobs, number: int) -> None:
    if not run.storage.exists(jobs.shuffled(number)):
        _send(run, jobs, number)


def received(run: Run, jobs: Jobs, write: int) -> dict[str, Trace]:
    """A write job's records, by their ids. If a parcel is missing or damaged, its shuffle job is done here."""

    def fetch(shuffle: int) -> pa.Table | None:
        key = jobs.parcel(shuffle, write)
        try:
            return decode_segment(run.storage.get(key), f"{run.storage.uri}/{key}")
        except Missing:
            return None

    with ThreadPoolExecutor(_REQUESTS) as pool:
        parcels = list(pool.map(fetch, range(jobs.shuffles)))
    traces: dict[str, Trace] = {}
    for shuffle, parcel in enumerate(parcels):
        if parcel is None:
            _send(run, jobs, shuffle)
            parcel = fetch(shuffle)
        if parcel is None:
            raise Missing(f"{run.storage.uri}/{jobs.parcel(shuffle, write)} is gone, just after it was written.")
        traces |= traces_in(parcel, "")
    return traces


def _send(run: Run, jobs: Jobs, number: int) -> None:
    wanted = read_table(run.storage, jobs.shuffle_input(number)).combine_chunks()
    files = wanted["file"].combine_chunks().dictionary_encode()
    parts = defaultdict[int, list[pa.Table]](list)  # by write job
    for file, rows in groups(files.indices.to_numpy()):
        if run.stop.is_set():
            raise Stopped
        records = read_records(run.storage, files.dictionary[file].as_py()).cast(JOURNAL)
        own = wanted.take(rows).sort_by("job")
        records = records.take(pc.index_in(own["record"], records["id"]))
        for write, places in groups(own["job"].to_numpy()):
            parts[write].append(records.slice(places[0], len(places)))

    def put(write: int) -> None:
        parcel = pa.concat_tables([JOURNAL.empty_table(), *parts[write]]).combine_chunks()
        run.storage.put(jobs.parcel(number, write), as_segment(parcel))

    with ThreadPoolExecutor(_REQUESTS) as pool:
        list(pool.map(put, [write for write, job in enumerate(jobs.writes) if job.new]))
    run.storage.put(jobs.shuffled(number), b"")
