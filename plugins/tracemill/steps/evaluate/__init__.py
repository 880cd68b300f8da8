"""Serve a drafter, and measure it on prompts that it has not seen.

It works in dry runs, which change no storage. So its replies are in no journal, and can reach no version.
"""

import logging
import threading
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tracemill.client.pool import Pool
from tracemill.dataset.evaluations import Evaluation, Rival, Speed, store_evaluation
from tracemill.dataset.runs.results import Staged
from tracemill.dataset.versions.reader import Version
from tracemill.errors import FatalError, Stopped, TracemillError, UsageError
from tracemill.recipe import Recipe
from tracemill.recipe.connections import Connections
from tracemill.recipe.evaluating import Order
from tracemill.steps.evaluate import acceptance
from tracemill.steps.evaluate.advice import whether_to_generate
from tracemill.steps.evaluate.entrants import entrant_of, versions_for
from tracemill.steps.evaluate.held_out import HeldOut, held_out, with_later_turns
from tracemill.steps.evaluate.replies import Reply, answer_all
from tracemill.steps.evaluate.serving import Attached, Setup
from tracemill.steps.evaluate.speed import Unmeasured, measure_speed
from tracemill.steps.evaluate.summary import Measured, summary
from tracemill.steps.prepare import prepare
from tracemill.steps.run import Run
from tracemill.steps.stage import stage
from tracemill.storage import open_storage
from tracemill.wording import counted

log = logging.getLogger(__name__)

_WAY_OF_DRAFTING = ("speculative_algorithm", "speculative_num_draft_tokens")


def evaluate(recipe: Recipe, order: Order, connections: Connections, stop: threading.Event | None = None) -> Evaluation:
    """Stores the result. All that can be refused without a server is refused before the first one starts."""
    begin = partial(_begin, recipe, connections, stop or threading.Event())
    storage = open_storage(recipe.uri, recipe.output.connection, connections)
    run = begin(order.drafter)
    entrants = [entrant_of(storage, run, order.drafter, order.version)]
    if order.against:
        entrants.append(entrant_of(storage, begin(order.against), order.against, trained_on=None))
    version, seen = versions_for(storage, order.version, entrants)
    staged = _staged(run, more_rows=2 * order.rows)
    prompts = _prompts(run, staged, version, seen, order.rows)
    attached = None if recipe.server.launch else Attached(run)
    setups = [attached.with_drafter(each.path) if attached else Setup(each.run) for each in entrants]

    def measure(number: int, seconds: float) -> tuple[Measured, Evaluation]:
        """Its figures are stored at once, since the next start may fail."""
        log.info("Evaluating %s on %s", entrants[number].path, counted(len(prompts), "prompt"))
        measured = setups[number].use(partial(_measure, run, prompts, seconds))
        evaluation = summary(run, staged, version, entrants[number], measured)
        log.info("Stored in %s", store_evaluation(storage, evaluation))
        return measured, evaluation

    theirs = measure(1, seconds=0)[0] if order.against else None
    ours, evaluation = measure(0, order.seconds)
    if theirs:
        is_comparable = all(ours.flags.get(name) == theirs.flags.get(name) for name in _WAY_OF_DRAFTING)
        rival = Rival(entrants[1].path, acceptance.gain(ours.replies, theirs.replies), is_comparable)
        evaluation = replace(evaluation, rival=rival)
    if isinstance(ours.speed, Speed):
        plain = attached.without_a_drafter(like=ours.flags) if attached else Setup(begin(None))
        evaluation = _compared(evaluation, ours.speed, _speed_without(plain, ours.replies, order.seconds))
    store_evaluation(storage, evaluation)
    return evaluation


def _begin(recipe: Recipe, connections: Connections, stop: threading.Event, drafter: str | None) -> Run:
    run = prepare(recipe.with_drafter(drafter), connections=connections, dry=True, stop=stop)
    run.stop = stop
    return run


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


async def _measure(run: Run, prompts: Sequence[HeldOut], seconds: float, pool: Pool) -> Measured:
    flags = pool.up[0].session.server.flags or {}
    replies = await answer_all(run, pool, prompts)
    if not any(reply.stretches for reply in replies):
        raise FatalError(
            "No reply counts: each one looped, or its prompt left it no room. Try the recipe with a trial."
        )
    if acceptance.acceptance(replies) is None:
        raise FatalError("The server's replies don't tell how many drafts it accepted. Upgrade SGLang.")
    return Measured(replies, flags, await _speed(replies, seconds, pool) if seconds else "it was not asked for")


async def _speed(replies: Sequence[Reply], seconds: float, pool: Pool) -> Speed | str:
    try:
        return await measure_speed(pool, replies, seconds)
    except Unmeasured as why:
        return str(why)


def _speed_without(plain: Setup | None, replies: Sequence[Reply], seconds: float) -> Speed | str:
    if plain is None:
        return "server.urls has no server that doesn't speculate and has the same parallel sizes"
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
