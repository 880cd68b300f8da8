"""At a chunk's end, read a few records back from storage and have the server score them."""

import asyncio
import logging
import math

import msgspec

from tracemill.client.pool import Pool
from tracemill.client.reply.replay import Unscored, score
from tracemill.dataset import journal
from tracemill.dataset.records import Trace
from tracemill.dataset.runs.folder import RunFolder
from tracemill.errors import FatalError
from tracemill.steps.run import Run
from tracemill.storage import Storage
from tracemill.wording import counted

log = logging.getLogger(__name__)

_LAST_SECONDS = 30  # once the run is to end
_STOPPED = "mismatch.json"


class Mismatch(FatalError):
    """Stored ids are not what the server saw and produced, so the other chunks must not go on."""


class _Stop(msgspec.Struct):
    sessions: list[str]
    message: str


async def replay(run: Run, folder: str, pool: Pool, in_a_hurry: bool) -> None:
    """The sample holds twice the rows that are scored. The others are for confirming a mismatch."""
    settings = run.recipe.validation.replay
    first, further = _halves(await asyncio.to_thread(_unscored, run.storage, folder), settings.rows)
    results, skipped = list[journal.Replayed](), None
    try:
        async with asyncio.timeout(_LAST_SECONDS if in_a_hurry else None):
            for number, trace in enumerate([*first, *further]):
                if number == len(first) and not any(result.is_off(settings.tolerance) for result in results):
                    break
                try:
                    results.append(await score(pool, trace))
                except Unscored as error:
                    skipped = f"a reply could not be scored ({error})"
    except TimeoutError:
        skipped = f"the run was ending, and scoring took over {_LAST_SECONDS} s"
    if not first:
        return
    made_by = {trace.generation.id: trace.generation.session for trace in (*first, *further)}
    proof = journal.Proof(results, sorted(set(made_by.values())), skipped, folder)
    await asyncio.to_thread(journal.save_proof, run.storage, proof)
    if skipped:
        log.warning("Part of the replay proof is skipped: %s.", skipped)
    if not (off := [result for result in results if result.is_off(settings.tolerance)]):
        return
    worst, sessions = max(off, key=lambda result: result.distance), sorted({made_by[result.record] for result in off})
    news = (
        f"Replay: {len(off)} of {counted(len(results), 'stored reply scores', 'stored replies score')} up to "
        f"{worst.distance:.3f} off their generation, over the tolerance of {worst.limit(settings.tolerance):.2g}."
    )
    stops = settings.on_mismatch == "fail" and not run.settings.trial  # a trial's gates only warn
    if not (stops and proof.confirms_a_mismatch(settings.tolerance)):
        log.warning("%s", news)
        return
    message = (
        f"{news} So their ids may not be what the model saw and produced, and nothing is published. Mend the server "
        f"and `tracemill discard` the sessions {', '.join(sessions)}; or, to publish with a note of this, set "
        "validate.replay.on_mismatch: warn and start a new run."
    )
    await asyncio.to_thread(run.folder.write, _STOPPED, _Stop(sessions, message))
    raise Mismatch(message)


def require_no_mismatch(run: RunFolder) -> None:
    """In any of the run's chunks, unless its sessions have been discarded since."""
    stop = run.read(_STOPPED, _Stop)
    if stop and not journal.retired_sessions(run.storage).issuperset(stop.sessions):
        raise Mismatch(stop.message)


def _halves(traces: list[Trace], rows: int) -> tuple[list[Trace], list[Trace]]:
    """So many new replies and as many continued ones, and the rest."""
    continued = [trace for trace in traces if math.isnan(trace.logprobs[0])]
    new = [trace for trace in traces if not math.isnan(trace.logprobs[0])]
    return [*new[:rows], *continued[:rows]], [*new[rows:], *continued[rows:]]


def _unscored(storage: Storage, folder: str) -> list[Trace]:
    scored = {result.record for proof in journal.read_proofs(storage, folder) for result in proof.results}
    retired = journal.retired_sessions(storage)
    traces = (t for file in journal.compact(storage, folder) for t in journal.read_traces(storage, file).values())
    return [t for t in traces if t.logprobs and t.generation.id not in scored and t.generation.session not in retired]
