"""What a data set must never hold again. Only digests are stored, and the names of sources."""

from collections.abc import Iterable, Iterator

import msgspec

from tracemill.dataset.storage import Storage, documents
from tracemill.model.digest import digest
from tracemill.model.words import normalized

_FOLDER = "forgotten"

Said = Iterable[tuple[str, str]]  # the role and the content of each message


class Forgotten(msgspec.Struct):
    sources: set[str] = set()
    conversations: set[str] = set()
    beginnings: set[str] = set()  # whatever conversation begins with one of these is forgotten too
    origins: set[str] = set()  # each row's source and source_id, by which a manifest's examples name it
    requests: set[str] = set()  # so that one can be repeated, though nothing is left to match it

    def covers(self, conversation: str, said: Said) -> bool:
        return conversation in self.conversations or bool(self.beginnings and self.beginnings & set(beginnings(said)))

    @property
    def name(self) -> str:
        return digest([sorted(each) for each in msgspec.structs.astuple(self)])

    def add(self, other: "Forgotten") -> None:
        for ours, theirs in zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True):
            ours |= theirs


def beginnings(said: Said) -> Iterator[str]:
    """A digest of the conversation up to each of the user's turns. Case and spacing don't count, nor do replies."""
    so_far = ""
    for role, content in said:
        if role in ("system", "user"):
            so_far = digest(so_far, role, normalized(content))
            if role == "user":
                yield so_far


def read_forgotten(storage: Storage) -> Forgotten:
    forgotten = Forgotten()
    for each in documents.read_all(storage, storage.list(_FOLDER), Forgotten):
        forgotten.add(each)
    return forgotten


def store_forgotten(storage: Storage, forgotten: Forgotten) -> None:
    """All of it, in place of what was stored before."""
    earlier = storage.list(_FOLDER)
    documents.write(storage, key := f"{_FOLDER}/{forgotten.name}.json", forgotten)
    storage.delete(earlier.keys() - {key})
