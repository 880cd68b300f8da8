"""What Airflow's database says of a DAG's runs and tasks, in a user's words, and what the buttons change there."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from airflow.api.common.trigger_dag import trigger_dag
from airflow.exceptions import ParamValidationError
from airflow.models import DagModel, DagRun, Log, TaskInstance
from airflow.models.dagbag import DBDagBag
from airflow.models.taskinstance import clear_task_instances
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from airflow.utils.state import State
from airflow.utils.types import DagRunTriggeredByType, DagRunType
from sqlalchemy import select

from tracemill.airflow.dags import BROKEN
from tracemill.airflow.operators import FAILURE_KEY, RUN_KEY, SEAL_KEY
from tracemill.airflow.slots import recently_skipped
from tracemill.dataset.runs.folder import RunRef
from tracemill.errors import UsageError

_PREPARE = "PrepareOperator"
_GENERATE = "GenerateOperator"
_VALIDATE = "ValidateOperator"
_FINISH = "FinishOperator"
_IN_TROUBLE = ("failed", "upstream_failed", "up_for_retry")
_MOST_ALERTS = 5
_MOST_NAMES = 8


@dataclass(frozen=True)
class RunState:
    ref: RunRef | None = None
    state: str | None = None  # None if Airflow has no such run
    ours: bool = False  # it has a PrepareOperator
    failures: Sequence[str] = ()
    retries: Sequence[str] = ()  # of tasks that failed and will be tried again
    paused: bool = False
    next_slot: str | None = None
    conf: dict[str, Any] | None = None
    seal_key: str | None = None  # to its recipe's secrets
    later_run: str | None = None  # the DAG's newest, unless it is this one
    takes_runs: bool = False  # the DAG can be triggered by hand

    @property
    def over(self) -> bool:
        return self.state in ("failed", "success")


def run_state(dag_id: str, run_id: str) -> RunState:
    with create_session() as session:
        runs = select(DagRun.run_id, DagRun.state, DagRun.conf).where(DagRun.dag_id == dag_id)
        run = session.execute(runs.where(DagRun.run_id == run_id)).first()
        dag = session.get(DagModel, dag_id)
        if run is None or dag is None:
            return RunState()
        newest = session.execute(runs.order_by(DagRun.id.desc()).limit(1)).one()
        keys = [RUN_KEY, FAILURE_KEY, SEAL_KEY]
        notes = session.execute(
            select(XComModel.key, XComModel.task_id, XComModel.map_index, XComModel.value).where(
                XComModel.dag_id == dag_id, XComModel.run_id == run_id, XComModel.key.in_(keys)
            )
        ).all()
        tasks = session.execute(
            select(TaskInstance.task_id, TaskInstance.map_index, TaskInstance.state, TaskInstance.operator)
            .add_columns(TaskInstance.rendered_map_index.label("label"))  # type: ignore[attr-defined]  # a hybrid
            .where(TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id)
            .order_by(TaskInstance.end_date)
        ).all()
        paused = dag.is_paused
        slot = dag.next_dagrun_create_after
        allows_manual = dag.allowed_run_types is None or DagRunType.MANUAL in dag.allowed_run_types
        takes_runs = allows_manual and not dag.is_stale and not dag.has_import_errors
    causes = {(n.task_id, n.map_index): str(XComModel.deserialize_value(n)) for n in notes if n.key == FAILURE_KEY}
    failed = [task for task in tasks if task.state == "failed"]
    failed = [task for task in failed if task.operator != _FINISH] or failed  # finish only repeats an earlier cause
    return RunState(
        ref=next(_refs(note for note in notes if note.key == RUN_KEY), None),
        state=run.state,
        ours=any(task.operator == _PREPARE for task in tasks),
        failures=_alerts(failed, causes, "failed"),
        retries=_alerts([task for task in tasks if task.state == "up_for_retry"], causes, "will be tried again"),
        paused=paused,
        next_slot=f"{slot:%Y-%m-%d %H:%M} UTC" if slot else None,
        conf=run.conf,
        seal_key=next((str(XComModel.deserialize_value(note)) for note in notes if note.key == SEAL_KEY), None),
        later_run=newest.run_id if newest.run_id != run_id else None,
        takes_runs=takes_runs,
    )


def _alerts(tasks: Sequence[Any], causes: dict[tuple[str, int], str], verb: str) -> list[str]:
    """One sentence for each cause. Tasks that meet the same outage differ only in how long they have waited."""
    groups = defaultdict(list)
    for task in tasks:
        cause = causes.get((task.task_id, task.map_index), "It was stopped, or its log says why.")
        groups[re.sub(r"\d+ s\b", "", cause).partition("(server.outage_timeout)")[0]].append((task, cause))
    alerts = []
    for group in list(groups.values())[:_MOST_ALERTS]:
        _, last_cause = group[-1]
        alerts.append(f"{_names([task for task, _ in group])} {verb}: {last_cause}")
    return alerts


def _names(tasks: Sequence[Any]) -> str:
    """The tasks in words, such as "Chunks 1, 2 and stop_server"."""
    chunks = []
    names = []
    for task in tasks:
        if task.operator == _GENERATE and task.map_index >= 0:
            chunks.append(task.map_index + 1)
        elif task.task_id not in names:
            names.append(task.task_id)
    if chunks:
        noun = "Lane" if any((task.label or "").startswith("lane ") for task in tasks) else "Chunk"
        noun += "s" if len(chunks) > 1 else ""
        numbers = ", ".join(map(str, sorted(chunks)[:_MOST_NAMES]))
        more = f" and {len(chunks) - _MOST_NAMES:,} more" if len(chunks) > _MOST_NAMES else ""
        names.insert(0, f"{noun} {numbers}{more}")
    return " and ".join(names)


def _refs(notes: Any) -> Iterator[RunRef]:
    for note in notes:
        value: Any = XComModel.deserialize_value(note)
        if isinstance(value, dict) and value.keys() == RunRef.__annotations__.keys():
            yield RunRef(uri=value["uri"], connection=value["connection"], run=value["run"])


@dataclass(frozen=True)
class DagFacts:
    recipe: str | None  # the path that its PrepareOperator has
    broken: str | None  # what is wrong with that recipe
    last_run: RunRef | None
    skipped_slots: Sequence[str] = ()
    params: Sequence[str] = ()


def dag_facts(dag_id: str) -> DagFacts:
    with create_session() as session:
        dag = DBDagBag(load_op_links=False).get_latest_version_of_dag(dag_id, session=session)
        newest = select(XComModel.value).where(XComModel.dag_id == dag_id, XComModel.key == RUN_KEY)
        last_run = next(_refs(session.execute(newest.order_by(XComModel.timestamp.desc()).limit(1))), None)
        skipped = recently_skipped(dag_id, session)
    tasks = dag.tasks if dag else []
    prepare = next((task for task in tasks if task.task_type == _PREPARE), None)
    broken = textwrap.dedent(dag.doc_md or "") if dag and BROKEN in dag.tags else None
    return DagFacts(
        recipe=getattr(prepare, "recipe", None),
        broken=broken,
        last_run=last_run,
        skipped_slots=skipped,
        params=list(dag.params) if dag else [],
    )


def start_run(dag_id: str, conf: dict[str, Any] | None, after_run: str, user: str) -> None:
    try:
        trigger_dag(dag_id, conf=conf, triggered_by=DagRunTriggeredByType.UI, triggering_user_name=user)
    except (ParamValidationError, ValueError) as error:
        raise UsageError(f"Airflow refuses this run's form now. {error}") from None
    with create_session() as session:
        session.add(Log("tracemill_new", owner=user, dag_id=dag_id, run_id=after_run))


def clear_for_another_try(dag_id: str, run_id: str, unfinished: Collection[int], event: str, user: str) -> None:
    """Clear what has failed, the `unfinished` chunks that will not run again by themselves, and all that follows those.

    A task that is running, or has yet to, is left alone.
    """
    with create_session() as session:
        run = session.scalars(select(DagRun).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id)).one()
        dag = DBDagBag(load_op_links=False).get_dag_for_run(run, session=session)
        idle = [t for t in run.get_task_instances(session=session) if t.state in (*State.finished, "up_for_retry")]
        # Marking a run failed or successful ends its tasks in whatever state, and their work undone.
        marked = run.state in ("failed", "success")
        first = [
            task
            for task in idle
            if task.state in _IN_TROUBLE
            or (marked and task.operator == _VALIDATE)
            or (marked and task.operator == _GENERATE and task.map_index in unfinished)
        ]
        later: set[str] = set()
        for name in {task.task_id for task in first}:
            if dag and dag.has_task(name):
                later.update(dag.get_task(name).get_flat_relative_ids(upstream=False))
        clear_task_instances([task for task in idle if task in first or task.task_id in later], session)
        session.add(Log(event, owner=user, dag_id=dag_id, run_id=run_id))
