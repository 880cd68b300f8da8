"""The routes behind the tabs. They run in the API server, which must be able to read the data set."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import Annotated, Any
from urllib.parse import quote

from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import get_user, requires_access_dag
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse

from tracemill.airflow import tasks
from tracemill.airflow.connections import AirflowConnections
from tracemill.airflow.login import through_the_login
from tracemill.airflow.params import form_in
from tracemill.dataset.runs.closing import close_run, closed
from tracemill.dataset.runs.folder import RunFolder, RunRef
from tracemill.dataset.runs.progress import all_progress
from tracemill.dataset.runs.results import Outcome, Plan
from tracemill.dataset.runs.sealed import unseal
from tracemill.dataset.runs.settings import Settings, read_settings
from tracemill.errors import FatalError, TracemillError
from tracemill.recipe import load_recipe
from tracemill.recipe.edits import Edits, edits_since
from tracemill.recipe.form import Form
from tracemill.recipe.secrets import with_secrets
from tracemill.storage import Storage, open_storage
from tracemill.web import AirflowFacts, render_notice, render_report
from tracemill.web.data_set_pages import PAGE_THREADS, DataSetPages, Response
from tracemill.web.templating import HEADERS

app = FastAPI(openapi_url=None, exception_handlers={401: through_the_login, 403: through_the_login})

# A plugin's routes have no login unless they ask for it. These read the path's `dag_id`.
_may_read = requires_access_dag("GET", DagAccessEntity.RUN)
_may_edit = requires_access_dag("PUT", DagAccessEntity.RUN)
_may_trigger = requires_access_dag("POST", DagAccessEntity.RUN)
_User = Annotated[BaseUser, Depends(get_user)]
_PAUSED = "This DAG is paused. Chunks that have begun go on generating; no other task starts until you unpause it."
_STORAGE_KEPT_SECONDS = 600


@app.get("/{dag_id}", dependencies=[Depends(_may_read)])
async def data_set(dag_id: str, request: Request) -> HTMLResponse:
    """The Data set tab."""
    return await _data_set_response(dag_id, dict(request.query_params), ref=None)


@app.get("/{dag_id}/{run_id:path}", dependencies=[Depends(_may_read)])
async def traces(dag_id: str, run_id: str, request: Request, user: _User) -> HTMLResponse:
    """The Traces tab: the run's page, or a page of its data set that a link has led to."""
    state = await run_in_threadpool(tasks.run_state, dag_id, run_id)
    query = dict(request.query_params)
    if state.ref and "view" in query:
        back_at_this_run = query["view"] == "run" and query.get("run") == state.ref["run"]
        if not back_at_this_run:
            return await _data_set_response(dag_id, query, state.ref)
    return HTMLResponse(await run_in_threadpool(_run_page, state, request, user), headers=HEADERS)


@app.post("/{dag_id}/{run_id:path}", dependencies=[Depends(_may_edit)], status_code=204)
def steer(dag_id: str, run_id: str, request: Request, user: _User) -> None:
    """The buttons that stop or retry a run, or start a new one in its place."""
    # A browser sends the login's cookie with another site's request too, but never a header that the site has chosen.
    action = request.headers.get("X-Tracemill-Action")
    if action not in ("stop", "retry", "new") or request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise HTTPException(
            403, "Use the buttons in the Traces tab, or send the header X-Tracemill-Action: stop, retry or new."
        )
    state = tasks.run_state(dag_id, run_id)
    unfinished: set[int] = set()
    try:
        if action == "new":
            _may_trigger(request, user)
            if not _can_start_another(state):
                raise HTTPException(409, "This run has not ended, a later one has begun, or the DAG takes none.")
            tasks.start_run(dag_id, _conf_of_a_new_run(state, tasks.dag_facts(dag_id)), run_id, user.get_name())
            return
        folder = _folder(state.ref) if state.ref else None
        if action == "stop" and folder and _can_stop(folder):
            close_run(folder, "it was stopped from Airflow")
        elif action == "retry" and _can_retry(state, folder):
            if folder:
                unfinished = _unfinished_chunks(folder)
        else:
            raise HTTPException(409, f"This run has nothing to {action} any more.")
    except TracemillError as error:
        raise HTTPException(502, f"The API server cannot change this run. {error}") from None
    tasks.clear_for_another_try(dag_id, run_id, unfinished, f"tracemill_{action}", user.get_name())


def _unpublished(folder: RunFolder) -> bool:
    return folder.read("outcome.json", Outcome) is None


def _can_stop(folder: RunFolder) -> bool:
    return _unpublished(folder) and not closed(folder)


def _can_retry(state: tasks.RunState, folder: RunFolder | None) -> bool:
    if not state.ours:
        return False
    if state.failures or state.retries:
        return True
    return state.over and folder is not None and _unpublished(folder)


def _can_start_another(state: tasks.RunState) -> bool:
    return state.ours and state.over and state.takes_runs and not state.later_run


def _conf_of_a_new_run(state: tasks.RunState, dag: tasks.DagFacts) -> dict[str, Any]:
    """A run that has begun had a valid form, so a name that the DAG now lacks is of a field that has since gone.

    In another run's, it may be misspelt. Dropping it could then turn a trial into a full run.
    """
    known = {*dag.params, *Form.model_fields}
    return {name: value for name, value in (state.conf or {}).items() if name in known or not state.ref}


def _unfinished_chunks(folder: RunFolder) -> set[int]:
    plan = folder.read("plan.json", Plan)
    if plan is None:
        return set()
    if plan.lanes:  # any of them finds out what is left
        return set(range(plan.lanes))
    done = {chunk.index for chunk in all_progress(folder) if chunk.state == "done"}
    return {chunk.index for chunk in plan.chunks} - done


def _passes(check: Callable[[Request, BaseUser], None], request: Request, user: BaseUser) -> bool:
    try:
        check(request, user)
    except HTTPException:
        return False
    return True


def _allowed(state: tasks.RunState, folder: RunFolder | None, request: Request, user: BaseUser) -> list[str]:
    if not _passes(_may_edit, request, user):
        return []
    possible = {
        "stop": folder is not None and _can_stop(folder),
        "retry": _can_retry(state, folder),
        "new": _can_start_another(state) and _passes(_may_trigger, request, user),
    }
    return [action for action, is_possible in possible.items() if is_possible]


def _edits(dag_id: str, state: tasks.RunState, folder: RunFolder | None, settings: Settings | None) -> Edits:
    """Only a run that has left work undone needs them. They are unknown on a host that lacks the recipe's file."""
    has_ended_early = state.over and folder is not None and (_unpublished(folder) or closed(folder))
    if not (state.ours and (state.failures or state.retries or has_ended_early)):
        return Edits()
    dag = tasks.dag_facts(dag_id)
    if dag.broken or not (dag.recipe and Path(dag.recipe).is_file()):
        return Edits(refusal=dag.broken or "")
    began_with = None
    if folder and settings:
        with suppress(FatalError):  # its secrets have been pruned
            began_with = with_secrets(settings.recipe, unseal(folder, state.seal_key) if state.seal_key else {})
    return edits_since(began_with, Path(dag.recipe), form_in(_conf_of_a_new_run(state, dag), dag.params))


def _run_page(state: tasks.RunState, request: Request, user: BaseUser) -> str:
    dag_id = request.path_params["dag_id"]
    run_id = request.path_params["run_id"]
    later_run = ""
    if state.over and state.later_run:  # Airflow doesn't let a tab's link change the page around it
        name = quote(state.later_run, safe="")
        later_run = f"./{'../' * run_id.count('/')}{name}?later={name}"
    reminder = []
    if request.query_params.get("later") == run_id:  # a reload takes this query back to the earlier run
        reminder = [f"This is the run {run_id}. Airflow's title above is still that of an earlier run."]
    try:
        folder = _folder(state.ref) if state.ref else None
        settings = _settings(folder) if folder else None
        edits = _edits(dag_id, state, folder, settings)
        airflow = AirflowFacts(
            failures=state.failures,
            warnings=[*reminder, *_warnings(state, settings, edits)],
            over=state.over,
            allowed=_allowed(state, folder, request, user),
            edits=edits,
            later_run=later_run,
        )
        if folder and settings:
            return render_report(folder, settings, airflow, live=True)
        return render_notice(_why_nothing_shows(state), airflow, live=True)
    except TracemillError as error:
        failures = [*state.failures, f"The API server cannot read this run. {error}"]
        return render_notice(airflow=AirflowFacts(failures=failures), live=True, way_back=True)


def _settings(folder: RunFolder) -> Settings:
    settings = read_settings(folder)
    if settings is None:
        raise FatalError(
            f"Run {folder.id} is not in {folder.storage.uri}. It was pruned, or this host lacks that folder."
        )
    return settings


def _warnings(state: tasks.RunState, settings: Settings | None, edits: Edits) -> list[str]:
    warnings = list(state.retries)
    if edits.keys:
        warnings.append(
            f"The recipe has changed since this run began: {', '.join(edits.keys)}. A run keeps the settings that it "
            "began with, so only a new run gets that change."
        )
    if edits.refusal and any(edits.refusal.strip() in failure for failure in state.failures):
        warnings.append("Mend the recipe, or trigger the DAG with other values. As it is, another try would fail too.")
    elif edits.refusal:
        warnings.append(f"A new run would be refused. {edits.refusal}")
    if state.paused and state.ours and not state.over:
        warnings.append(_PAUSED)
    if settings and settings.trial and state.next_slot and not state.paused:
        warnings.append(f"This DAG's schedule starts a full run at {state.next_slot}. Pause the DAG if it shouldn't.")
    return warnings


def _why_nothing_shows(state: tasks.RunState) -> str:
    if not state.state:
        return "Airflow has no such run."
    if not state.ours:
        return "This is no tracemill run."
    if state.state == "queued":
        return "This run is queued. It begins once the DAG is unpaused and its earlier run has ended."
    if state.over or state.failures:
        return ""  # its failures say why
    return "This run is checking its recipe and its model."


async def _data_set_response(dag_id: str, query: dict[str, str], ref: RunRef | None) -> HTMLResponse:
    response = await asyncio.wrap_future(PAGE_THREADS.submit(_data_set_page, dag_id, query, ref))
    return HTMLResponse(response.html, response.status, HEADERS)


def _data_set_page(dag_id: str, query: dict[str, str], ref: RunRef | None) -> Response:
    """The data set is that of the given run, else of the DAG's last run, else of the DAG's recipe."""
    dag = tasks.dag_facts(dag_id)
    errors = [dag.broken] if dag.broken else []
    recipe = None
    if dag.recipe:
        with suppress(TracemillError):  # this host may not have the file
            recipe = load_recipe(dag.recipe)

    if run := ref or dag.last_run:
        uri = run["uri"]
        connection = run["connection"]
    elif recipe:
        uri = recipe.uri
        connection = recipe.output.connection
    else:
        notice = "Nothing is published yet." if dag.recipe else "This DAG makes no tracemill data set."
        airflow = AirflowFacts(failures=errors, warnings=dag.skipped_slots)
        return Response(200, render_notice("" if errors else notice, airflow, live=False))

    pinned = recipe.retention.pinned if recipe and recipe.uri == uri else None
    try:
        storage = _storage(uri, connection)
    except TracemillError as error:
        failures = [*errors, f"The API server cannot open {uri}. {error}"]
        return Response(502, render_notice(airflow=AirflowFacts(failures=failures), live=False, way_back=True))
    return DataSetPages(storage, connection, pinned=pinned, errors=errors, warnings=dag.skipped_slots).respond(query)


def _folder(ref: RunRef) -> RunFolder:
    return RunFolder(_storage(ref["uri"], ref["connection"]), ref["run"])


def _storage(uri: str, connection: str | None) -> Storage:
    """Kept for a while, since making an S3 client takes longer than drawing a page."""
    return _storage_for_period(uri, connection, period=monotonic() // _STORAGE_KEPT_SECONDS)


@lru_cache(maxsize=16)
def _storage_for_period(uri: str, connection: str | None, period: float) -> Storage:
    return open_storage(uri, connection, AirflowConnections())
