"""The sessions that are imports. Their replies are published only once a server has scored a sample of them."""

import uuid
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec.structs import replace

from tracemill.dataset.journal import retired_sessions, run_folder
from tracemill.dataset.sessions import REPLAY, Import, PreflightCheck, ServerInfo, Session, read_session, session_ids
from tracemill.storage import Storage

_PREFIX = "import-"


def new_import(imported: Import) -> Session:
    """Its id names its folder in the journal too, as a run's does."""
    id_ = f"{_PREFIX}{uuid.uuid4().hex[:8]}"
    return Session(
        id=id_,
        run=id_,
        url="another tool's server",
        started=datetime.now(UTC),
        server=ServerInfo(backend="unknown", names=()),
        preflight=[PreflightCheck(REPLAY, "not checked", "imported replies have no logprobs to replay")],
        imported=imported,
    )


def is_import(session_id: str) -> bool:
    return session_id.startswith(_PREFIX)


def all_imports(storage: Storage) -> list[Session]:
    """Except those that were discarded."""
    return _read(storage, session_ids(storage))


def waiting(storage: Storage) -> list[Session]:
    """The imports that have replies, and that no server has passed yet."""
    return [each for each in all_imports(storage) if not is_cleared(each) and storage.list(run_folder(each.run))]


def is_cleared(session: Session) -> bool:
    """Whether this import's replies may be published."""
    assert session.imported
    return session.imported.agrees or session.accepted_despite is not None


def refusals(storage: Storage, sessions: Iterable[str]) -> list[str]:
    """Why the replies of these sessions can't be published yet."""
    return [refusal(session) for session in _read(storage, sessions) if not is_cleared(session)]


def refusal(session: Session) -> str:
    assert session.imported
    if not session.imported.scored_by:
        return f"No server has scored the replies of {session.id} yet. Start a new run, which does that first."
    return (
        f"The replies of {session.id} can't be taken for this model's: {session.imported.finding}. If another model "
        f"or other sampling has made them, `tracemill discard {session.id}` has them generated instead. To publish "
        f"them all the same, with a caution on the card, use `tracemill accept {session.id}`."
    )


def _read(storage: Storage, ids: Iterable[str]) -> list[Session]:
    """The imports among these sessions. The word of a server that has since been discarded doesn't count."""
    wanted = set(filter(is_import, ids))
    retired = retired_sessions(storage) if wanted else set()
    sessions = []
    for session in filter(None, (read_session(storage, id_) for id_ in sorted(wanted - retired))):
        if session.imported and session.imported.scored_by in retired:
            session = replace(session, imported=replace(session.imported, scored_by=None, agrees=False, finding=""))
        sessions.append(session)
    return sessions
