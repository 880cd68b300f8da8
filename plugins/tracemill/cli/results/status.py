"""How far a recipe's current run is."""

from dataclasses import dataclass, field
from datetime import datetime

from tracemill.cli.results import Result
from tracemill.cli.results.ran import print_cost
from tracemill.cli.terminal import say
from tracemill.cli.tune import print_tuning
from tracemill.dataset.runs.figures import duration, roughly
from tracemill.dataset.runs.usage import Cost
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.steps.run import current_run, trial_under_way
from tracemill.storage import open_storage
from tracemill.web.run_status import Phase, Progress, RunStatus, read_run_status
from tracemill.wording import counted


@dataclass(frozen=True)
class SourceProgress:
    name: str
    done: int
    total: int


@dataclass(frozen=True, repr=False)
class Status(Result):
    name: str
    phase: str = "not run"
    run: str | None = None
    started: datetime | None = None
    trial: bool = False
    done: int | None = None
    total: int | None = None
    sources: list[SourceProgress] = field(default_factory=list)
    tokens: int = 0
    tokens_per_second: float = 0
    seconds_left: float | None = None
    cost: Cost | None = None
    waits: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    outcome: str | None = None
    version: str | None = None
    uri: str | None = None
    _now: RunStatus | None = None

    def print(self) -> None:
        now = self._now
        if now is None:
            say(f"{self.name} has not been run yet.")
            return
        kind = "trial" if self.trial else "run"
        say(f"{self.name}, {kind} {self.run}, started {self.started:%Y-%m-%d %H:%M} UTC", "bold")
        has_ended = now.phase in (Phase.FINISHED, Phase.STOPPED, Phase.FAILED)
        advice = " Run it again to go on from what is stored." if now.phase is Phase.STOPPED else ""
        if now.outcome and now.is_stopped_trial:
            say(f"The trial was stopped early. {now.outcome.note}", "yellow")
        else:
            say(f"The {kind} {'has' if has_ended else 'is'} {self.phase}.{advice}")
        if now.plan:
            _print_progress(now)
            _print_servers(now)
        elif not has_ended:
            say(f"Staged: {now.staged} of {counted(len(now.recipe.sources), 'source')}.")
        if self.outcome:
            say(f"Outcome: {self.outcome}, in {self.uri}", "green")
        if now.damage:
            say(now.damage, "yellow")
        for error in self.errors:
            say(error, "red")
        print_cost(now.cost, now.projection)
        if now.tuning:
            print_tuning(now.tuning)


def status(recipe: Recipe, connections: Connections) -> Status:
    run = current_run(open_storage(recipe.uri, recipe.output.connection, connections), connections)
    if run is None:
        return Status(recipe.name)
    now = read_run_status(run.folder, run.settings)
    if now.over and (trial := trial_under_way(run.storage, connections)):
        run, now = trial, read_run_status(trial.folder, trial.settings)
    outcome = now.outcome
    return Status(
        name=recipe.name,
        phase=str(now.phase),
        run=run.id,
        started=run.settings.started,
        trial=bool(run.settings.trial),
        done=now.overall.done if now.plan else None,
        total=now.overall.total if now.plan else None,
        sources=[SourceProgress(source.label, source.done, source.total) for source in now.sources],
        tokens=now.tokens,
        tokens_per_second=now.tokens_per_second,
        seconds_left=now.overall.seconds_left,
        cost=now.cost,
        waits=now.waits,
        errors=[] if outcome else now.errors,
        outcome=outcome.kind if outcome else None,
        version=outcome.version if outcome else None,
        uri=f"{recipe.uri}/{outcome.folder}" if outcome else None,
        _now=now,
    )


def _print_progress(now: RunStatus) -> None:
    chunks = f"{now.chunks_done} of {counted(len(now.chunks), 'chunk')}"
    overall = f"{_how_far(now.overall)}; {chunks}; {counted(now.tokens, 'token')}"
    if now.tokens_per_second:
        overall += f", {roughly(now.tokens_per_second)} tokens/s"
    say(overall)
    for source in now.sources:
        say(f"  {source.label}: {_how_far(source)}")
    for chunk in now.chunks:
        if chunk.state not in ("done", "waiting"):
            say(f"  {chunk.label}: {_how_far(chunk)} ({chunk.state})")


def _print_servers(now: RunStatus) -> None:
    for server in now.servers:
        if server.trouble:
            say(f"{server.name} is down: {server.trouble}", "red")
    for wait in now.waits:
        say(wait, "yellow")
    for session in now.sessions:
        faults = [f"{each.name} {each.status}" for each in session.preflight if each.status in ("failed", "warning")]
        say(f"Server session {session.id} at {session.url}: preflight {', '.join(faults) or 'passed'}")


def _how_far(progress: Progress) -> str:
    text = f"{progress.done:,} of {progress.total:,} done"
    if progress.seconds_left:
        text += f", about {duration(progress.seconds_left)} left"
    return text
