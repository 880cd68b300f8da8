"""What a server process has proven in preflight, so that a client which starts again need not ask it all again."""

from importlib.metadata import version

import msgspec

from tracemill.client.preflight.scoring import Calibration
from tracemill.dataset.journal import retired_sessions
from tracemill.dataset.sessions import Session
from tracemill.digest import digest
from tracemill.model.spec import ModelSpec
from tracemill.recipe import Recipe
from tracemill.storage import Storage, documents

_FOLDER = "work/preflights"


class Pass(msgspec.Struct, frozen=True):
    """The last preflight that was passed at one address."""

    subject: str
    session: Session  # that the preflight was made for
    calibration: Calibration | None
    sessions: list[str]  # that rest on it


def subject_of(process: str, recipe: Recipe, model: ModelSpec, *, has_tools: bool) -> str:
    """A name for all that a preflight's findings depend on, other than the weights."""
    sections = recipe.model_dump(mode="json", include={"model", "sampling", "validation"})
    spec = msgspec.structs.replace(model, first_traits={})  # which the first session sets
    return digest(version("tracemill"), process, spec, sections, recipe.server.served_model, has_tools)


def read_pass(storage: Storage, url: str, subject: str) -> Pass | None:
    """None also if a session that rests on the pass has been discarded."""
    found = documents.read(storage, _key(url), Pass)
    if found and found.subject == subject and retired_sessions(storage).isdisjoint(found.sessions):
        return found
    return None


def store_pass(storage: Storage, passed: Pass) -> None:
    documents.write(storage, _key(passed.session.url), passed)


def revoke_passes(storage: Storage) -> None:
    storage.delete(storage.list(_FOLDER))


def _key(url: str) -> str:
    return f"{_FOLDER}/{digest(url)}.json"
