"""A run's page. It is the Traces tab while the run goes on, and `report.html` in its version."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.settings import Settings
from tracemill.dataset.versions.privacy import Privacy
from tracemill.recipe.edits import Edits
from tracemill.web.run_status import RunStatus, read_run_status
from tracemill.web.steering import buttons
from tracemill.web.templating import render
from tracemill.wording import counted


@dataclass(frozen=True)
class AirflowFacts:
    """What Airflow knows of a run beyond storage, and lets this reader do about it."""

    failures: Sequence[str] = ()
    warnings: Sequence[str] = ()
    over: bool = False  # Airflow starts no more of the run's tasks
    allowed: Collection[str] = ()  # of the actions retry, stop and new
    edits: Edits = dataclasses.field(default_factory=Edits)
    later_run: str = ""  # a link to the DAG's newest run, unless it is this one


def render_report(
    run: RunFolder,
    settings: Settings,
    airflow: AirflowFacts | None = None,
    *,
    live: bool = False,
    version: str | None = None,
) -> str:
    """A `live` page has a server, so it updates itself and links to the other pages.

    `version` names the version that is being written, which storage doesn't show yet.
    """
    status = read_run_status(run, settings, version, over=airflow.over if airflow else None)
    if version:
        status = _without_private_details(status)
    if airflow is None:  # then storage is all there is to tell of failures
        airflow = AirflowFacts(failures=() if status.version else status.errors)
    else:
        status.errors = list(airflow.failures)
        if airflow.failures and not status.servers:  # only its teardowns are left
            status.over = True
    rows_address = _rows_address(status) if live else None
    offered = buttons(status, airflow.allowed, airflow.edits)
    return render(
        "run", live=live, run=status, airflow=airflow, buttons=offered, rows_address=rows_address, counted=counted
    )


def render_notice(notice: str = "", airflow: AirflowFacts | None = None, *, live: bool, way_back: bool = False) -> str:
    """Stands in for a page that can't be shown, or not yet. `way_back` links to the data set's first page."""
    airflow = airflow or AirflowFacts()
    offered = buttons(None, airflow.allowed, airflow.edits)
    return render("notice", live=live, notice=notice, airflow=airflow, buttons=offered, way_back=way_back)


def _rows_address(status: RunStatus) -> dict[str, str]:
    """The query that opens the run's rows."""
    if not status.outcome:
        return {"run": status.settings.run}
    if status.settings.trial:
        return {"trial": status.settings.run}
    return {"version": status.outcome.version}


def _without_private_details(status: RunStatus) -> RunStatus:
    privacy = Privacy(status.settings.recipe)
    model = msgspec.structs.replace(status.settings.model, path=privacy.path(status.settings.model.path))
    output = status.recipe.output.model_copy(update={"uri": privacy.path(status.recipe.output.uri)})
    return dataclasses.replace(
        status,
        settings=msgspec.structs.replace(status.settings, model=model),
        recipe=status.recipe.model_copy(update={"output": output}),
        sessions=[privacy.session(session) for session in status.sessions if not session.failure],
        servers=[],
        tuning=None,  # its failures and lines name hosts and paths
    )
