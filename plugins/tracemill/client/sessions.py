"""Open a run's session with a server: prove the server right, once for each time that it starts."""

import asyncio
import dataclasses
import logging
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from tracemill.client.admission import Admission, OtherModel, disagreement_of, ways_on
from tracemill.client.backends.base import Backend
from tracemill.client.backends.faults import Busy, patiently
from tracemill.client.hangs import HangWatch
from tracemill.client.preflight import Preflight, show
from tracemill.client.preflight.passes import Pass, read_pass, store_pass, subject_of
from tracemill.client.preflight.scoring import Calibration
from tracemill.dataset.journal import retired_sessions
from tracemill.dataset.makers import Maker, traits_of
from tracemill.dataset.runs.folder import RunFolder, RunRef
from tracemill.dataset.sessions import SAME_MODEL, PreflightCheck, ServerInfo, Session, launch_digest, store_session
from tracemill.digest import digest
from tracemill.errors import FatalError
from tracemill.model.chat import Chat
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe

log = logging.getLogger(__name__)


class Sessions:
    def __init__(self, run: RunFolder, recipe: Recipe, model: ModelSpec, chat: Callable[[], Chat]) -> None:
        self.run = run
        self._recipe = recipe
        self._model = model
        self._chat = chat
        self.admission = Admission(run.storage, model)

    async def open(self, backend: Backend, start_id: str, *, fresh: bool, image: str | None = None) -> Session:
        """This run's session with a server, after a preflight unless it has passed one since it started.

        A `fresh` session is a new one, for which the server is compared with the data set's earlier ones again.

        Raises a Fault if the server isn't up, and FatalError if it is the wrong one.
        """
        load = await patiently(backend.load)
        is_known_to_run = start_id or (load and load.requests)
        if not is_known_to_run and not await backend.healthy():
            raise Busy("it is starting, or not healthy")
        info = await patiently(backend.describe)
        if info.side:
            raise FatalError(
                f"{backend.url} is a {info.side} server, which can't make a reply by itself. Attach to the router in "
                "front of the prefill and decode servers instead."
            )
        started = None if start_id else load and load.started
        seen = digest(backend.url, start_id, started, info)
        name = f"sessions/{seen}.json"
        if not fresh and (session := await asyncio.to_thread(self._usable, name)):
            await self.admission.refresh()
            # A trial's plan may have dropped its maker, if that had made nothing yet.
            is_known = self.admission.makers.of(session.id) is not None
            if is_known and (start_id or started or not await self.admission.has_changed(backend, session.id)):
                return session
        session = await self._begin(backend, info, seen if start_id or started else "", tells_load=load is not None)
        session = replace(session, image=image)
        await self._conclude(session, name)
        return session

    async def _begin(self, backend: Backend, info: ServerInfo, process: str, *, tells_load: bool) -> Session:
        """`process` names the server's process. It is empty if that can't be told from the next."""
        recipe, storage = self._recipe, self.run.storage
        has_tools = await asyncio.to_thread(self.run.prompts_with_tools) > 0
        subject = subject_of(process, recipe, self._model, has_tools=has_tools)
        # Preflight's requests are small, so where a server tells no load, as behind a router, silence is a hang.
        watch = HangWatch(backend, recipe.server.hang_timeout)
        passed = await watch.unless_hung(self._earlier_pass(backend, subject), owes_tokens=False) if process else None
        if passed:
            session, calibration = self._taken_over(passed.session), passed.calibration
        else:
            preflight = self._preflight(backend, info, has_tools=has_tools)
            session, calibration = await watch.unless_hung(preflight, owes_tokens=not tells_load)
        if session.failure:
            return session
        if process:
            passed = passed or Pass(subject, session, calibration, sessions=[])
            await asyncio.to_thread(store_pass, storage, replace(passed, sessions=[*passed.sessions, session.id]))
        return await watch.unless_hung(self._compared(backend, session, calibration), owes_tokens=False)

    async def _earlier_pass(self, backend: Backend, subject: str) -> Pass | None:
        """A process can load other weights and not say so. So it must still score as it did when it passed."""
        passed = await asyncio.to_thread(read_pass, self.run.storage, backend.url, subject)
        calibration = passed.calibration if passed else None
        if calibration and await disagreement_of(backend, calibration.probes, calibration.between_servers):
            return None
        return passed

    def _taken_over(self, earlier: Session) -> Session:
        log.info("%s has not restarted since it passed preflight, in session %s", earlier.url, earlier.id)
        for check in earlier.preflight:
            if check.status == "warning":
                show(check)
        now = datetime.now(UTC)
        return replace(earlier, id=_new_id(), run=self.run.id, started=now, preflight_tokens=0, preflight_of=earlier.id)

    async def _preflight(
        self, backend: Backend, info: ServerInfo, *, has_tools: bool
    ) -> tuple[Session, Calibration | None]:
        log.info("Preflight of %s", backend.url)
        recipe, received = self._recipe, backend.tokens_received
        preflight = Preflight(backend, info, await asyncio.to_thread(self._chat), recipe, has_tools=has_tools)
        checks = await preflight.run()
        if (calibration := preflight.calibration) and info.weight_version is None:
            info = dataclasses.replace(info, weight_version=calibration.weight_version)
        session = Session(
            id=_new_id(),
            run=self.run.id,
            url=backend.url,
            started=datetime.now(UTC),
            server=info,
            preflight=checks,
            takes_seeds=preflight.takes_seeds,
            tolerance=preflight.tolerance,
            launch_args=launch_digest(recipe.server.launch),
            pace=preflight.receiver.pace,
            ignores_interval=preflight.receiver.in_parts,
            preflight_tokens=backend.tokens_received - received,
        )
        return session, calibration

    async def _conclude(self, session: Session, name: str) -> None:
        """Store the session, and raise if it has failed."""
        recipe = self._recipe
        ref = RunRef(uri=recipe.uri, connection=recipe.output.connection, run=self.run.id)
        await asyncio.to_thread(store_session, self.run, name, session, ref)
        if (failure := session.failure) and failure.name == SAME_MODEL:
            raise OtherModel(ways_on(session.url, failure.detail, session.id, self.admission.makers.admitted))
        if failure:
            raise FatalError(f"{session.url} failed the preflight check '{failure.name}': {failure.detail}.")
        log.info("Server session %s", session.id)
        if clamp := clamped(recipe, session.server.room):
            log.warning("%s", clamp)

    async def _compared(self, backend: Backend, session: Session, calibration: Calibration | None) -> Session:
        """With one more check: whether it is the model that has made the stored replies."""
        candidate = Maker(traits_of(session.server, self._model), [session.id])
        if calibration:
            candidate = replace(candidate, probes=calibration.probes, tolerance=calibration.between_servers)
        difference = await self.admission.admit(backend, candidate)
        maker = self.admission.makers.of(session.id)
        if maker is None:
            check = PreflightCheck(SAME_MODEL, "failed", str(difference))
        elif maker.accepted_despite:
            check = PreflightCheck(SAME_MODEL, "warning", f"it was accepted, though {maker.accepted_despite}")
        elif maker.all_sessions == [session.id]:
            check = PreflightCheck(SAME_MODEL, "not checked", "it is the first server, and later ones must be like it")
        elif calibration:
            check = PreflightCheck(SAME_MODEL, "passed", "nothing tells it from the earlier servers")
        else:
            check = PreflightCheck(SAME_MODEL, "not checked", "it can't score ids, so only its flags were compared")
        show(check)
        accepted = maker.accepted_despite if maker else None
        return replace(session, preflight=[*session.preflight, check], accepted_despite=accepted)

    def _usable(self, name: str) -> Session | None:
        session = self.run.read(name, Session)
        usable = session and not session.failure and session.id not in retired_sessions(self.run.storage)
        return session if usable else None


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def clamped(recipe: Recipe, context: int | None, prompt_tokens: int = 1) -> str | None:
    """A notice, if the context would cut a reply before the recipe's own limits do."""
    sampling = max(recipe.samplings.values(), key=lambda each: each.cap(prompt_tokens))
    if context is None or prompt_tokens + sampling.cap(prompt_tokens) <= context:
        return None
    return (
        f"The context of {context:,} tokens holds a prompt and its reply, so replies are cut before "
        f"sampling.max_new_tokens ({sampling.max_new_tokens:,}). If they need more, raise the server's context_length."
    )
