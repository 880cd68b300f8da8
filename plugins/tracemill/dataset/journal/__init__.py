"""Every generation, stored as soon as it is finished and never changed.

work/journal/<run>/<chunk>/<attempt>/<n>.seg     what an attempt wrote in a few seconds
work/journal/<run>/<chunk>/<sha256>.parquet      segments, compacted

An import writes Parquet files at once, with its session's id in place of a run's.

`unfinished` keeps the replies that have no record yet.
"""

from tracemill.dataset.journal.files import compact, folder, of_other_runs, read_generations, read_traces, run_folder
from tracemill.dataset.journal.index import Index, retire, retired_sessions
from tracemill.dataset.journal.proofs import Proof, Replayed, read_proofs, save_proof
from tracemill.dataset.journal.writer import Writer, drain_spool

__all__ = [
    "Index",
    "Proof",
    "Replayed",
    "Writer",
    "compact",
    "drain_spool",
    "folder",
    "of_other_runs",
    "read_generations",
    "read_proofs",
    "read_traces",
    "retire",
    "retired_sessions",
    "run_folder",
    "save_proof",
]
