"""Which rows of a version fail a check that its recipe keeps them for.

No shard tells that. A recipe may gain such a check and publish nothing new, so the list lies in `work/`, and each run
that ends in the version writes it again.
"""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Validation
from tracemill.dataset.versions.manifest import Manifest
from tracemill.dataset.versions.reader import Version
from tracemill.errors import TracemillError
from tracemill.storage import Storage
from tracemill.storage.tables import read_table, to_parquet, values

_SCHEMA = pa.schema({"id": pa.string(), "kept": pa.list_(pa.string())})


def kept_faults_key(version: str) -> str:
    return f"work/kept-faults/{version}.parquet"


def kept_checks(manifest: Manifest) -> set[str]:
    """The checks that some of the version's rows failed, and were kept for."""
    policies = manifest.recipe.get("validate", {}).get("checks", {})
    return {name for name in manifest.statistics.faults if policies.get(name) == "keep"}


def kept_faults_of_run(storage: Storage, validation: Validation) -> pa.Table:
    """Only of the rows that have any."""
    if not validation.total.faults:
        return _SCHEMA.empty_table()
    rows = read_table(storage, validation.verdicts, ["id", "faults", "reasons"])
    rows = rows.filter(pc.greater(pc.list_value_length(rows["faults"]), 0))
    found = {}
    for id_, faults, reasons in zip(*map(values, rows.columns), strict=True):
        if kept := [fault for fault in faults if fault not in reasons]:
            found[id_] = kept
    return pa.table([list(found), list(found.values())], schema=_SCHEMA)


def store_kept_faults(storage: Storage, version: str, rows: pa.Table) -> None:
    if len(rows):
        storage.put(kept_faults_key(version), to_parquet(rows))
    else:
        storage.delete([kept_faults_key(version)])


def read_kept_faults(version: Version) -> pa.Table:
    """The columns `id` and `kept`. A trial has no list of its own, so its run is asked. Empty if neither tells."""
    with suppress(TracemillError):  # a reader may have no right to `work/`
        return read_table(version.storage, kept_faults_key(version.name))
    if kept_checks(version.manifest):
        with suppress(TracemillError):
            validation = RunFolder(version.storage, version.manifest.run).require("validation.json", Validation)
            return kept_faults_of_run(version.storage, validation)
    return _SCHEMA.empty_table()
