"""Step: the run's last word. A run that has no outcome in storage is never green."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.results import Outcome, Validation
from tracemill.dataset.versions.reader import read_version
from tracemill.errors import FatalError
from tracemill.steps.run import Run, perform


def finish(run: Run, after: Sequence[Callable[[Run], object]] = ()) -> Outcome:
    """`after`: the steps that have yet to be performed first. However it ends, the next run may begin."""
    try:
        for step in after:
            gc.collect()  # give back what the step before has left, since here they share a process
            pa.default_memory_pool().release_unused()
            perform(step, run)
    finally:
        run.hold.release()
    outcome = run.folder.read("outcome.json", Outcome)
    validation = run.folder.read("validation.json", Validation)
    if outcome is None or (validation and validation.failures):  # an outcome may be from before a clear
        causes = (validation.failures if validation else []) or [p.error for p in all_progress(run.folder) if p.error][
            :1
        ]
        cause = "\n".join(causes) or "A step failed or was stopped; its log says why."
        raise FatalError(f"Run {run.id} published nothing. Finished generations are kept.\n{cause}")
    return outcome


def announcement(run: Run, outcome: Outcome) -> dict[str, Any] | None:
    """The news that this run moved `latest.json`. It is given once, however often the run is cleared."""
    version = read_version(run.storage, outcome.version) if outcome.moved_latest else None
    if version is None or not run.storage.create(run.folder.key(f"announced-{outcome.version}"), b""):
        return None
    return {
        "version": outcome.version,
        "uri": f"{run.recipe.uri}/{outcome.folder}",
        "connection": run.recipe.output.connection,
        "partial": version.manifest.partial,
        "counts": msgspec.to_builtins(version.manifest.counts),
    }
