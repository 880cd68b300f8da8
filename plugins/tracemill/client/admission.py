"""Whether a server is the model that has made the data set's replies."""

import asyncio
import math
import statistics
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from tracemill.client.backends.base import Backend
from tracemill.client.backends.faults import Refused, patiently
from tracemill.client.preflight.scoring import distance
from tracemill.dataset import journal
from tracemill.dataset.journal.files import Damaged
from tracemill.dataset.makers import Maker, Makers, Probe, read_makers, update_makers
from tracemill.dataset.sessions import read_session
from tracemill.errors import FatalError
from tracemill.model.spec import ModelSpec
from tracemill.storage import Missing, Storage

_MOST_SESSIONS, _MOST_REPLIES = 4, 3  # in which stored replies are looked for; of one session
_MOST_PROMPT_TOKENS, _MOST_SCORED_TOKENS = 1024, 128


class OtherModel(FatalError):
    """No chunk may use this server."""


class Admission:
    def __init__(self, storage: Storage, model: ModelSpec) -> None:
        self._storage, self._model = storage, model
        self.makers = Makers()  # as they were last read

    async def refresh(self) -> None:
        self.makers = await asyncio.to_thread(read_makers, self._storage, self._model)

    async def admit(self, backend: Backend, candidate: Maker) -> str | None:
        """Note a new session with its maker. Returns how it differs from the data set's makers, if it does."""
        retired = await asyncio.to_thread(journal.retired_sessions, self._storage)
        while True:
            await self.refresh()
            seen, match, differences = self.makers, None, []
            for maker in reversed(seen.standing(retired)):
                if (difference := await self._difference(backend, maker, candidate, retired)) is None:
                    match = maker
                    break
                differences.append(difference)
            refusal = differences[0] if differences and not match else None
            noted = replace(candidate, accepted_despite=refusal)
            change = partial(_with_session, seen=seen, match=match, candidate=noted)
            self.makers = await asyncio.to_thread(update_makers, self._storage, self._model, change)
            if refusal or self.makers.of(candidate.sessions[0]):
                return refusal

    async def has_changed(self, backend: Backend, session: str) -> str | None:
        """How the server now differs from the one that this session began with, if it does."""
        maker = self.makers.of(session)
        return await disagreement_of(backend, maker.probes, maker.tolerance) if maker else None

    async def _difference(self, backend: Backend, maker: Maker, candidate: Maker, retired: set[str]) -> str | None:
        if differences := maker.differences(candidate.traits):
            return f"it has {', '.join(differences)}"
        if not candidate.probes:  # it can't score
            return None
        tolerance = max(maker.tolerance, candidate.tolerance)
        if disagreement := await disagreement_of(backend, maker.probes, tolerance):
            return disagreement
        # Assumed sessions may be of several models, so agreeing with one of them is enough.
        sessions = [id_ for id_ in (maker.sessions if maker.probes else maker.assumed) if id_ not in retired]
        for session in reversed(sessions[-_MOST_SESSIONS:]):
            if replies := await asyncio.to_thread(_stored_replies, self._storage, session):
                disagreement = await disagreement_of(backend, replies, tolerance)
                if disagreement is None or maker.probes:
                    break
        return disagreement


def ways_on(url: str, difference: str, session: str, makers: Sequence[Maker]) -> str:
    earlier = [id_ for maker in makers for id_ in maker.all_sessions]
    discard = f" If the earlier servers were the wrong ones, `tracemill discard` their sessions: {', '.join(earlier)}."
    return (
        f"{url} is not the model that this data set's replies come from: {difference}. It has been sent none of "
        "the prompts to answer. Use a server like the earlier ones; or give the recipe another `name`, which begins a "
        f"new data set; or mix the two on purpose with `tracemill accept {session}`, which the manifest records."
        + (discard if len(earlier) <= _MOST_SESSIONS else "")
    )


def _with_session(makers: Makers, seen: Makers, match: Maker | None, candidate: Maker) -> Makers:
    """Unchanged if another session has meanwhile brought something that the candidate must be compared with."""
    if candidate.accepted_despite:
        return makers.with_refused(candidate)
    if [(each.traits, each.probes) for each in makers.admitted] != [(m.traits, m.probes) for m in seen.admitted]:
        return makers
    admitted = list(makers.admitted)
    if match:
        place = seen.admitted.index(match)
        admitted[place] = admitted[place].joined_by(candidate)
    else:
        admitted.append(candidate)
    return replace(makers, admitted=admitted)


async def disagreement_of(backend: Backend, replies: Sequence[Probe], tolerance: float) -> str | None:
    """By the median, so that one unlucky reply decides nothing."""
    gaps = []
    for reply in replies:
        with suppress(Refused):  # too long for this server's context
            gaps.append(await patiently(partial(_gap, backend, reply)))
    if not gaps or (gap := statistics.median_low(gaps)) <= tolerance:
        return None
    return f"it scores stored replies {gap:.2g} off their logprobs, where the same model stays within {tolerance:.2g}"


async def _gap(backend: Backend, reply: Probe) -> float:
    return await distance(backend, reply.prompt, reply.output, reply.logprobs, f"preflight-{uuid.uuid4().hex}")


def _stored_replies(storage: Storage, session_id: str) -> list[Probe]:
    """A few that the session has made, and whose logprobs the replay proof has confirmed."""
    session = read_session(storage, session_id)
    for proof in journal.read_proofs(storage, journal.run_folder(session.run)) if session else ():
        confirmed = {result.record for result in proof.results if result.distance <= result.tolerance}
        if not confirmed or (proof.sessions and session_id not in proof.sessions):
            continue
        with suppress(Missing, Damaged):
            files = journal.compact(storage, proof.folder)
            found = [
                Probe(trace.prompt_ids.tolist(), trace.output_ids[: len(logprobs)].tolist(), logprobs)
                for trace in (trace for file in files for trace in journal.read_traces(storage, file).values())
                if trace.generation.id in confirmed and trace.generation.session == session_id
                if len(trace.prompt_ids) <= _MOST_PROMPT_TOKENS and not math.isnan(trace.logprobs[0])
                if (logprobs := list(trace.logprobs[:_MOST_SCORED_TOKENS]))
            ]
            if found:
                return found[:_MOST_REPLIES]
    return []
