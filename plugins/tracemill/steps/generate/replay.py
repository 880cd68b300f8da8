"""At a chunk's end, read a few records back from storage and have the server score them."""

import asyncio
import logging
import math
from contextlib import suppress
from functools import partial
from itertools import dropwhile

from tracemill.dataset import journal
from tracemill.dataset.records import Trace
from tracemill.dataset.storage import Storage
from tracemill.servers.backends.faults import Fault, Refused, patiently
from tracemill.servers.dispatch.endpoint import Outage
from tracemill.servers.dispatch.pool import Pool
from tracemill.servers.preflight.scoring import distance

log = logging.getLogger(__name__)


async def replay(storage: Storage, folder: str, pool: Pool, tolerance: float | None) -> None:
    results = []
    for trace in await asyncio.to_thread(_unscored, storage, folder):
        with suppress(Fault, Refused, Outage):  # the proof is then smaller, and the manifest says how large
            results.append(await patiently(partial(_score, pool, trace)))
    if results:
        await asyncio.to_thread(journal.save_replays, storage, folder, results)
    for result in results:
        if result.distance > (limit := result.limit(tolerance)):
            log.warning(
                "Replay: stored ids score %.3f off their generation; the tolerance is %.2g.", result.distance, limit
            )


async def _score(pool: Pool, trace: Trace) -> journal.Replayed:
    """On the server that made the record, if it is still there."""
    endpoint = min(pool.up, key=lambda endpoint: endpoint.session.id != trace.generation.session, default=None)
    if endpoint is None:
        raise Refused("no server is up")
    logprobs = list(dropwhile(math.isnan, trace.logprobs))  # a continued reply has them from where it went on
    ids = [*trace.prompt_ids.tolist(), *trace.output_ids[: len(trace.logprobs)].tolist()]
    given, scored = ids[: -len(logprobs)], ids[-len(logprobs) :]
    gap = await endpoint.call(lambda rid: distance(endpoint.backend, given, scored, logprobs, rid))
    return journal.Replayed(trace.generation.id, len(logprobs), gap, endpoint.session.tolerance)


def _unscored(storage: Storage, folder: str) -> list[Trace]:
    scored = {result.record for result in journal.read_replays(storage, folder)}
    traces = (t for file in journal.compact(storage, folder) for t in journal.read_traces(storage, file).values())
    return [trace for trace in traces if trace.logprobs and trace.generation.id not in scored]
