"""From a DAG run and its trigger form to tracemill's run."""

import hashlib
import threading

from airflow.sdk import Context, conf

from tracemill.airflow.connections import AirflowConnections
from tracemill.airflow.params import form_in
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.settings import read_settings
from tracemill.errors import UsageError
from tracemill.recipe import load_recipe
from tracemill.recipe.form import apply_form
from tracemill.steps.prepare import prepare
from tracemill.steps.run import Run
from tracemill.storage import open_storage

_ONE_HOST = ("LocalExecutor", "SequentialExecutor")


def begin_run(path: str, context: Context, executor: str | None, stop: threading.Event | None) -> Run:
    # Clearing keeps both of these. A new run that reuses a deleted run's id has another time.
    dag_run = context["dag_run"]
    mark = hashlib.sha256(f"{dag_run.dag_id} {dag_run.run_id} {dag_run.run_after.timestamp()}".encode())
    run_id = f"{dag_run.run_after:%Y%m%dT%H%M%S}-{mark.hexdigest()[:8]}"
    recipe = load_recipe(path)
    connections = AirflowConnections()
    try:
        recipe, choices = apply_form(recipe, form_in(dag_run.conf, context["dag"].params))
    except UsageError:
        # A cleared run has its settings, though its form may not fit today's recipe.
        if not read_settings(RunFolder(open_storage(recipe.uri, recipe.output.connection, connections), run_id)):
            raise
        return prepare(recipe, run_id, connections)
    executor = executor or conf.get("core", "executor").split(",")[0]
    if not (recipe.uri.startswith("s3://") or recipe.output.shared or executor.endswith(_ONE_HOST)):
        raise UsageError(
            f"output.uri is the folder {recipe.output.uri}, and under {executor} each worker would see its own. "
            "Use s3://, or set output.shared: true if all workers and the API server mount that folder."
        )
    scheduled = dag_run.run_type == "scheduled"
    return prepare(recipe, run_id, connections, scheduled=scheduled, choices=choices, announces=True, stop=stop)
