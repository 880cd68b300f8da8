"""Token-exact reasoning traces from SGLang, as Airflow DAGs. docs/api.md lists the public API.

Its imports are lazy, so that parsing a DAG file stays fast.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset

    from tracemill.cli.results.checked import Checked
    from tracemill.cli.results.ran import Ran
    from tracemill.dataset.versions.pull import Pulled
    from tracemill.quality.user_functions import Candidate

__all__ = ["Candidate", "check", "load", "pull", "run"]


def check(recipe: str | Path) -> Checked:
    """A dry run of the recipe in this file, as `tracemill check` makes it. It starts no server."""
    from tracemill.airflow.connections import AirflowConnections
    from tracemill.cli.calling import working_on
    from tracemill.cli.results.checked import check

    with working_on(recipe) as loaded:
        return check(loaded, AirflowConnections())


def run(recipe: str | Path, trial: int | None = None) -> Ran:
    """Generate what is missing, and publish it. `trial`: only this many rows of each source, and publish nothing."""
    from tracemill.airflow.connections import AirflowConnections
    from tracemill.cli.calling import row_count, working_on
    from tracemill.cli.results.ran import run

    with working_on(recipe) as loaded:
        return run(loaded, AirflowConnections(), trial=None if trial is None else row_count(trial))


def load(uri: str | Path, split: str = "train", connection: str | None = None) -> Dataset:
    """The published rows of a data set's latest version, or of the version at this URI."""
    from tracemill.airflow.connections import AirflowConnections
    from tracemill.cli.calling import log_shown
    from tracemill.dataset.versions.load import load

    with log_shown():
        return load(str(uri), split, connection, AirflowConnections())


def pull(
    uri: str,
    folder: str | Path,
    export: str | None = None,
    since: str | None = None,
    connection: str | None = None,
    drafter: str = "eagle3",
) -> Pulled:
    """Put a version, or a trainer's export of it, in a new folder. `since`: only rows that this other version lacks."""
    from tracemill.airflow.connections import AirflowConnections
    from tracemill.dataset.versions.pull import pull

    return pull(uri, Path(folder), export, since, connection, AirflowConnections(), drafter)


def __getattr__(name: str) -> Any:
    if name == "Candidate":
        from tracemill.quality.user_functions import Candidate

        return Candidate
    if name == "__version__":
        from importlib.metadata import version

        return version("tracemill")
    raise AttributeError(name)
