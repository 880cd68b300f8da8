"""What has made a data set's replies, so that a server with other weights or numbers adds none.

A *maker* is one model as it computes: any number of server sessions that could not be told apart. It is known by its
traits, which servers tell, and by its probes: a few short replies, with the logprobs that it gave them.

`work/makers/<identity>.json` has the makers for one identity of the model. That is one, unless a person has accepted
another, or the file was restored from sessions that differ.
"""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from tracemill.dataset.imports import all_imports
from tracemill.dataset.journal import retired_sessions
from tracemill.dataset.migrations.state import unrecorded_sessions
from tracemill.dataset.sessions import LEAST_TOLERANCE, ServerInfo, read_session, write_session
from tracemill.errors import UsageError
from tracemill.model.spec import OUTPUT_FLAGS, ModelSpec
from tracemill.storage import Storage, documents

_FOLDER = "work/makers"
_OTHER_NAMES = {"half": "float16", "float": "float32", "bf16": "bfloat16", "{}": None}
_MOST_REFUSED = 20


class Probe(msgspec.Struct, frozen=True):
    prompt: list[int]
    output: list[int]
    logprobs: list[float]


class Maker(msgspec.Struct, frozen=True):
    traits: dict[str, Any]
    sessions: list[str] = []  # oldest first
    probes: list[Probe] = []  # none until a server that can score has been this maker
    tolerance: float = LEAST_TOLERANCE
    assumed: list[str] = []  # sessions that were restored to this maker for their traits alone
    accepted_despite: str | None = None  # how it differs from the others, if a person has said yes to it

    @property
    def all_sessions(self) -> list[str]:
        return [*self.assumed, *self.sessions]

    def differences(self, traits: dict[str, Any]) -> list[str]:
        """How `traits` differ from this maker's, in words. A trait that only one side tells is no difference."""
        return [
            f"{name} {_shown(traits[name])} where they had {_shown(own)}"
            for name, own in self.traits.items()
            if name in traits and traits[name] != own
        ]

    def joined_by(self, other: "Maker") -> "Maker":
        known = self if self.probes else other
        sessions = list(dict.fromkeys([*self.sessions, *other.sessions]))
        return replace(
            self, traits=other.traits | self.traits, sessions=sessions, probes=known.probes, tolerance=known.tolerance
        )


class Makers(msgspec.Struct, frozen=True):
    admitted: list[Maker] = []  # oldest first
    refused: list[Maker] = []  # so that a person can accept one. Each says how it differs.

    def of(self, session: str) -> Maker | None:
        return next((maker for maker in self.admitted if session in maker.all_sessions), None)

    def standing(self, retired: set[str]) -> list[Maker]:
        """The admitted makers that still have a session which is not retired."""
        return [maker for maker in self.admitted if not retired.issuperset(maker.all_sessions)]

    def with_refused(self, maker: Maker) -> "Makers":
        return replace(self, refused=[*self.refused, maker][-_MOST_REFUSED:])


def traits_of(server: ServerInfo, model: ModelSpec) -> dict[str, Any]:
    """All that a server tells of itself which changes the output, with one name for each value."""
    flags = server.flags or {}
    traits = {name: _OTHER_NAMES.get(str(flags[name]), flags[name]) for name in OUTPUT_FLAGS if name in flags}
    if flags:  # a release without this flag has no watermark
        traits.setdefault("enable_watermark", False)
    if traits.get("dtype") == "auto" and model.stored_dtype in ("bfloat16", "float16"):
        traits["dtype"] = model.stored_dtype
    if "quantization" in traits:  # a checkpoint's own needs no flag, and a GPU may pick other kernels for it
        traits["quantization"] = (traits["quantization"] or model.stored_quantization or "").removesuffix("_marlin")
    if "kv_cache_dtype" in traits and traits["kv_cache_dtype"] == traits.get("dtype"):
        traits["kv_cache_dtype"] = "auto"
    if server.weight_version is not None:
        traits["weight_version"] = server.weight_version
    return {name: value or None for name, value in traits.items()}


def read_makers(storage: Storage, model: ModelSpec) -> Makers:
    return documents.read(storage, _key(model), Makers) or update_makers(storage, model, lambda makers: makers)


def update_makers(storage: Storage, model: ModelSpec, change: Callable[[Makers], Makers]) -> Makers:
    return documents.update(storage, _key(model), Makers, lambda stored: change(stored or _restored(storage, model)))


def as_it_began(storage: Storage, model: ModelSpec) -> ModelSpec:
    """The model, with what a launch needs in order to compute as the data set's first server did."""
    standing = read_makers(storage, model).standing(retired_sessions(storage))
    traits = next((maker.traits for maker in standing if maker.traits.get("dtype")), {})
    return replace(model, first_traits=traits, cookbook=not any(maker.assumed for maker in standing))


def drop_idle_makers(storage: Storage, model: ModelSpec, with_replies: Collection[str]) -> None:
    """A server that has passed preflight and made nothing must not bind the data set, unless it vouches for imports."""
    vouching = (each.imported.scored_by for each in all_imports(storage) if each.imported and each.imported.agrees)
    binding = {*with_replies, *vouching}

    def matters(maker: Maker) -> bool:
        return maker.accepted_despite is not None or not binding.isdisjoint(maker.all_sessions)

    update_makers(storage, model, lambda makers: replace(makers, admitted=list(filter(matters, makers.admitted))))


def mixture(storage: Storage, model: ModelSpec, sessions: Collection[str]) -> list[str]:
    """How the makers of these sessions differ from the first of them."""
    used = [maker for maker in read_makers(storage, model).admitted if set(sessions) & set(maker.all_sessions)]
    found = []
    for maker in used[1:]:
        if differences := used[0].differences(maker.traits):
            found.append(f"it has {', '.join(differences)}")
        elif maker.accepted_despite:
            found.append(maker.accepted_despite)
    return found


def accept(storage: Storage, session: str) -> str:
    """From now on, this refused import counts, or servers like this refused one may add replies.

    Returns how they differ.
    """
    own = read_session(storage, session)
    if own and own.imported and own.imported.scored_by and not own.imported.agrees:
        write_session(storage, replace(own, accepted_despite=own.imported.finding))
        return own.imported.finding

    def accepted(makers: Makers | None) -> Makers:
        makers = makers or Makers()
        chosen = [maker for maker in makers.refused if session in maker.sessions]
        return Makers([*makers.admitted, *chosen], [maker for maker in makers.refused if maker not in chosen])

    for key in storage.list(_FOLDER):
        maker = documents.update(storage, key, Makers, accepted).of(session)
        if maker and maker.accepted_despite:
            return maker.accepted_despite
    raise UsageError(f"Session {session} was not refused as another model, so there is nothing to accept.")


def _restored(storage: Storage, model: ModelSpec) -> Makers:
    """One maker for each set of traits among the sessions."""
    makers: list[Maker] = []
    for session in unrecorded_sessions(storage, model):
        traits = traits_of(session.server, model)
        if same := next((maker for maker in makers if maker.traits == traits), None):
            same.assumed.append(session.id)
        else:
            makers.append(Maker(traits, assumed=[session.id]))
    return Makers(makers)


def _key(model: ModelSpec) -> str:
    return f"{_FOLDER}/{model.identity}.json"


def _shown(value: object) -> str:
    return "none" if value is None else str(value)
