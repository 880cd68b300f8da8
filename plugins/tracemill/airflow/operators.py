"""One operator for each step. They only call the step, and import it only when they run."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from airflow.sdk import Asset, AssetAlias, BaseOperator
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from tracemill.airflow.connections import AirflowConnections
from tracemill.errors import FatalError, TracemillError
from tracemill.recipe import load_recipe
from tracemill.recipe.evaluating import ROWS, SECONDS, order_for

if TYPE_CHECKING:
    from airflow.sdk import Context

    from tracemill.dataset.runs.folder import RunRef
    from tracemill.steps.run import Run

log = logging.getLogger(__name__)
R = TypeVar("R")

# XCom keys, which the Traces tab reads too.
RUN_KEY = "run"
FAILURE_KEY = "failure"
SEAL_KEY = "secret_key"
_PLACES_KEY = "hosts"

_MAY_BE_SKIPPED = ("GenerateOperator", "WriteOperator")  # for want of work


def dataset_asset(name: str) -> Asset:
    """The asset that gets an event when the recipe of this name has a new latest version."""
    return Asset(name=f"tracemill_{name}", uri=f"tracemill://{name}", group="dataset")


class _Step(BaseOperator):
    ui_color = "#e3f0ea"
    _stop: threading.Event | None = None  # made when the task runs, since Airflow copies operators

    def __init__(self, *, prepare_task_id: str = "prepare", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prepare_task_id = prepare_task_id

    def execute(self, context: Context) -> Any:
        self._stop = threading.Event()
        try:
            return self._step(context)
        except TracemillError as error:
            log.error("%s", error)
            context["ti"].xcom_push(FAILURE_KEY, str(error)[:4000])
            if isinstance(error, FatalError):
                raise AirflowFailException(str(error)) from None  # Airflow doesn't retry this one
            raise AirflowException(str(error)) from None

    def on_kill(self) -> None:
        """SIGTERM only calls this, and SIGKILL follows 5 s later."""
        if self._stop:
            self._stop.set()

    def _step(self, context: Context) -> Any:
        raise NotImplementedError

    def _from_prepare(self, context: Context, key: str) -> Any:
        if not (value := context["ti"].xcom_pull(self.prepare_task_id, key=key, map_indexes=-1)):
            raise FatalError(f"Nothing was published: the task {self.prepare_task_id} has not succeeded.")
        return value

    def _ref(self, context: Context) -> RunRef:
        ref: RunRef = self._from_prepare(context, RUN_KEY)
        return ref

    def _run(self, context: Context) -> Run:
        from tracemill.dataset.runs.sealed import unseal
        from tracemill.steps.run import Run

        run = Run.open(self._ref(context), AirflowConnections())
        run.stop = self._stop or run.stop
        if run.settings.withheld:
            run.reveal(unseal(run.folder, self._from_prepare(context, SEAL_KEY)))
        return run

    def _stop_servers(self, context: Context) -> None:
        from tracemill.steps.serve import stop_server

        uri = self._ref(context)["uri"]
        places = context["ti"].xcom_pull(self.prepare_task_id, key=_PLACES_KEY, map_indexes=-1)
        stop_server(uri, places or (), AirflowConnections())

    def _perform(self, context: Context, step: Callable[..., R], *arguments: Any) -> R:
        from tracemill.steps.run import perform

        return perform(step, self._run(context), *arguments)


class PrepareOperator(_Step):
    """Freezes the run's settings. Returns the sources' names."""

    template_fields = ("recipe",)

    def __init__(self, *, recipe: str, refusal: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.recipe = recipe
        self.refusal = refusal

    def _step(self, context: Context) -> list[str]:
        from tracemill.airflow.trigger import begin_run
        from tracemill.dataset.runs.sealed import seal
        from tracemill.launch.host_refs import host_refs_of

        if self.refusal:
            raise FatalError(self.refusal)
        run = begin_run(self.recipe, context, self.executor, self._stop)
        if run.secrets:
            context["ti"].xcom_push(SEAL_KEY, seal(run.folder, run.secrets))
        if places := host_refs_of(run.recipe.server.launch):
            context["ti"].xcom_push(_PLACES_KEY, places)
        context["ti"].xcom_push(RUN_KEY, run.ref)
        return [source.label for source in run.recipe.sources]


class StageOperator(_Step):
    def __init__(self, *, source: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source = source

    def _step(self, context: Context) -> None:
        from tracemill.steps.stage import stage

        self._perform(context, stage, self.source)


class PlanOperator(_Step):
    """Returns the chunks, or the lanes of a run with targets, each as its index and label."""

    def _step(self, context: Context) -> list[dict[str, Any]]:
        from tracemill.steps.plan import plan

        return [{"index": index, "label": label} for index, label in enumerate(self._perform(context, plan).tasks)]


class StartServerOperator(_Step):
    def _step(self, context: Context) -> None:
        from tracemill.steps.run import perform
        from tracemill.steps.serve import start_server
        from tracemill.steps.tune import tune

        run = self._run(context)
        if run.settings.tune_seconds:
            perform(tune, run)
        perform(start_server, run)


class GenerateOperator(_Step):
    def __init__(self, *, chunk: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.chunk = chunk

    def _step(self, context: Context) -> None:
        from tracemill.steps.lanes import generate_task

        self._perform(context, generate_task, self.chunk["index"])


class StopServerOperator(_Step):
    def _step(self, context: Context) -> None:
        self._stop_servers(context)


class ValidateOperator(_Step):
    """Returns the batches in which the version can be written, each as its index and their count."""

    def _step(self, context: Context) -> list[dict[str, int]]:
        from tracemill.steps.plan.again import settle
        from tracemill.steps.publish import count_batches
        from tracemill.steps.validate import validate

        self._perform(context, settle)
        self._perform(context, validate)
        count = self._perform(context, count_batches)
        return [{"index": index, "count": count} for index in range(count)]


class _BatchStep(_Step):
    def __init__(self, *, batch: dict[str, int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch = batch


class ShuffleOperator(_BatchStep):
    def _step(self, context: Context) -> None:
        from tracemill.steps.publish import shuffle

        self._perform(context, shuffle, self.batch["index"], self.batch["count"])


class WriteOperator(_BatchStep):
    def _step(self, context: Context) -> None:
        from tracemill.steps.publish import write

        self._perform(context, write, self.batch["index"], self.batch["count"])


class PublishOperator(_Step):
    """Also writes whatever no WriteOperator has written."""

    def _step(self, context: Context) -> None:
        from tracemill.steps.publish import publish

        self._perform(context, publish)


class FinishOperator(_Step):
    """Fails the run unless storage records an outcome. Returns that outcome, and announces a new latest version."""

    # An asset declared as an outlet would get an event on every success; one added to an alias, only when we say.
    ALIAS = AssetAlias("tracemill_published")

    def __init__(self, *, publish_if_skipped: bool = False, **kwargs: Any) -> None:
        """`publish_if_skipped` is only for a DAG that has no gate of its own before publishing."""
        super().__init__(**kwargs)
        self.publish_if_skipped = publish_if_skipped
        self.outlets = [*self.outlets, self.ALIAS]

    def _step(self, context: Context) -> dict[str, str]:
        from tracemill.steps.finish import announcement, finish
        from tracemill.steps.pipeline import conclude

        # Clearing only failed tasks reruns a chunk without its teardown.
        self._stop_servers(context)
        run = self._run(context)
        must_publish = self.publish_if_skipped and self._publish_stays_skipped(context)
        outcome = conclude(run, processes=1) if must_publish else finish(run)
        if news := announcement(run, outcome):
            context["outlet_events"][self.ALIAS].add(dataset_asset(run.recipe.name), extra=news.extra)
            # Airflow records the event together with the task's success, and calls this afterwards.
            self.on_success_callback = [*self.on_success_callback, lambda _: news.delivered()]
        return {"outcome": outcome.kind, "version": outcome.version}

    def _publish_stays_skipped(self, context: Context) -> bool:
        """Marking a run failed skips validate and publish, and clearing only failed tasks leaves them so."""
        ti = context["ti"]
        if ti.try_number == 1:
            return False
        others = [task.task_id for task in self.upstream_list if task.task_type not in _MAY_BE_SKIPPED]
        states = ti.get_task_states(ti.dag_id, task_ids=others, run_ids=[ti.run_id])
        return "skipped" in states.get(ti.run_id, {}).values()


class EvaluateOperator(_Step):
    """Does what `tracemill evaluate` does. Returns what that prints as JSON, with `beats_rival`."""

    template_fields = ("recipe", "drafter", "against", "version", "rows", "seconds")

    def __init__(
        self,
        *,
        recipe: str,
        drafter: str,
        against: str | None = None,
        version: str | None = None,
        rows: int | str = ROWS,
        seconds: float | str = SECONDS,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.recipe = recipe
        self.drafter = drafter
        self.against = against
        self.version = version
        self.rows = rows
        self.seconds = seconds

    def _step(self, context: Context) -> dict[str, Any]:
        import msgspec

        from tracemill.steps.evaluate import evaluate
        from tracemill.steps.evaluate.report import report

        recipe = load_recipe(self.recipe)
        given = {name: getattr(self, name) for name in self.template_fields if name != "recipe"}
        evaluation = evaluate(
            recipe, order_for(recipe, Path(self.recipe).parent, **given), AirflowConnections(), self._stop
        )
        log.info("%s", "\n".join(report(evaluation)))
        return {**msgspec.to_builtins(evaluation), "beats_rival": evaluation.beats_rival}


class PruneOperator(_Step):
    """Reads the DAG's params `dry_run` and `generations`."""

    template_fields = ("recipe",)

    def __init__(self, *, recipe: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.recipe = recipe

    def _step(self, context: Context) -> None:
        from tracemill.dataset.prune import prune

        params = context["params"]
        apply = not params.get("dry_run")
        generations = bool(params.get("generations"))
        log.info("%s", prune(load_recipe(self.recipe), AirflowConnections(), apply, generations))
