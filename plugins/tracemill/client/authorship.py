"""Whether a server's model has written imported replies, with the sampling that was stated for them.

They come without logprobs, so they can't be replayed. Instead the server answers the same prompts itself, and scores
both sets. A token's *surprise* is how far its logprob lies below the likeliest id's, less what the temperature gives on
average at that place. The two sets must be equally surprising. Whatever else shifts the surprise, as `top_p`, a penalty
or a kernel's rounding does, shifts it alike in both.
"""

import asyncio
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tracemill.client.backends.base import Ask
from tracemill.client.backends.faults import Busy, Disconnected, Fault, Refused, patiently
from tracemill.client.pool.endpoint import Endpoint, Outage
from tracemill.client.pool.roster import NoServer
from tracemill.client.tasks import together
from tracemill.dataset import journal
from tracemill.dataset.sessions import Session
from tracemill.model.spec import ModelSpec, is_greedy
from tracemill.storage import Storage
from tracemill.storage.tables import values

_REPLIES = 64
_TOKENS = 256  # of each reply, from its beginning
_LIKELIEST = 20  # ids at each place, which is the most that vLLM gives by default
_SCORED_AT_ONCE = 4  # the server holds logits for each id that it scores
_MOST_SURPRISE = 6.0  # nats, so that one odd token decides nothing
_PLAIN = 0.05  # nats a token
_DEVIATIONS = 4


class Sampled(NamedTuple):
    """The beginning of an imported reply."""

    prompt: list[int]
    output: list[int]
    sampling: dict[str, Any]
    seed: int


class Comparison(NamedTuple):
    excess: float  # of the imported replies' surprise over that of the server's own, in nats a token
    limit: float

    @property
    def agrees(self) -> bool:
        return abs(self.excess) <= self.limit


def draw_sample(storage: Storage, session: Session) -> list[Sampled]:
    """The replies with the lowest ids, which are hashes."""
    assert session.imported
    lowest: list[tuple[str, str, int]] = []  # each id, its file and its chunk
    for chunk in range(len(session.imported.samplings)):
        for file in journal.compact(storage, journal.folder(session.run, chunk)):
            ids = values(journal.read_generations(storage, file)["id"])
            lowest = sorted([*lowest, *((id_, file, chunk) for id_ in ids)])[:_REPLIES]
    sample = []
    for file in sorted({file for _, file, _ in lowest}):
        traces = journal.read_traces(storage, file)
        for id_, chunk in ((id_, chunk) for id_, own, chunk in lowest if own == file):
            trace = traces[id_]
            output = trace.output_ids[:_TOKENS].tolist()
            seed = int(id_[-8:], 16) >> 1
            sample.append(Sampled(trace.prompt_ids.tolist(), output, session.imported.samplings[chunk], seed))
    return sample


async def scored(session: Session, sample: Sequence[Sampled], endpoint: Endpoint, model: ModelSpec) -> Session:
    """The import's session, with what this server finds in the sample."""
    assert session.imported
    received = endpoint.backend.tokens_received
    turn_to_score = asyncio.Semaphore(_SCORED_AT_ONCE)
    try:
        results = await together(_differences(reply, endpoint, model, turn_to_score) for reply in sample)
    except (Busy, Disconnected, Outage) as error:
        cause = str(error) if isinstance(error, Fault) else "it went down"
        raise NoServer(f"{endpoint.backend.url} failed while it scored {session.id} ({cause}). Run again.") from None
    if differences := [result for result in results if not isinstance(result, Refused)]:
        comparison = compare(differences)
        agrees = comparison.agrees
        finding = (
            f"{sum(map(len, differences)):,} tokens of {len(differences)} replies are {abs(comparison.excess):.2f} "
            f"nats {'less' if comparison.excess > 0 else 'more'} likely each than the server's own, where the same "
            f"model with the same sampling stays within {comparison.limit:.2f}"
        )
    else:
        agrees = False
        finding = f"the server would score none of them ({results[0]})"
    imported = replace(session.imported, scored_by=endpoint.session.id, agrees=agrees, finding=finding)
    paid = endpoint.backend.tokens_received - received
    return replace(session, imported=imported, preflight_tokens=session.preflight_tokens + paid)


def compare(differences: Sequence[NDArray[np.float64]]) -> Comparison:
    """`differences` has, for each reply, each token's surprise less that at the same place of the server's own."""
    every = np.concatenate(differences)
    excess = float(every.mean())
    # Tokens of one reply may err together, and a few replies may agree by luck. So the larger estimate counts.
    by_token = float(((every - excess) ** 2).sum())
    by_reply = sum(float((reply - excess).sum()) ** 2 for reply in differences)
    least = _MOST_SURPRISE**2 / _DEVIATIONS  # a few tokens may not vary at all
    deviation = math.sqrt(max(by_token, by_reply, least)) / len(every)
    return Comparison(excess, limit=max(_PLAIN, _DEVIATIONS * deviation))


def surprises(output: Sequence[int], places: Sequence[dict[int, float]], temperature: float) -> NDArray[np.float64]:
    """Any id beyond the likeliest ones counts as the last of those."""
    found = []
    for id_, place in zip(output, places, strict=True):
        logprobs = np.sort(list(place.values()))[::-1][:_LIKELIEST]
        gaps = logprobs[0] - logprobs
        most = min(gaps[-1], _MOST_SURPRISE)
        usual = 0.0
        if temperature:
            weights = np.exp(-gaps / temperature)
            # The probability that the other ids share, as if it were that of so many more ids like the last.
            others = max(0, 1 - np.exp(logprobs).sum()) / max(math.exp(logprobs[-1]), 1e-30)
            weights[-1] *= 1 + others
            usual = np.average(np.minimum(gaps, most), weights=weights)
        found.append(min(logprobs[0] - place.get(id_, -math.inf), most) - usual)
    return np.array(found)


async def _differences(
    reply: Sampled, endpoint: Endpoint, model: ModelSpec, turn_to_score: asyncio.Semaphore
) -> NDArray[np.float64] | Refused:
    backend = endpoint.backend
    temperature = 0 if is_greedy(reply.sampling) else reply.sampling["temperature"]
    sampling = reply.sampling | {"max_new_tokens": len(reply.output), "stop_token_ids": model.stop_ids}
    if endpoint.session.takes_seeds:
        sampling["sampling_seed"] = reply.seed

    async def answer() -> list[int]:
        async with endpoint.request() as rid:
            piece = await backend.generate(Ask(reply.prompt, sampling, f"preflight-{rid}", model.vocab_size))
        return list(piece.output_ids.tolist())

    async def score(output: list[int]) -> NDArray[np.float64]:
        async with turn_to_score, endpoint.request() as rid:
            places = await backend.likeliest(reply.prompt, output, f"preflight-{rid}", _LIKELIEST)
        return surprises(output, places, temperature)

    try:
        own = await patiently(answer)
        return await patiently(partial(score, reply.output[: len(own)])) - await patiently(partial(score, own))
    except Refused as refusal:  # too long for this server's context
        return refusal
    except (Busy, Disconnected):
        raise
    except Fault as fault:  # as from a server that gives no logprobs
        return Refused(str(fault))
