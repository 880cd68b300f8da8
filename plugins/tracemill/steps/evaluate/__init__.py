"""Serve a drafter, and measure it on prompts that it has not seen.

It works in dry runs, which change no storage. So its replies are in no journal, and can reach no version.
"""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from tracemill.client.pool import Pool
from tracemill.dataset.evaluations import Evaluation, Prompts, Rival, Speed, store_evaluation
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.versions.reader import Version, all_versions, latest_version, successor
from tracemill.errors import FatalError, Stopped, TracemillError, UsageError, suggestion
from tracemill.model.spec import has_penalties
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.evaluating import Order
from tracemill.steps.evaluate import acceptance
from tracemill.steps.evaluate.advice import lines_for_more, whether_to_generate
from tracemill.steps.evaluate.held_out import HeldOut, held_out, with_later_turns
from tracemill.steps.evaluate.replies import Reply, answer_all
from tracemill.steps.evaluate.serving import Attached, Setup
from tracemill.steps.evaluate.speed import Unmeasured, measure_speed
from tracemill.steps.prepare import prepare
from tracemill.steps.run import Run
from tracemill.steps.stage import stage
from tracemill.storage import Storage, open_storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Measured:
    replies: list[Reply]
    flags: dict[str, Any]
    speed: Speed | str  # or why there is none


def evaluate(recipe: Recipe, order: Order, connections: Connections, stop: threading.Event | None = None) -> Evaluation:
    """Stores the result. All that can be refused without a server is refused before the first one starts."""
    begin = partial(_begin, recipe, connections, stop or threading.Event())
    drafter = order.drafter
    run = begin(drafter)
    rival_run = begin(order.against) if order.against and recipe.server.launch else run
    storage = open_storage(recipe.uri, recipe.output.connection, connections)
    version, trained_on = _versions(storage, order.version)
    staged = _staged(run, more_rows=2 * order.rows)
    prompts = _prompts(run, staged, version, trained_on, order.rows)

    attached = None if recipe.server.launch else Attached(run)
    setup = attached.with_drafter(drafter) if attached else Setup(run)
    rival = attached.with_drafter(order.against) if attached and order.against else Setup(rival_run)
    log.info("Evaluating %s on %s prompts", drafter, f"{len(prompts):,}")
    measured = setup.use(partial(_measure, run, prompts, order.seconds))
    evaluation = _evaluation(run, staged, version, drafter, measured, named=run)
    store_evaluation(storage, evaluation)  # now too, since another start may fail, or take an hour

    if order.against:
        log.info("Evaluating %s on the same prompts", order.against)
        theirs = rival.use(partial(_measure, run, prompts, 0))
        of_rival = _evaluation(run, staged, version, order.against, theirs, named=rival_run)
        store_evaluation(storage, of_rival)
        evaluation = replace(
            evaluation, rival=Rival(of_rival.drafter, acceptance.gain(measured.replies, theirs.replies))
        )
    if isinstance(measured.speed, Speed):
        plain = attached.without_a_drafter() if attached else Setup(begin(None))
        evaluation = _compared(evaluation, measured.speed, _speed_without(plain, measured.replies, order.seconds))
    log.info("Stored in %s", store_evaluation(storage, evaluation))
    return evaluation


def _begin(recipe: Recipe, connections: Connections, stop: threading.Event, drafter: str | None) -> Run:
    run = prepare(recipe.with_drafter(drafter), connections=connections, dry=True, stop=stop)
    run.stop = stop
    return run


def _versions(storage: Storage, name: str | None) -> tuple[Version | None, list[Version]]:
    """The version whose validation split is used, and those whose training splits the drafter may have seen."""
    versions = all_versions(storage)
    if name is None:
        return latest_version(storage) or next(reversed(versions), None), versions
    by_name = {version.name: version for version in versions}
    if version := by_name.get(successor(storage, name) or name):
        return version, [version]
    raise UsageError(f"{storage.uri} has no version {name!r}. {suggestion(name, by_name, fallback='')}".strip())


def _staged(run: Run, more_rows: int) -> dict[str, Staged]:
    """Each source is read a little further than its limit needs."""
    limits = run.settings.limits
    run.settings = replace(run.settings, limits={label: limit and limit + more_rows for label, limit in limits.items()})
    staged = {label: stage(run, label) for label in limits}
    run.settings = replace(run.settings, limits=limits)
    return staged


def _prompts(
    run: Run, staged: dict[str, Staged], version: Version | None, trained_on: list[Version], rows: int
) -> list[HeldOut]:
    sources = [each for each in staged.values() if each.parts]
    prompts = held_out(run.storage, sources, trained_on=trained_on, version=version, rows=rows)
    if not prompts:
        raise UsageError(
            "Every prompt of the recipe is in a training split, so none can show how the drafter does on new ones. "
            "Set output.validation_share, run the recipe, train on that version, and name it with --version. Or add "
            "a source, and evaluate before you run the recipe again."
        )
    if version and version.manifest.model["parts"]["tokenizer"] == run.settings.model.parts["tokenizer"]:
        return with_later_turns(prompts, version)
    return prompts


async def _measure(run: Run, prompts: Sequence[HeldOut], seconds: float, pool: Pool) -> _Measured:
    flags = pool.up[0].session.server.flags or {}
    replies = await answer_all(run, pool, prompts)
    if not any(reply.stretches for reply in replies):
        raise FatalError(
            "No reply counts: each one looped, or its prompt left it no room. Try the recipe with a trial."
        )
    if acceptance.acceptance(replies) is None:
        raise FatalError("The server's replies don't tell how many drafts it accepted. Upgrade SGLang.")
    return _Measured(replies, flags, await _speed(replies, seconds, pool) if seconds else "it was not asked for")


async def _speed(replies: Sequence[Reply], seconds: float, pool: Pool) -> Speed | str:
    try:
        return await measure_speed(pool, replies, seconds)
    except Unmeasured as why:
        return str(why)


def _speed_without(plain: Setup | None, replies: Sequence[Reply], seconds: float) -> Speed | str:
    if plain is None:
        return "each attached server speculates. List one that doesn't in server.urls too, on the same kind of GPUs"
    log.info("Timing the model without a drafter")
    try:
        return plain.use(partial(_speed, replies, seconds))
    except Stopped:
        raise
    except TracemillError as error:
        return str(error).removesuffix(".")


def _compared(evaluation: Evaluation, with_it: Speed, without: Speed | str) -> Evaluation:
    if isinstance(without, str):
        return replace(evaluation, verdict=f"The speed without the drafter was not measured: {without}.")
    is_faster, verdict = whether_to_generate(with_it, without)
    return replace(evaluation, speed_without=without, generate_with_it=is_faster, verdict=verdict)


def _evaluation(
    run: Run, staged: dict[str, Staged], version: Version | None, drafter: str, measured: _Measured, *, named: Run
) -> Evaluation:
    """`named` is the run that has this drafter, if one was launched."""
    replies, flags, speed = measured.replies, measured.flags, measured.speed
    overall = acceptance.acceptance(replies)
    assert overall
    spec = named.settings.model.drafter
    sources = {source.label: source for source in run.recipe.sources}

    def more_of(label: str) -> list[str]:
        sampling = run.settings.model.of(label).sampling
        is_greedy = sampling["temperature"] == 0 or sampling["top_k"] == 1
        limit = run.settings.limits[label]
        return lines_for_more(run.recipe, sources[label], staged[label], limit=limit, is_greedy=is_greedy)

    prompts = _counted(replies)
    return Evaluation(
        created=datetime.now(UTC),
        version=version.name if version else None,
        drafter=spec.path if spec else drafter,
        drafter_id=spec.id if spec else None,
        flags={name: value for name, value in flags.items() if value is not None},
        prompts=prompts,
        overall=overall,
        by_source=acceptance.by_source(replies),
        by_part=acceptance.by_part(replies),
        by_context=acceptance.by_context(replies),
        by_position=acceptance.by_position(replies, drafts=flags.get("speculative_num_steps") or 0),
        weak_sources={label: more_of(label) for label in acceptance.weak_sources(replies)},
        speed_with=speed if isinstance(speed, Speed) else None,
        verdict=f"The speed was not measured: {speed}." if isinstance(speed, str) else "",
        notes=_notes(run, prompts, flags),
    )


def _counted(replies: Sequence[Reply]) -> dict[str, Prompts]:
    sent = Counter((reply.source, reply.held_out.origin) for reply in replies)
    left_out = Counter(reply.source for reply in replies if not reply.stretches)
    return {source: Prompts(origin, count, left_out[source]) for (source, origin), count in sent.items()}


def _notes(run: Run, prompts: dict[str, Prompts], flags: dict[str, Any]) -> list[str]:
    notes = []
    if flags.get("device") == "cpu":
        notes.append("This server runs on a CPU, which shows acceptance but no speed-up.")
    if penalised := [source for source in prompts if has_penalties(run.settings.model.of(source).sampling)]:
        notes.append(
            f"Replies with penalties can't be asked for in stretches, so those of {', '.join(penalised)} count for a "
            "part or a range of contexts only where they lie within it."
        )
    if unmeasured := [source for source in run.recipe.samplings if source not in prompts]:
        notes.append(f"Not measured, since all their prompts are in a training split: {', '.join(unmeasured)}.")
    if counts := [f"{each.left_out:,} of {source}" for source, each in prompts.items() if each.left_out]:
        notes.append(f"Left out, since the reply looped or had no room: {', '.join(counts)}.")
    return notes
