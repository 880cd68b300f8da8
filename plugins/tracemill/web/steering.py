"""The buttons of a run's tab. It offers only those that can work."""

from collections.abc import Collection
from typing import NamedTuple

from tracemill.dataset.runs.settings import require_runnable
from tracemill.errors import FatalError
from tracemill.quality.checks import CHECKS
from tracemill.recipe.edits import Edits
from tracemill.web.run_status import Phase, RunStatus


class Button(NamedTuple):
    action: str  # what page.js sends to Airflow
    title: str
    consequence: str


_ENDS = "This run generates nothing more and frees its GPUs."
_RETRY = Button(
    "retry",
    "Retry what failed",
    "The failed chunks and tasks run again, with this run's settings. Only missing replies are generated.",
)
_STOP_AND_PUBLISH = Button(
    "stop", "Stop and publish", f"{_ENDS} It publishes the finished rows, if they pass the gates."
)
_STOP = Button("stop", "Stop", f"{_ENDS} Unless it has a finished row by then, it publishes nothing and fails.")
_STOP_TRIAL = Button("stop", "Stop the trial", f"{_ENDS} Its replies are kept, but it makes no projection.")
_PUBLISH = Button("stop", "Publish what is finished", "The finished rows are published, and nothing is generated.")
_NEW = Button(
    "new",
    "Start a new run",
    "It has the recipe as it is now, and this run's values from the trigger form. Replies that are stored for those "
    "settings are not generated again.",
)
_UNGUARDED = "As it is started by hand, max_redo and max_loss don't stop it."


def buttons(status: RunStatus | None, allowed: Collection[str], edits: Edits) -> list[Button]:
    """`allowed` has the actions that Airflow would take for this reader. A run that was refused has no status."""
    if status:
        possible = [_retry(status, edits), _stop(status), _new_run(status, edits)]
    else:
        possible = [] if edits.refusal else [_RETRY, _NEW]
    return [button for button in possible if button and button.action in allowed]


def _retry(status: RunStatus, edits: Edits) -> Button | None:
    if status.version:  # a task after publishing has failed
        return _RETRY
    if edits.keys and (status.over or status.plan is None):
        return None
    return None if _is_dead_end(status) else _RETRY


def _stop(status: RunStatus) -> Button | None:
    if status.phase in (Phase.VALIDATING, Phase.PUBLISHING):
        return None
    if status.settings.trial:
        return None if status.over else _STOP_TRIAL
    if not status.over:
        return _STOP_AND_PUBLISH if _has_sound_rows(status) else _STOP
    can_publish = _has_sound_rows(status) and not _is_dead_end(status) and not _is_over_a_gate(status)
    return _PUBLISH if can_publish else None


def _new_run(status: RunStatus, edits: Edits) -> Button | None:
    is_complete = status.version and status.overall.done == status.overall.total
    if is_complete or edits.refusal:
        return None
    return _NEW._replace(consequence=f"{_NEW.consequence} {_UNGUARDED}") if status.settings.scheduled else _NEW


def _has_sound_rows(status: RunStatus) -> bool:
    of_this_run = sum(chunk.done for chunk in status.chunks)
    of_earlier_runs = status.overall.done - of_this_run
    return bool(of_earlier_runs or (of_this_run and status.kept_share))


def _is_over_a_gate(status: RunStatus) -> bool:
    """Whether one check alone fails more of the finished replies than a version may have."""
    gates = status.recipe.validation
    if gates.resamples:  # a reply that has failed may have been replaced
        return False
    replies = max(status.overall.done, sum(bar.replies for bar in status.lengths.get("Answer", ())))
    for check, count in status.faults.items():
        if check in ("truncated", "repetition"):
            share = gates.max_truncated if check == "truncated" else max(gates.max_truncated, gates.max_quarantined)
        else:
            share = {"keep": 1, "quarantine": gates.max_quarantined, "fail": 0}[gates.policy(check)]
        if count > share * replies:
            return True
    return False


def _is_dead_end(status: RunStatus) -> bool:
    """Whether the run would fail again in the same way, whichever of its tasks were cleared."""
    if status.over and status.closed and status.plan is None:  # as after `forget`
        return True
    validation = status.validation
    if validation and validation.failures and (status.closed or not validation.total.pending):
        return True  # it has nothing more to generate, and its gates stay as they are
    try:
        require_runnable(status.settings, CHECKS)
    except FatalError:
        return True
    return False
