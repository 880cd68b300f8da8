"""All that a run's page and `tracemill status` show, read from a bounded number of small files."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tracemill.dataset.migrations.runs import read_projection
from tracemill.dataset.runs import estimate
from tracemill.dataset.runs.closing import closed, seconds_until_spent
from tracemill.dataset.runs.figures import duration
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import TIMELINE_SECONDS, ChunkProgress, ServerState, all_progress, usage_of, waits
from tracemill.dataset.runs.results import Lengths, Outcome, Plan, Projection, Validation
from tracemill.dataset.runs.settings import Settings
from tracemill.dataset.runs.targets import Target
from tracemill.dataset.runs.tuning import TUNING, Tuning
from tracemill.dataset.runs.usage import Cost, cost_of
from tracemill.dataset.sessions import Session, run_sessions
from tracemill.dataset.versions.history import withdrawal_of
from tracemill.dataset.versions.reader import Version, read_version
from tracemill.errors import Stopped
from tracemill.recipe import Recipe
from tracemill.recipe.form import SAMPLING
from tracemill.storage import documents
from tracemill.storage.hold import last_holder
from tracemill.web.rows.samples import Samples
from tracemill.web.rows.shown import ShownRow
from tracemill.wording import counted

_MOST_BARS = 60
_SAMPLED_CHUNKS = 3
_RECENT_TICKS = 6


class Phase(StrEnum):
    """What a run is doing, in words that can follow "The run is" or, for the last three, "The run has"."""

    CHECKING = "checking"  # it has no settings yet, and so no RunStatus
    STAGING = "staging"
    PLANNING = "planning"
    WAITING = "waiting for the server"
    GENERATING = "generating"
    VALIDATING = "validating"
    PUBLISHING = "publishing"
    FINISHED = "finished"
    STOPPED = "stopped"  # or killed. Also when it has failed before it could store the cause.
    FAILED = "failed"


@dataclass(frozen=True)
class Progress:
    """How far the run, a source or a chunk is, in conversations."""

    label: str
    total: int
    done: int
    state: str = ""  # only a chunk has one
    seconds_left: float | None = None  # only the run may have that


class ThroughputBar(NamedTuple):
    seconds: float  # from the first reply
    tokens_per_second: float


class LengthBar(NamedTuple):
    label: str
    replies: int


@dataclass
class RunStatus:
    settings: Settings
    recipe: Recipe
    version: str | None
    plan: Plan | None
    validation: Validation | None
    outcome: Outcome | None
    projection: Projection | None
    sessions: list[Session]
    closed: str | None  # why the run admits no more work
    over: bool = False  # nothing works on it any more
    staged: int = 0  # sources
    tuning: Tuning | None = None
    damage: str | None = None  # what has become of the version since it was published
    # The rest is known once there is a plan.
    errors: list[str] = field(default_factory=list)  # as far as storage knows
    waits: list[str] = field(default_factory=list)  # for servers
    servers: list[ServerState] = field(default_factory=list)  # as the running chunks see them
    overall: Progress = Progress("All", total=0, done=0)
    sources: list[Progress] = field(default_factory=list)
    chunks: list[Progress] = field(default_factory=list)
    tokens: int = 0  # that have arrived in this run
    tokens_per_second: float = 0
    cost: Cost | None = None
    kept_share: float | None = None  # of the tokens paid for
    throughput: list[ThroughputBar] = field(default_factory=list)
    faults: dict[str, int] = field(default_factory=dict)
    lengths: dict[str, list[LengthBar]] = field(default_factory=dict)
    samples: list[ShownRow] = field(default_factory=list)

    @property
    def phase(self) -> Phase:
        if self.version:
            return Phase.FINISHED
        if self.over:
            return Phase.FAILED if self.errors else Phase.STOPPED
        if self.plan is None:
            return Phase.STAGING if self.staged < len(self.recipe.sources) else Phase.PLANNING
        if self.validation and not self.validation.failures:
            return Phase.PUBLISHING
        is_generating = any(chunk.state == "running" for chunk in self.chunks)
        if not is_generating and (self.closed or (self.overall.done == self.overall.total and not _untold(self))):
            return Phase.VALIDATING
        if not self.sessions or self.stalled or (self.waits and not self.tokens_per_second):
            return Phase.WAITING
        return Phase.GENERATING

    @property
    def stalled(self) -> bool:
        return bool(self.servers) and not any(server.up and not server.silence for server in self.servers)

    @property
    def pending(self) -> int:
        """The prompts that were still to generate when the run was validated."""
        return self.validation.total.pending if self.validation else 0

    @property
    def is_stopped_trial(self) -> bool:
        """Its outcome tells that too, once `forget` has removed its other files."""
        return bool(self.settings.trial and self.version and (self.pending or (self.outcome and self.outcome.note)))

    @property
    def what_is_left(self) -> str:
        left = f"{counted(self.pending, 'prompt is', 'prompts are')} still to generate."
        overrides = self.settings.overrides
        deciding = [name for name in (*SAMPLING, "refresh") if name != "max_new_tokens"]  # any cap keeps the replies
        own = ", ".join(f"{name} {overrides[name][1]}" for name in deciding if name in overrides)
        if self.plan and any(self.plan.held_back.values()):
            same = f", with {own}," if own else ""
            return f"{left} A run that generates all sources{same} goes on from here."
        if own:
            return f"{left} Only a run with {own} goes on from here, and the recipe has other values."
        return f"{left} The next run with these settings goes on from here."

    @property
    def chunks_done(self) -> int:
        return len([chunk for chunk in self.chunks if chunk.state == "done"])


def read_run_status(
    run: RunFolder, settings: Settings, version: str | None = None, *, over: bool | None = None
) -> RunStatus:
    """`version` names the version that is being written, if one is. `over` is for a caller that can ask Airflow."""
    recipe = Recipe.model_validate(settings.recipe)
    if over is None:  # before the outcome is read, which a run writes before it lets go
        over = _is_over(run, settings, recipe)
    outcome = run.read("outcome.json", Outcome)
    validation = run.read("validation.json", Validation)
    status = RunStatus(
        settings=settings,
        recipe=recipe,
        version=version,
        plan=run.read("plan.json", Plan),
        validation=validation,
        outcome=outcome,
        projection=read_projection(run, validation),
        sessions=run_sessions(run),
        closed=closed(run),
        over=over,
        staged=len(recipe.sources),
        tuning=run.read(TUNING, Tuning) if settings.tune_seconds else None,
    )
    if outcome and not version:
        status.version = outcome.version
        if outcome.kind != "trial":
            status.damage = _damage(read_version(run.storage, outcome.version))
            status.damage = withdrawal_of(run.storage, outcome.version) or status.damage
    if status.plan is None:
        status.staged = len(run.storage.list(run.key("staged")))
        return status

    chunks = all_progress(run)
    if over:
        for chunk in chunks:
            if chunk.live:  # it was killed moments ago
                chunk.state = "failed"
    elif not status.version:
        status.waits = waits(run)
    status.servers = _servers([chunk for chunk in chunks if chunk.live])
    status.waits += [_silence_of(server, recipe) for server in status.servers if server.silence]
    _add_tokens(status, chunks)
    _add_progress(status, status.plan, chunks)
    _add_cost(status, chunks)
    if any(chunk.live for chunk in chunks):
        status.validation = None  # an earlier one, from before the run was cleared
    if status.validation:
        _add_final_findings(status, run, status.validation)
    else:
        _add_findings_so_far(status, run, chunks)
    return status


def _is_over(run: RunFolder, settings: Settings, recipe: Recipe) -> bool:
    holder = last_holder(run.storage, trial=bool(settings.trial))
    if holder.name != run.id:
        return True
    if settings.announces:
        # An Airflow run has no process between two tasks. But no retry waits for as long as its server does.
        return not holder.live and time.time() - holder.renewed > recipe.server.idle_timeout
    return not holder.live


def _damage(version: Version | None) -> str | None:
    if version is None:
        return "This version has since been pruned or deleted."
    if lost := version.lost_files():
        return f"This version has lost {', '.join(lost[:5])}. `tracemill verify` says how to mend it."
    return None


def _servers(live_chunks: list[ChunkProgress]) -> list[ServerState]:
    views = defaultdict(list)
    for chunk in live_chunks:
        for seen in chunk.servers:
            views[seen.name].append(seen)
    return [_merged(name, seen) for name, seen in views.items()]


def _merged(name: str, views: list[ServerState]) -> ServerState:
    """A server is up if any chunk reaches it. Whether it is silent, the chunks with requests there know best."""
    up = [view for view in views if view.up]
    if not up:
        return ServerState(name, up=False, trouble=next((view.trouble for view in reversed(views) if view.trouble), ""))
    silence = min(view.silence for view in [view for view in up if view.requests] or up)
    return ServerState(name, up=True, requests=sum(view.requests for view in up), silence=silence)


def _silence_of(server: ServerState, recipe: Recipe) -> str:
    return (
        f"{server.name} has been silent for {duration(server.silence)}. After "
        f"{duration(recipe.server.hang_timeout)} (server.hang_timeout) it counts as down."
    )


def _add_tokens(status: RunStatus, chunks: list[ChunkProgress]) -> None:
    status.tokens = sum(chunk.tokens for chunk in chunks)
    status.throughput = _throughput(chunks)
    if any(chunk.live for chunk in chunks) and not status.stalled:
        status.tokens_per_second = _recent_rate(chunks)
    kept = sum(chunk.kept_tokens for chunk in chunks)
    wasted = sum(chunk.wasted_tokens for chunk in chunks)
    status.kept_share = _share(kept, kept + wasted)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _recent_rate(chunks: list[ChunkProgress]) -> float:
    first_tick = int(time.time() // TIMELINE_SECONDS) - _RECENT_TICKS
    tokens = sum(count for chunk in chunks for tick, count in chunk.timeline.items() if tick >= first_tick)
    end = max(chunk.updated for chunk in chunks)
    began = min((chunk.began for chunk in chunks if chunk.began), default=end)
    start = max(first_tick * TIMELINE_SECONDS, began)
    return tokens / max(1, end - start)


def _throughput(chunks: list[ChunkProgress]) -> list[ThroughputBar]:
    timeline = Counter[int]()
    for chunk in chunks:
        timeline.update(chunk.timeline)
        if chunk.live and chunk.timeline:  # the bars go on until now, so that a stall shows
            timeline.setdefault(int(chunk.updated // TIMELINE_SECONDS), 0)
    if not timeline:
        return []
    first_tick = min(timeline)
    ticks = max(timeline) - first_tick + 1
    ticks_per_bar = math.ceil(ticks / _MOST_BARS)
    bars = [0] * math.ceil(ticks / ticks_per_bar)
    for tick, tokens in timeline.items():
        bars[(tick - first_tick) // ticks_per_bar] += tokens
    bar_seconds = ticks_per_bar * TIMELINE_SECONDS
    return [ThroughputBar(number * bar_seconds, tokens / bar_seconds) for number, tokens in enumerate(bars)]


def _add_progress(status: RunStatus, plan: Plan, chunks: list[ChunkProgress]) -> None:
    samplings = status.recipe.samplings
    reported = {chunk.index: chunk for chunk in chunks}

    left_by_source = Counter[str]()
    for planned in plan.chunks:
        conversations = planned.replies(samplings)
        chunk = reported.get(planned.index)
        left = Counter(chunk.left) if chunk else conversations
        left_by_source += left
        status.chunks.append(
            Progress(
                f"chunk {planned.index + 1}",
                total=conversations.total(),
                done=conversations.total() - left.total(),
                state=_state(chunk),
            )
        )

    for name, counts in plan.sources.items():
        to_come = _open_targets(status)[name].prompts_to_come(counts.selected) if name in _open_targets(status) else 0
        left_by_source[name] += to_come * samplings[name].samples
        total = (counts.selected + to_come - plan.held_back.get(name, 0)) * samplings[name].samples
        left_by_source[name] = min(left_by_source[name], total)  # a chunk may have prompts that a target didn't need
        status.sources.append(Progress(name, total=total, done=total - left_by_source[name]))
    all_left = left_by_source.total()
    total = sum(source.total for source in status.sources)
    seconds = None
    if status.tokens_per_second and not status.closed and not _untold(status):
        seconds = estimate.seconds_left(chunks, done=sum(chunk.done for chunk in status.chunks), left=all_left)
    if seconds:
        budget, started = status.recipe.budget, status.settings.started
        seconds = min(seconds, seconds_until_spent(budget, started, status.tokens, status.tokens_per_second))
    status.overall = Progress("All", total=total, done=total - all_left, seconds_left=seconds)


def _open_targets(status: RunStatus) -> dict[str, Target]:
    """Those for which this run may yet take more prompts."""
    if status.plan is None or not status.plan.lanes or status.closed:
        return {}
    return {name: each for name, each in status.plan.targets.items() if each.open and status.settings.generates(name)}


def _untold(status: RunStatus) -> bool:
    """Whether nothing tells yet how many prompts some target needs."""
    return any(target.needed is None for target in _open_targets(status).values())


def _add_cost(status: RunStatus, chunks: list[ChunkProgress]) -> None:
    status.cost = cost_of(
        usage_of(chunks),
        usage_of(chunk for chunk in chunks if chunk.live),
        status.recipe,
        flags=(status.sessions[-1].server.flags or {}) if status.sessions else {},
        tokens_left=None if _untold(status) else _tokens_left(status, chunks),
        idle_hours=status.tuning.idle_hours if status.tuning else 0,
    )


def _tokens_left(status: RunStatus, chunks: list[ChunkProgress]) -> float | None:
    done = sum(chunk.done for chunk in status.chunks)
    return estimate.tokens_left(chunks, done=done, left=status.overall.total - status.overall.done)


def _state(chunk: ChunkProgress | None) -> str:
    if chunk is None:
        return "waiting"
    if chunk.state == "running" and not chunk.live:
        return "silent"
    was_cut_short = chunk.state == "done" and any(chunk.left.values())
    was_interrupted = chunk.state == "failed" and chunk.error in (None, str(Stopped()))
    if was_cut_short or was_interrupted:
        return "stopped"
    return chunk.state


def _add_final_findings(status: RunStatus, run: RunFolder, validation: Validation) -> None:
    status.faults = validation.total.faults
    status.errors = validation.failures
    status.lengths = _histograms([validation.lengths])
    status.samples = _read_samples(run, [run.key("samples.json")])
    if validation.spending and not status.settings.trial:  # whose few rows would hardly show beside its preflight
        status.kept_share = _share(validation.spending.published, validation.spending.total)


def _add_findings_so_far(status: RunStatus, run: RunFolder, chunks: list[ChunkProgress]) -> None:
    status.faults = sum((Counter(chunk.faults) for chunk in chunks), Counter[str]())
    status.errors = sorted({chunk.error for chunk in chunks if chunk.error} - {str(Stopped())})
    if status.sessions and (check := status.sessions[-1].failure) and not status.errors:
        status.errors = [f"The server has failed the preflight check {check.name}: {check.detail}"]
    status.lengths = _histograms([chunk.lengths for chunk in chunks])
    keys = list(run.storage.list(run.key("samples")))
    status.samples = _read_samples(run, keys[-_SAMPLED_CHUNKS:])


def _read_samples(run: RunFolder, keys: list[str]) -> list[ShownRow]:
    return [row for samples in documents.read_all(run.storage, keys, Samples) for row in samples.rows]


def _histograms(lengths: list[Lengths]) -> dict[str, list[LengthBar]]:
    """Of the reasoning and of the answers, over the same bins. Empty while there is no reply."""
    reasoning = sum((Counter(each.reasoning) for each in lengths), Counter[int]())
    answer = sum((Counter(each.answer) for each in lengths), Counter[int]())
    used = [*reasoning, *answer]
    if not used:
        return {}
    bins = range(min(used), max(used) + 1)
    return {
        "Reasoning": [LengthBar(Lengths.label(number), reasoning[number]) for number in bins],
        "Answer": [LengthBar(Lengths.label(number), answer[number]) for number in bins],
    }
