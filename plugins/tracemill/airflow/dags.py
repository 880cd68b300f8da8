"""One DAG for each recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
from msgspec.structs import replace

from tracemill.airflow import operators as ops
from tracemill.airflow.outline import Outline, as_name, outline_of, remember, remembered, salvaged
from tracemill.airflow.params import form_params
from tracemill.airflow.timetable import SkipMissedSlots
from tracemill.errors import UsageError
from tracemill.recipe import Recipe, load_recipe
from tracemill.recipe.names import require_known_names
from tracemill.recipe.schema import is_schedule

BROKEN = "broken recipe"  # a tag
_GUIDE = """
A run generates only what storage lacks, so it is always safe to clear a task or to trigger again.

- **Watch** a run in its *Traces* tab, and stop or retry it there. If it fails, the cause is at the top.
- **Look through** the versions and their rows in the *Data set* tab.
- **Try first**: give *Trial* a number of rows in the trigger form, for a projection of the full run.
- **A recipe edit** takes effect in the next run. A cleared run keeps the settings that it began with.
"""


def recipe_files(folder: str | Path) -> list[Path]:
    return sorted(Path(folder).glob("[!.]*.y*ml"))


def build_dags(folder: str | Path, **dag_options: Any) -> dict[str, DAG]:
    """A DAG for each recipe file in a folder, by DAG id. A broken recipe gives a DAG that shows its error."""
    files = [_read(path) for path in recipe_files(folder)]
    dags: dict[str, DAG] = {}
    owners: dict[str, Path] = {}
    taken = {file.outline.name for file in files}
    for file in sorted(files, key=_claim_to_its_name, reverse=True):
        path = file.path
        name = file.outline.name
        if name in owners:
            error = f"{path} has the name {name!r}, and so has {owners[name].name}. Rename one of them."
            outline = remembered(path)
            if outline is None or outline.name in taken:
                outline = replace(file.outline, name=f"{name}.{as_name(path.name)}", schedule=None)
            taken.add(outline.name)
            dag = _broken(path, outline, error, dag_options)
        else:
            owners[name] = path
            dag = _build(file, dag_options)
        dags[dag.dag_id] = dag
    return dags


def build_dag(recipe: str | Path, **dag_options: Any) -> DAG:
    """The DAG `tracemill_<name>`. Other keywords go to Airflow's DAG."""
    return _build(_read(Path(recipe)), dag_options)


@dataclass(frozen=True)
class _RecipeFile:
    path: Path
    outline: Outline
    recipe: Recipe | None = None
    error: str = ""


def _read(path: Path) -> _RecipeFile:
    path = path.absolute()
    try:
        recipe = load_recipe(path)
        require_known_names(recipe)
    except UsageError as error:
        return _RecipeFile(path, remembered(path) or salvaged(path), error=str(error))
    outline = outline_of(recipe.name, recipe.schedule, recipe.server, recipe.generate, recipe.output.parallel_writers)
    return _RecipeFile(path, outline, recipe)


def _claim_to_its_name(file: _RecipeFile) -> tuple[bool, bool]:
    """Ranks the files that have one name, so that a copy of a recipe doesn't take over the original's DAG."""
    earlier = remembered(file.path)
    return file.path.stem == file.outline.name, earlier is not None and earlier.name == file.outline.name


def _build(file: _RecipeFile, dag_options: dict[str, Any]) -> DAG:
    path = file.path
    loaded = file.recipe
    if loaded is None:
        return _broken(path, file.outline, file.error, dag_options)
    remember(path, file.outline)
    sources = ", ".join(source.label for source in loaded.sources)
    about = {
        "description": f"Traces of {loaded.model.path} on {sources}"[:1000],
        "doc_md": _verbatim(f"Recipe:  {path}\nModel:   {loaded.model.path}\nSources: {sources}\nOutput:  {loaded.uri}")
        + _GUIDE,
        "tags": ["tracemill"],
    }
    params = form_params(loaded) | dict(dag_options.get("params", {}))
    dag = _dag(loaded.name, loaded.schedule, about | dag_options | {"params": params})
    with _sharing_params(dag):
        _add_tasks(dag, path, file.outline)
    return dag


@contextmanager
def _sharing_params(dag: DAG) -> Iterator[None]:
    """Give the tasks that are added within this one copy of the DAG's params. Airflow would make two for each."""
    params = {name: dag.params.get_param(name) for name in dag.params}
    for name in params:
        del dag.params[name]
    yield
    dag.params.update(params)
    shared = deepcopy(dag.params)
    for task in dag.tasks:
        task.params = shared


def _add_tasks(dag: DAG, path: Path, outline: Outline, refusal: str | None = None) -> None:
    retrying: dict[str, Any] = {
        "retries": outline.retries,
        "retry_exponential_backoff": 2,
        # A chunk must be back before its server is stopped as idle.
        "retry_delay": timedelta(seconds=min(outline.retry_delay, outline.idle_timeout / 2)),
        "max_retry_delay": timedelta(seconds=outline.idle_timeout / 2),
    }
    at_server = retrying | ({"queue": outline.queue} if outline.queue else {})
    in_batches = retrying | {"max_active_tis_per_dagrun": outline.parallel_writers}
    with dag:
        prepare = ops.PrepareOperator(task_id="prepare", recipe=str(path), refusal=refusal, **retrying)
        stage = ops.StageOperator.partial(task_id="stage", map_index_template="{{ task.source }}", **retrying).expand(
            source=prepare.output
        )
        plan = ops.PlanOperator(task_id="plan", **retrying)
        start_server = ops.StartServerOperator(task_id="start_server", **at_server)
        generate = ops.GenerateOperator.partial(
            task_id="generate",
            map_index_template="{{ task.chunk.label }}",
            max_active_tis_per_dagrun=outline.parallel_chunks,
            **at_server,
        ).expand(chunk=plan.output)
        stop_server = ops.StopServerOperator(task_id="stop_server", **at_server)
        # With no chunks `generate` is skipped, and so by default would be all that follows it.
        validate = ops.ValidateOperator(task_id="validate", trigger_rule="none_failed", **retrying)
        shuffle = ops.ShuffleOperator.partial(task_id="shuffle", **in_batches).expand(batch=validate.output)
        write = ops.WriteOperator.partial(task_id="write", **in_batches).expand(batch=validate.output)
        # A small version has no batches. Were this rule on `publish`, it would pass over a user's skipped gate too.
        written = EmptyOperator(task_id="written", trigger_rule="none_failed")
        publish = ops.PublishOperator(task_id="publish", **retrying)
        finish = ops.FinishOperator(task_id="finish", publish_if_skipped=True, **at_server)

        stage >> plan >> start_server >> generate >> validate >> publish >> finish
        shuffle >> write >> written >> publish
        generate >> stop_server.as_teardown(setups=start_server, on_failure_fail_dagrun=True) >> finish
        [generate, write] >> finish  # when only failed tasks are cleared, nothing else would make it wait for them
        # Teardowns run even after a run is marked failed, and would otherwise turn it green.
        finish.as_teardown(on_failure_fail_dagrun=True)


def _dag(name: str, schedule: str | None, options: dict[str, Any]) -> DAG:
    # No dagrun_timeout: it skips teardowns.
    defaults: dict[str, Any] = {
        "schedule": schedule,
        "start_date": datetime(2025, 1, 1, tzinfo=UTC),
        "catchup": False,
        "max_active_runs": 1,
        "is_paused_upon_creation": schedule is not None,
    }
    return skipping_missed_slots(DAG(f"tracemill_{name}", **defaults | options))


def skipping_missed_slots(dag: DAG) -> DAG:
    if isinstance(dag.schedule, str) and is_schedule(dag.schedule) and not dag.catchup:
        timetable = SkipMissedSlots(dag.schedule, timezone=dag.timezone)
        timetable.dag_id = dag.dag_id
        dag.timetable = timetable
    return dag


def _broken(path: Path, outline: Outline, error: str, options: dict[str, Any]) -> DAG:
    """A broken recipe keeps its tasks and schedule, so that a run under way goes on and a new one fails visibly."""
    about = {
        "dag_display_name": f"tracemill_{outline.name} (broken recipe)",
        "description": "The recipe has errors. The Data set tab lists them.",
        "doc_md": _verbatim(error),
        "tags": [*(options.get("tags") or ["tracemill"]), BROKEN],
    }
    dag = _dag(outline.name, outline.schedule, options | about)
    _add_tasks(dag, path, outline, refusal=error)
    return dag


def _verbatim(text: str) -> str:
    """Markdown that shows the text as it is."""
    return "".join(f"    {line}\n" for line in text.splitlines())
