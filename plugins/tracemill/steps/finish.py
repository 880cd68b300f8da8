"""Step: the run's last word. A run that has no outcome in storage is never green."""

from typing import Any

import msgspec

from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.results import Outcome, Run, Validation
from tracemill.dataset.versions.manifest import read_manifest
from tracemill.errors import FatalError


def finish(run: Run) -> Outcome:
    outcome = run.read("outcome.json", Outcome)
    validation = run.read("validation.json", Validation)
    if outcome is None or (validation and validation.failures):  # an outcome may be from before a clear
        causes = (validation.failures if validation else []) or [p.error for p in all_progress(run) if p.error][:1]
        cause = "\n".join(causes) or "A step failed or was stopped; its log says why."
        raise FatalError(f"Run {run.id} published nothing. Finished generations are kept.\n{cause}")
    return outcome


def announcement(run: Run, outcome: Outcome) -> dict[str, Any] | None:
    """The news that this run moved `latest.json`. It is given once, however often the run is cleared."""
    manifest = read_manifest(run.storage, outcome.version) if outcome.moved_latest else None
    if manifest is None or not run.storage.create(run.key(f"announced-{outcome.version}"), b""):
        return None
    return {
        "version": outcome.version,
        "uri": f"{run.recipe.uri}/{outcome.folder}",
        "connection": run.recipe.output.connection,
        "partial": manifest.partial,
        "counts": msgspec.to_builtins(manifest.counts),
    }
