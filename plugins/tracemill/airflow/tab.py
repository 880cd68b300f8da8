"""The route behind the Traces tab. It runs in the API server, which must be able to read the data set."""

from functools import lru_cache
from time import monotonic
from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.models import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI
from fastapi.responses import HTMLResponse
from sqlalchemy import select

from tracemill.airflow.connections import AirflowConnections
from tracemill.airflow.operators import FAILURE_KEY, RUN_KEY
from tracemill.dataset.pages import render_notice, render_report
from tracemill.dataset.runs.folder import RunRef
from tracemill.errors import TracemillError
from tracemill.steps.run import Run

app = FastAPI(openapi_url=None)


# A plugin's routes have no login unless they ask for it. The check reads the path's `dag_id`.
@app.get("/{dag_id}/{run_id:path}", dependencies=[Depends(requires_access_dag("GET", DagAccessEntity.RUN))])
def traces(dag_id: str, run_id: str) -> HTMLResponse:
    ref, failures = _ask_airflow(dag_id, run_id)
    try:
        if ref is None:
            page = render_notice(failures, "" if failures else "Nothing to show yet, or this is no tracemill run.")
        else:
            run = _open(ref["uri"], ref["connection"], ref["run"], monotonic() // 600)
            page = render_report(run.folder, run.settings, failures, live=True)
    except TracemillError as error:
        page = render_notice([*failures, f"The API server cannot read this run. {error}"], "")
    return HTMLResponse(page, headers={"Cache-Control": "no-store"})


@lru_cache(maxsize=16)
def _open(uri: str, connection: str | None, run: str, _period: float) -> Run:
    """Kept for a while: making an S3 client takes longer than drawing the page."""
    return Run.open(RunRef(uri=uri, connection=connection, run=run), AirflowConnections())


def _ask_airflow(dag_id: str, run_id: str) -> tuple[Any, list[str]]:
    """The run's place in storage, and why each failed task failed."""
    with create_session() as session:
        notes = session.execute(
            select(XComModel.key, XComModel.task_id, XComModel.map_index, XComModel.value).where(
                XComModel.dag_id == dag_id, XComModel.run_id == run_id, XComModel.key.in_([RUN_KEY, FAILURE_KEY])
            )
        ).all()
        failed = session.execute(
            select(TaskInstance.task_id, TaskInstance.map_index)
            .where(TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id, TaskInstance.state == "failed")
            .order_by(TaskInstance.end_date)
        ).all()
    values = {(note.key, note.task_id, note.map_index): XComModel.deserialize_value(note) for note in notes}
    refs = (value for (key, *_), value in values.items() if key == RUN_KEY and isinstance(value, dict))
    ref = next((value for value in refs if value.keys() == RunRef.__annotations__.keys()), None)
    failures: dict[str, str] = {}
    for task_id, index in failed:
        why = str(values.get((FAILURE_KEY, task_id, index)) or "it failed or was stopped; its log says why.")
        # The last task only repeats an earlier one's cause, and one cause often stops many chunks.
        if not any(known in why for known in failures) and not (failures and task_id == "finish"):
            failures[why] = f"{task_id}{f' [{index}]' if index >= 0 else ''}: {why}"
    return ref, list(failures.values())[:5]
