"""The functions that scripts may call. `import tracemill` offers them."""

from pathlib import Path

from tracemill.airflow.connections import AirflowConnections
from tracemill.dataset.versions import pull as pulling
from tracemill.dataset.versions.exports import EXPORTS
from tracemill.dataset.versions.manifest import open_version
from tracemill.errors import UsageError, suggestion
from tracemill.model.custom_checks import Candidate

__all__ = ["Candidate", "pull"]


def pull(
    uri: str, folder: str | Path, export: str, since: str | None = None, connection: str | None = None
) -> pulling.Pulled:
    """Put a trainer's export of a version in a new folder. `since`: only rows that this other version lacks."""
    if export not in EXPORTS:
        raise UsageError(f"There is no export {export!r}. {suggestion(export, EXPORTS)}")
    version = open_version(uri, connection, AirflowConnections())
    if since and "/" not in since:
        since = f"{version[0].uri.rpartition('/')[0]}/{since}"
    earlier = open_version(since, connection, AirflowConnections()) if since else None
    return pulling.pull(version, Path(folder), export, earlier)
